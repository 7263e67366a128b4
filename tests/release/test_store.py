"""Each release's stores open whole, and their work goes on."""

import hashlib
import json
import shutil
import sqlite3
import subprocess
from contextlib import closing
from importlib.resources import files
from unittest.mock import Mock

import httpx
import pytest
from in_process import command, serving
from postgres import program
from releases import SECOND, cut_to
from sqlalchemy import inspect, text
from stand_in import stand_in_gpu, stand_in_tuner

import gemmsmith
from gemmsmith.service.store import migration
from gemmsmith.service.store.database import Database
from gemmsmith.service.store.settings import Settings
from gemmsmith.service.store.tables import JobRow
from gemmsmith.service.workers.processes import local_workers


def succeed(settings, *words):
    result = command(settings, *words)
    assert result.exit_code == 0, result.output


@pytest.fixture(params=["sqlite", "postgresql"])
def kind(request):
    return request.param


@pytest.fixture
def recorded(release, kind):
    return release.json(f"{kind}/answers")


@pytest.fixture
def old_store(release, kind, request, tmp_path):
    if kind == "sqlite":
        url = ""
        (tmp_path / "gemmsmith.db").write_bytes(release.bytes("sqlite/gemmsmith.db"))
    else:
        url = request.getfixturevalue("postgres").database()
        restore = [program("psql"), "--no-psqlrc", "--set=ON_ERROR_STOP=1", "--single-transaction", "--file=-", url]
        subprocess.run(restore, input=release.bytes("postgresql/dump.sql"), check=True, stdout=subprocess.DEVNULL)
    return Settings.of(tmp_path, url)


@pytest.fixture
def upgraded(old_store, recorded):
    """The current service on the release's store, called with the release's token."""
    succeed(old_store, "migrate")
    with serving(old_store) as api:
        api.http.headers.update(recorded["headers"])
        yield api


def check_answers(api, recorded):
    for path, answer in recorded["answers"].items():
        assert cut_to(api.http.get(path).json(), answer) == cut_to(answer, answer), path


def test_jobs_trials_kernels_and_tokens_are_as_the_release_left_them(upgraded, recorded):
    check_answers(upgraded, recorded)
    assert not inspect(upgraded.database.engine).has_table("alembic_version")
    kernels = recorded["answers"]["/v1/kernels"]["items"]
    assert {kernel["status"] for kernel in kernels} == {"verified", "draft", "revoked"}
    for kernel in kernels:
        for part, digest in (("binary", kernel["sha256"]), ("source", kernel["provenance"]["source_sha256"])):
            assert hashlib.sha256(upgraded.http.get(f"/v1/kernels/{kernel['id']}/{part}").content).hexdigest() == digest
    assert upgraded.http.get("/v1/jobs", headers={"Authorization": "Bearer gms_other"}).status_code == 401


def test_only_migrate_upgrades_a_database_that_an_older_release_may_be_using(old_store, kind):
    def layout():
        return {table: len(columns) for table, columns in inspect(database.engine).get_multi_columns().items()}

    def beat():
        with database.transaction() as session:
            session.execute(text("DELETE FROM workers"))
            session.execute(text("INSERT INTO workers (id, host, heartbeat_at) VALUES ('old', 'h', CURRENT_TIMESTAMP)"))

    database = Database(old_store)
    before = layout()
    for words in (["token", "list"], ["jobs"], ["gc"]):
        if kind == "sqlite":
            beat()
        with pytest.raises(gemmsmith.GemmsmithError, match=r"has schema 000[14], .* run `gemmsmith migrate`"):
            command(old_store, *words)
    assert layout() == before
    succeed(old_store, "migrate")
    assert layout() != before
    database.engine.dispose()


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_sqlite_store_is_copied_before_it_is_upgraded(old_store, caplog, monkeypatch):
    def dump(path):
        with closing(sqlite3.connect(path)) as connection:
            return list(connection.iterdump())

    (store := old_store.data_dir / "gemmsmith.db").chmod(0o600)
    before = dump(store)
    with monkeypatch.context() as patch, pytest.raises(gemmsmith.GemmsmithError, match="was not upgraded"):
        patch.setattr(shutil, "copymode", Mock(side_effect=OSError("No space left on device")))
        command(old_store, "token", "list")
    assert (dump(store), list(old_store.data_dir.glob("*schema*"))) == (before, [])

    for _ in range(2):
        succeed(old_store, "token", "list")
    (copy,) = old_store.data_dir.glob("gemmsmith.db.schema-000[14]")
    assert (dump(copy), copy.stat().st_mode & 0o777, caplog.text.count(str(copy))) == (before, 0o600, 1)
    assert "workflow_status" not in "".join(dump(store))


def test_a_job_that_was_open_is_not_lost_to_a_later_requester(upgraded):
    (job,) = upgraded.http.get("/v1/jobs?state=queued").json()["items"]
    with upgraded.database.transaction() as session:
        request = session.get(JobRow, job["id"]).request
    headers = upgraded.token("tune", "later")
    assert upgraded.http.post("/v1/jobs", json=request, headers=headers).json()["id"] == job["id"]
    left = upgraded.http.delete(f"/v1/jobs/{job['id']}", headers=headers).json()
    assert (left["state"], left["position"], left["requester"]) == ("queued", 1, None)


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_migration_may_rebuild_a_table_but_not_orphan_its_children(upgraded, recorded, tmp_path, monkeypatch):
    scripts = shutil.copytree(files("gemmsmith.migrations"), tmp_path / "migrations")
    monkeypatch.setattr(migration, "SCRIPTS", str(scripts))

    def migrate_with(revision, body):
        with upgraded.database.reading() as connection:
            head = connection.scalar(text("SELECT * FROM gemmsmith_version"))
        script = f"from alembic import op\nrevision, down_revision = {revision!r}, {head!r}\ndef upgrade():\n {body}"
        (scripts / f"versions/{revision}.py").write_text(script)
        upgraded.database.migrate()

    migrate_with("rebuild", "with op.batch_alter_table('kernels', recreate='always'): pass")
    with pytest.raises(gemmsmith.GemmsmithError, match="would lack its row of kernels"):
        migrate_with("orphan", "op.execute('DELETE FROM kernels')")
    check_answers(upgraded, recorded)
    with upgraded.database.reading() as connection:
        assert connection.scalar(text("PRAGMA foreign_keys")) == 1


def test_queued_and_running_jobs_complete(upgraded, recorded):
    jobs = {job["state"]: f"/v1/jobs/{job['id']}" for job in recorded["answers"]["/v1/jobs"]["items"]}
    with local_workers(upgraded.database, [stand_in_gpu()], stand_in_tuner):
        ended = [upgraded.http.get(jobs[state], params={"wait": 120}).json() for state in ("running", "queued")]
    assert [(job["state"], job["error"]) for job in ended] == [("succeeded", None)] * 2
    path = f"{jobs['running']}/trials"
    earlier, trials = recorded["answers"][path]["items"], upgraded.http.get(path).json()["items"]
    assert earlier and (cut_to(trials[: len(earlier)], earlier), len(trials)) == (earlier, 2)


def test_the_lock_still_pins_its_bundle(release, upgraded, kind, tmp_path):
    lock, settings = tmp_path / "gemmsmith.lock", upgraded.database.settings
    lock.write_bytes(pinned := (release.folder / kind / lock.name).read_bytes())
    assert json.loads(pinned)["format"] == release.format
    succeed(settings, "lock", release.folder / kind / "workloads.json", "--lock", lock)
    assert lock.read_bytes() == pinned
    succeed(settings, "fetch", "--lock", lock, "--out", tmp_path / "kernels", "--cache-dir", tmp_path / "cache")
    fetched = gemmsmith.load(tmp_path / "kernels")
    for name, function in json.loads(pinned)["functions"].items():
        pins = [(pin["kernel_id"], pin["max_m"]) for pin in function["dispatch"]]
        assert [(line["manifest"]["id"], line["max_m"]) for line in fetched[name].dispatch] == pins
        assert fetched[name].spans == function.get("spans", [])


@pytest.mark.parametrize("release", [SECOND], ids=str, indirect=True)
def test_stored_spans_answer_a_request_with_no_worker(release, upgraded, kind):
    pinned = json.loads((release.folder / kind / "gemmsmith.lock").read_text())["functions"]
    for workload in json.loads((release.folder / kind / "workloads.json").read_text()):
        job, spans = upgraded.submit(workload).json(), pinned[workload["name"]]["spans"]
        assert (job["state"], cut_to(job["spans"], spans)) == ("succeeded", spans)


@pytest.mark.parametrize("release", [SECOND], ids=str, indirect=True)
def test_a_model_keeps_its_page(upgraded, recorded):
    ((path, model),) = recorded["models"].items()
    page = upgraded.http.get(path).raise_for_status().text
    for words in (model["name"], *model["left_out"], *(layer["name"] for layer in model["layers"])):
        assert words in page


def test_the_python_caller_is_served(release, upgraded, recorded, tmp_path):
    token = recorded["headers"]["Authorization"].removeprefix("Bearer ")
    release.caller.fetch(tmp_path / "up.tar.gz", token=token, transport=httpx.MockTransport(upgraded.forward))

"""The release's stores open whole, and their work goes on."""

import hashlib
import json
import shutil
import subprocess
from importlib.resources import files

import httpx
import pytest
from in_process import command, serving
from postgres import program
from release import caller
from release.recorded import HERE, cut_to, released, unpacked
from sqlalchemy import inspect, text
from stand_in import stand_in_gpu, stand_in_tuner

import gemmsmith
from gemmsmith.service.store import migration
from gemmsmith.service.store.settings import Settings
from gemmsmith.service.workers.processes import local_workers


def succeed(settings, *words):
    result = command(settings, *words)
    assert result.exit_code == 0, result.output


@pytest.fixture(params=["sqlite", "postgresql"])
def kind(request):
    return request.param


@pytest.fixture
def recorded(kind):
    return released(f"{kind}/answers")


@pytest.fixture
def upgraded(kind, recorded, request, tmp_path):
    """Today's service on the release's store, called with the release's token."""
    if kind == "sqlite":
        url = ""
        (tmp_path / "gemmsmith.db").write_bytes(unpacked("sqlite/gemmsmith.db"))
    else:
        url = request.getfixturevalue("postgres").database()
        restore = [program("psql"), "--no-psqlrc", "--set=ON_ERROR_STOP=1", "--single-transaction", "--file=-", url]
        subprocess.run(restore, input=unpacked("postgresql/dump.sql"), check=True, stdout=subprocess.DEVNULL)
    succeed(settings := Settings.of(tmp_path, url), "migrate")
    with serving(settings) as api:
        api.http.headers.update(recorded["headers"])
        yield api


def check_answers(api, recorded):
    for path, answer in recorded["answers"].items():
        assert cut_to(api.http.get(path).json(), answer) == cut_to(answer, answer), path


def test_jobs_trials_kernels_and_tokens_are_as_the_release_left_them(upgraded, recorded):
    check_answers(upgraded, recorded)
    assert not inspect(upgraded.database.engine).has_table("alembic_version")
    kernels = recorded["answers"]["/v1/kernels"]["items"]
    assert {each["status"] for each in kernels} == {"verified", "draft", "revoked"}
    for each in kernels:
        for part, digest in (("binary", each["sha256"]), ("source", each["provenance"]["source_sha256"])):
            assert hashlib.sha256(upgraded.http.get(f"/v1/kernels/{each['id']}/{part}").content).hexdigest() == digest
    assert upgraded.http.get("/v1/jobs", headers={"Authorization": "Bearer gms_other"}).status_code == 401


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
    (earlier,), (first, _) = recorded["answers"][path]["items"], upgraded.http.get(path).json()["items"]
    assert cut_to(first, earlier) == earlier


def test_the_lock_still_pins_its_bundle(upgraded, kind, tmp_path):
    lock, settings = tmp_path / "gemmsmith.lock", upgraded.database.settings
    lock.write_bytes(pinned := (HERE / kind / lock.name).read_bytes())
    (tmp_path / "workloads.csv").write_text("name,m,n,k\nplain,16,64,128\nplain,64,64,128\n")
    succeed(settings, "lock", tmp_path / "workloads.csv", "--lock", lock)
    assert lock.read_bytes() == pinned
    succeed(settings, "fetch", "--lock", lock, "--out", tmp_path / "kernels", "--cache-dir", tmp_path / "cache")
    pins = json.loads(pinned)["functions"]["plain"]["dispatch"]
    dispatch = gemmsmith.load(tmp_path / "kernels")["plain"].dispatch
    assert [(each["manifest"]["id"], each["max_m"]) for each in dispatch] == [
        (p["kernel_id"], p["max_m"]) for p in pins
    ]


def test_the_python_caller_is_served(upgraded, recorded, tmp_path):
    token = recorded["headers"]["Authorization"].removeprefix("Bearer ")
    caller.fetch(tmp_path / "up.tar.gz", token=token, transport=httpx.MockTransport(upgraded.forward))

"""Migration, and what happens when the database is lost or full."""

import json
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from in_process import H100, SMALL, on_postgresql, on_sqlite, problem
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import event, text

from gemmsmith.service.cli import serve
from gemmsmith.service.logs import JsonFormatter
from gemmsmith.service.server.run import Server
from gemmsmith.service.store import tokens
from gemmsmith.service.store.database import Database, Unavailable
from gemmsmith.service.store.migration import VERSION_TABLE
from gemmsmith.service.store.settings import Settings
from gemmsmith.service.store.tables import Base, JobRow
from gemmsmith.tuner.errors import GemmsmithError, InvalidInput


def test_the_migrations_make_exactly_the_tables(api):
    def comparable(_object, name, *_):
        return (api.database.engine.name, name) != ("sqlite", "ix_jobs_queue")  # whose DESC is not reflected

    options = {"version_table": VERSION_TABLE, "include_object": comparable}
    with api.database.reading() as connection:
        assert compare_metadata(MigrationContext.configure(connection, opts=options), Base.metadata) == []


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_those_that_start_together_migrate_once(kind, postgres, tmp_path):
    """Neither a file's lock nor the database's tells a thread from a process."""
    url = postgres.database() if kind == "postgresql" else ""
    folders = [tmp_path / str(host if url else 0) for host in range(3)]  # hosts share no file to lock
    databases = [Database(Settings.of(folder, url)) for folder in folders]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(Database.migrate, databases))
    with databases[0].reading() as connection:
        assert len(connection.execute(text("SELECT * FROM gemmsmith_version")).all()) == 1


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_another_applications_revision_is_left_alone(kind, postgres, tmp_path):
    database = Database(Settings.of(tmp_path, postgres.database() if kind == "postgresql" else ""))
    with database.transaction() as session:
        session.execute(text("CREATE TABLE alembic_version AS SELECT '0001' AS version_num"))
    database.migrate()
    database.migrate()
    with database.reading() as connection:
        assert connection.scalars(text("SELECT * FROM alembic_version")).all() == ["0001"]
        assert connection.scalar(text("SELECT count(*) FROM kernels")) == 0
    database.engine.dispose()


def test_a_newer_schema_is_refused(api):
    with api.database.transaction() as session:
        session.execute(text("UPDATE gemmsmith_version SET version_num = '9999'"))
    with pytest.raises(GemmsmithError, match=r"schema 9999, newer than .* upgrade gemmsmith"):
        api.database.migrate()


@pytest.mark.parametrize(
    "url",
    ["mysql://user:secret@localhost/db", "sqlite://", "sqlite:///:memory:", "secret", "postgresql://user:secret/db"],
)
def test_an_unusable_url_is_refused_without_being_repeated(url, tmp_path):
    with pytest.raises(InvalidInput, match="postgresql://") as refusal:
        Database(Settings.of(tmp_path, url))
    assert "secret" not in str(refusal.value)


@on_postgresql
def test_a_lost_database_gives_503_and_the_server_recovers_by_itself(api, postgres):
    job = api.submit().json()
    postgres.crash()
    try:
        for response in (api.submit(SMALL | {"m": 1}), api.best(), api.http.get("/healthz")):
            assert "127.0.0.1" not in problem(response, 503)["detail"]
            assert response.headers["Retry-After"]
    finally:
        postgres.start()
    assert api.http.get("/v1/jobs").json()["items"] == [job]


def test_a_service_that_starts_in_an_outage_waits_a_minute_for_the_database(tmp_path, monkeypatch, caplog):
    settings, seconds = Settings.of(tmp_path, f"sqlite:///{tmp_path}/later/store.db"), count(step=25)
    monkeypatch.setattr(serve, "time", clock := SimpleNamespace(monotonic=lambda: next(seconds), sleep=lambda _: None))
    with pytest.raises(Unavailable):
        serve.awaited(settings)
    assert caplog.text.count("unable to open database file") == 2

    clock.sleep = lambda _: (tmp_path / "later").mkdir()
    with serve.awaited(settings).reading() as connection:
        assert connection.scalar(text("SELECT count(*) FROM jobs")) == 0


@on_sqlite
def test_a_full_disk_gives_503_and_damages_nothing(api):
    def no_room(connection, *_):
        connection.execute("PRAGMA max_page_count = 1")  # growth now fails with SQLITE_FULL, as on a full disk

    kernel_id = api.tune()["kernel_id"]
    api.register()
    event.listen(api.database.engine, "checkout", no_room)
    refused_m, refused = next((m, r) for m in count(100) if (r := api.submit(SMALL | {"m": m})).status_code != 202)
    problem(refused, 503)
    assert api.best().json()["id"] == kernel_id

    event.remove(api.database.engine, "checkout", no_room)
    api.database.engine.dispose()
    with api.database.reading() as connection:
        assert connection.scalar(text("PRAGMA integrity_check")) == "ok"
        assert connection.scalar(text("SELECT count(*) FROM requests")) == refused_m - 100
    assert api.count(JobRow) == 1 + refused_m - 100
    assert api.submit(SMALL | {"m": refused_m}).status_code == 202


def test_metrics_count_jobs_workers_and_requests(api):
    api.register()
    api.job(api.submit().json()["id"])
    api.best()
    families = text_string_to_metric_families(api.http.get("/metrics").text)
    samples = {
        (sample.name, *sorted(sample.labels.values())): sample.value for family in families for sample in family.samples
    }
    assert (samples["gemmsmith_jobs", "queued"], samples["gemmsmith_jobs", "failed"]) == (1, 0)
    assert samples["gemmsmith_workers", H100, "idle"] == 1
    assert samples["gemmsmith_http_request_seconds_count", "/v1/jobs/{job_id}", "200", "GET"] >= 1
    assert samples["gemmsmith_http_request_seconds_count", "/v1/kernels/best", "404", "GET"] >= 1


def test_a_write_is_logged_as_one_line_with_its_caller_and_without_the_token(api, caplog):
    headers = api.token("tune", "ci")
    with caplog.at_level(logging.INFO, "gemmsmith"):
        api.http.delete("/v1/jobs/a%0Ab", headers=headers)
    (line,) = (JsonFormatter().format(record) for record in caplog.records if record.name.startswith("gemmsmith"))
    assert json.loads(line).items() >= {"path": "/v1/jobs/a\nb", "status": 422, "caller": "ci"}.items()
    assert "\n" not in line
    assert "gms_" not in line


def test_a_store_that_cannot_be_used_says_why(tmp_path):
    with pytest.raises(InvalidInput, match="data-dir: cannot use"):
        Settings.of(Path("~no-such-user/data"))
    (tmp_path / "gemmsmith.db").write_text("no database" * 100)
    with pytest.raises(GemmsmithError, match="file is not a database"):
        Database(Settings.of(tmp_path)).migrate()
    (tmp_path / "other" / "migration.lock").mkdir(parents=True)
    with pytest.raises(InvalidInput, match="data-dir: cannot write"):
        Database(Settings.of(tmp_path / "other")).migrate()


def test_text_that_cannot_be_encoded_is_refused_like_any_other(api):
    with pytest.raises(InvalidInput, match="--host"):
        Server(api.database, "a..b", 0, anonymous_reads=False)
    with api.database.transaction() as session:
        assert tokens.callers(session.connection(), ["\udcff"]) == {}
        with pytest.raises(GemmsmithError, match="no token is named"):
            tokens.revoke(session, "\udcff")


@on_postgresql
@pytest.mark.parametrize("setting", ["transaction_read_only = on", "idle_in_transaction_session_timeout = 1"])
def test_a_standby_or_a_transaction_that_timed_out_is_an_outage_and_not_a_failure(api, setting):
    def write():
        with api.database.transaction() as session:
            session.execute(text(f"SET LOCAL {setting}"))
            time.sleep(0.2)
            session.execute(text("DELETE FROM workers"))

    with pytest.raises(Unavailable):
        write()


@pytest.mark.parametrize("given", ["url", "variable"])
def test_libpqs_options_are_the_users_own(postgres, tmp_path, monkeypatch, given):
    """A pooler such as PgBouncer refuses a connection that has any."""
    url = postgres.database()
    if given == "url":
        url += "?options=-csearch_path%3Dteam"
    else:
        monkeypatch.setenv("PGOPTIONS", "-csearch_path=team")
    database = Database(Settings.of(tmp_path, url))
    with database.transaction() as session:
        assert session.connection().connection.driver_connection.info.options == "-csearch_path=team"
        assert session.scalar(text("SHOW idle_in_transaction_session_timeout")) == "1min"
    database.engine.dispose()


@on_postgresql
def test_a_pooler_that_loses_prepared_statements_is_named(api):
    with pytest.raises(GemmsmithError, match="PgBouncer"), api.database.transaction() as session:
        session.execute(text("EXECUTE prepared_on_another_connection"))

"""When a worker takes a peer for dead."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from in_process import SMALL, on_postgresql, on_sqlite
from sqlalchemy import update
from support import eventually

from gemmsmith.service.jobs import store
from gemmsmith.service.store.registry import SILENT_FOR
from gemmsmith.service.store.tables import WorkerRow, now
from gemmsmith.service.workers import membership, worker


@pytest.fixture
def beats(monkeypatch):
    """Grows by one with each heartbeat, which come quickly."""
    counted, beat = [], membership.beat
    monkeypatch.setattr(worker, "HEARTBEAT_S", 0.02)
    monkeypatch.setattr(membership, "beat", lambda *given, **named: counted.append(1) or beat(*given, **named))
    return counted


@contextmanager
def watching(api):
    """A worker that compiles drafts, and so takes none of these jobs."""
    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(worker.Worker(api.database, None, stop, threading.Event()).run, "never ran")
        try:
            yield
        finally:
            stop.set()
        running.result()


def busy_worker(api, name, m):
    api.register(name)
    job_id = api.submit(SMALL | {"m": m}).json()["id"]
    with api.database.transaction() as session:
        store.start(session, job_id, session.get(WorkerRow, name))
    return job_id


def silence(session, *names):
    session.execute(update(WorkerRow).where(WorkerRow.id.in_(names)).values(heartbeat_at=now() - 2 * SILENT_FOR))


@on_postgresql
def test_a_host_that_is_lost_in_a_transaction_holds_up_no_other_worker(api, beats):
    writing, beating, other = (busy_worker(api, name, m) for m, name in enumerate(("writing", "beating", "other"), 1))
    with api.database.transaction() as session:
        silence(session, "writing", "beating", "other")
    with api.database.transaction() as unfinished:
        store.change(unfinished, writing, trials_done=1)
        unfinished.execute(update(WorkerRow).filter_by(id="beating").values(draining=False))
        with watching(api):
            try:
                eventually(lambda: len(beats) > 3, 10)
                assert [api.job(job_id)["state"] for job_id in (writing, beating, other)] == [
                    "running",
                    *["queued"] * 2,
                ]
            finally:
                unfinished.connection().connection.rollback()  # as PostgreSQL does after a minute
            eventually(lambda: api.job(writing)["state"] == "queued" and api.count(WorkerRow) == 1)


@on_sqlite
def test_a_database_that_stalls_makes_no_worker_take_its_peers_for_dead(api, beats, monkeypatch):
    monkeypatch.setattr(worker, "LATE_S", 0.1, raising=False)
    job_id = busy_worker(api, "peer", 1)
    with watching(api):
        eventually(lambda: beats)
        with api.database.transaction(lock="as VACUUM does") as session:
            silence(session, "peer")
            time.sleep(0.2)
            before = len(beats)
        eventually(lambda: len(beats) > before + 2)
        assert api.job(job_id)["state"] == "running"

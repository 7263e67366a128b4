"""A worker process: it takes jobs from its queues, one at a time, until it is told to stop."""

import os
import socket
import threading

from dbos import DBOS, DBOSPortableJSONSerializer
from sqlalchemy import delete

from gemmsmith.service.database import Database, insert
from gemmsmith.service.jobs import queue
from gemmsmith.service.jobs.run import run_job
from gemmsmith.service.locks import file_lock
from gemmsmith.service.tables import WorkerRow, now
from gemmsmith.service.workers.registry import HEARTBEAT_S
from gemmsmith.tuner.driver import Gpu
from gemmsmith.tuner.tuning import Tuner

RECOVERIES = 5  # graceful restarts count too


def worker_id(gpu: Gpu | None) -> str:
    """Stable, so that a restarted worker resumes its own job."""
    return f"gpu-{gpu.uuid}" if gpu else f"drafts-{socket.gethostname()}"


def run_worker(database: Database, tuner: Tuner | None, stop: threading.Event) -> None:
    """Without a tuner, compiles drafts. A second worker of the same identity waits until the first has gone."""
    gpu = tuner.gpu if tuner else None
    identity, turn = worker_id(gpu), threading.Lock()

    @DBOS.step()
    def step(job_id: str) -> None:
        with turn:  # each of a GPU's two queues may deliver a job
            run_job(database, job_id, identity, tuner)

    @DBOS.workflow(name=queue.WORKFLOW, max_recovery_attempts=RECOVERIES)
    def workflow(job_id: str) -> None:
        step(job_id)

    queues = [queue.name(gpu.arch, model) for model in (None, gpu.name)] if gpu else [queue.DRAFTS]
    with file_lock(database.settings.data_dir / f"{identity}.lock"):
        DBOS(
            config={
                "name": "gemmsmith",
                "system_database_url": database.settings.database_url,
                "application_version": queue.APPLICATION_VERSION,
                "executor_id": identity,
                "serializer": DBOSPortableJSONSerializer(),
                "run_migrations": False,
                "log_level": "ERROR",
            }
        )
        DBOS.listen_queues(queues)
        DBOS.launch()
        for name in queues:
            DBOS.register_queue(name, worker_concurrency=1, polling_interval_sec=0.1)
        description = {"host": socket.gethostname(), "gpu": gpu and gpu.name, "arch": gpu and gpu.arch}
        while not stop.is_set():
            with database.transaction() as session:
                insert(session, WorkerRow, replace=True, id=identity, **description, heartbeat_at=now())
            stop.wait(HEARTBEAT_S)
        with database.transaction() as session:
            session.execute(delete(WorkerRow).filter_by(id=identity))
        os._exit(0)  # a job in progress keeps its trials, and resumes when this identity is next started

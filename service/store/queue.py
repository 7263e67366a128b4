"""The DBOS queues, which deliver a job's id to a worker. The job itself lives in our own tables.

A worker listens to one queue, that of its GPU model, so it never holds a second job that an idle peer could run.
Each attempt at a job is offered on the queue of every model that can serve it, and the first claim wins. Offers are
made under `LOCK`, which keeps this true: the queue of each registered worker has every queued job that it can serve.
"""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from dbos import DBOSClient, DBOSPortableJSONSerializer
from sqlalchemy import select
from sqlalchemy.orm import Session

from gemmsmith.service.store.database import Database
from gemmsmith.service.store.registry import serves
from gemmsmith.service.store.tables import JobRow, WorkerRow

WORKFLOW = "run_job"
APPLICATION_VERSION = "1"  # changing it would strand the jobs that are queued
LOCK = "queue"


class Offer(NamedTuple):
    job_id: str
    attempt: int

    @classmethod
    def of(cls, workflow_id: str) -> "Offer":
        job_id, attempt, _ = workflow_id.split("/", 2)
        return cls(job_id, int(attempt))


def name(worker: WorkerRow) -> str:
    return f"{worker.arch}/{worker.gpu}" if worker.gpu else "drafts"


class Queue:
    """A method with a session works in that transaction, which holds `LOCK`. Offering twice is harmless."""

    def __init__(self, database: Database) -> None:
        self._client = DBOSClient(
            system_database_url=database.settings.database_url, serializer=DBOSPortableJSONSerializer(), lazy=True
        )

    def offer(self, session: Session, job: JobRow, workers: Iterable[WorkerRow] = ()) -> None:
        """To `workers`, or to all."""
        able = (worker for worker in workers or session.scalars(select(WorkerRow)) if serves(worker, job))
        for queue in {name(worker) for worker in able}:
            self._client.enqueue_in_transaction(
                session,
                {
                    "workflow_name": WORKFLOW,
                    "queue_name": queue,
                    "workflow_id": f"{job.id}/{job.attempt}/{queue}",
                    "app_version": APPLICATION_VERSION,
                    # DBOS takes the lowest first, from 1. An interrupted job goes ahead of its equals.
                    "priority": 2 * (101 - job.priority) - bool(job.started_at),
                },
                job.id,
                job.attempt,
            )

    def offer_again(self, session: Session, job: JobRow) -> None:
        """Voids the earlier offers, and fences out whoever claimed one."""
        job.state, job.worker_id, job.attempt = "queued", None, job.attempt + 1
        self.offer(session, job)

    def open(self, session: Session, worker: WorkerRow) -> None:
        """Fills the queue of a worker that is about to register, unless a peer has kept it filled."""
        if not session.scalar(select(WorkerRow.id).filter_by(arch=worker.arch, gpu=worker.gpu).limit(1)):
            for job in session.scalars(select(JobRow).filter_by(state="queued").order_by(JobRow.created_at)).all():
                self.offer(session, job, [worker])

    def forget(self, before: datetime) -> None:
        """Deletes DBOS's records of the offers that are over."""
        while old := self._client.list_workflows(
            status=["SUCCESS", "ERROR", "CANCELLED"], end_time=before.isoformat(), limit=500
        ):
            self._client.delete_workflows([workflow.workflow_id for workflow in old])
        self._client.destroy()  # nothing else opens its own connections

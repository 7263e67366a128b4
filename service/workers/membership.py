"""Workers joining and leaving the fleet, and what becomes of their jobs. Each call needs the queue's lock."""

import logging

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from gemmsmith.service.jobs import store
from gemmsmith.service.store.queue import Queue
from gemmsmith.service.store.registry import SILENT_FOR, clock, heard_from
from gemmsmith.service.store.tables import JobRow, WorkerRow

log = logging.getLogger(__name__)


def join(session: Session, queue: Queue, worker: WorkerRow, fault: str | None = None) -> None:
    queue.open(session, worker)
    worker.heartbeat_at, worker.fault = clock(session), fault
    session.merge(worker)


def fail(session: Session, queue: Queue, worker: WorkerRow, fault: str) -> None:
    """The last act of a worker that cannot go on. It stays listed, with its fault, until it next joins."""
    join(session, queue, worker, fault)
    release(session, queue, worker.id, death=f"failed: {fault}")


def beat(session: Session, worker_id: str) -> bool:
    """False if the worker has been taken for dead, and must join again. This alone needs no lock."""
    beating = update(WorkerRow).filter_by(id=worker_id).values(heartbeat_at=clock(session))
    return session.scalar(beating.returning(WorkerRow.id)) is not None


def leave(session: Session, queue: Queue, worker_id: str) -> None:
    session.execute(delete(WorkerRow).filter_by(id=worker_id))
    release(session, queue, worker_id, death=None)


def silent(session: Session) -> set[str]:
    """The workers that have stopped beating, and those that hold a job without being registered."""
    beating = select(WorkerRow.id).where(heard_from(session))
    busy = select(JobRow.worker_id).filter_by(state="running")
    return {
        *session.scalars(select(WorkerRow.id).where(WorkerRow.id.not_in(beating))),
        *filter(None, session.scalars(busy.where(JobRow.worker_id.not_in(beating)))),
    }


def remove_silent(session: Session, queue: Queue) -> None:
    for worker_id in silent(session):
        log.warning("worker is silent", extra={"worker": worker_id})
        session.execute(delete(WorkerRow).filter_by(id=worker_id))
        release(session, queue, worker_id, death=f"was silent for {SILENT_FOR.seconds} s")


def release(session: Session, queue: Queue, worker_id: str, death: str | None) -> None:
    """Puts a worker's job back, with its trials. `death` says how the worker ended, unless it left in good order."""
    for job in session.scalars(select(JobRow).filter_by(worker_id=worker_id, state="running").with_for_update()).all():
        if not death or store.count_death(session, job, f"the worker {worker_id} {death}"):
            log.info("job queued again", extra={"job": job.id, "worker": worker_id, "death": death})
            queue.offer_again(session, job)

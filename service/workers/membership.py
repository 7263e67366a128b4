"""Workers joining and leaving the fleet, and what becomes of their jobs. Each call that ends a worker needs `LOCK`."""

import logging

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from gemmsmith.service.jobs import store
from gemmsmith.service.store.registry import SILENT_FOR, clock, heard_from
from gemmsmith.service.store.tables import JobRow, WorkerRow

LOCK = "workers"

log = logging.getLogger(__name__)


def join(session: Session, worker: WorkerRow, fault: str | None = None) -> None:
    worker.heartbeat_at, worker.fault, worker.draining = clock(session), fault, False
    session.merge(worker)


def fail(session: Session, worker: WorkerRow, fault: str) -> None:
    """The last act of a worker that cannot go on. It stays listed, with its fault, until it next joins."""
    join(session, worker, fault)
    release(session, worker.id, death=f"failed: {fault}")


def beat(session: Session, worker_id: str, *, draining: bool) -> bool:
    """False if the worker has been taken for dead, and must join again."""
    beating = update(WorkerRow).filter_by(id=worker_id).values(heartbeat_at=clock(session), draining=draining)
    return session.scalar(beating.returning(WorkerRow.id)) is not None


def leave(session: Session, worker_id: str) -> None:
    session.execute(delete(WorkerRow).filter_by(id=worker_id))
    release(session, worker_id, death=None)


def silent(session: Session) -> set[str]:
    """The workers that have stopped beating, and those that hold a job without being registered."""
    beating = select(WorkerRow.id).where(heard_from(session))
    busy = select(JobRow.worker_id).filter_by(state="running")
    return {
        *session.scalars(select(WorkerRow.id).where(WorkerRow.id.not_in(beating))),
        *filter(None, session.scalars(busy.where(JobRow.worker_id.not_in(beating)))),
    }


def remove_silent(session: Session, suspects: set[str]) -> None:
    """Leaves for a later call the rows that one still has locked. Waiting for those would stop every peer's beat."""
    for worker_id in suspects & silent(session):
        unlocked = select(WorkerRow.id).filter_by(id=worker_id).with_for_update(skip_locked=True)
        if session.scalar(delete(WorkerRow).where(WorkerRow.id.in_(unlocked)).returning(WorkerRow.id)):
            log.warning("worker is silent", extra={"worker": worker_id})
        release(session, worker_id, death=f"was silent for {SILENT_FOR.seconds} s", skip_locked=True)


def release(session: Session, worker_id: str, death: str | None, *, skip_locked: bool = False) -> None:
    """Puts a worker's job back, with its trials. `death` says how the worker ended, unless it left in good order."""
    held = select(JobRow).filter_by(worker_id=worker_id, state="running")
    for job in session.scalars(held.with_for_update(skip_locked=skip_locked)).all():
        if not death or store.count_death(session, job, f"the worker {worker_id} {death}"):
            log.info("job queued again", extra={"job": job.id, "worker": worker_id, "death": death})
            store.queue_again(job)

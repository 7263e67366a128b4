"""Who wants each open job. Equal requests share one, which is cancelled only when the last of them is withdrawn."""

from sqlalchemy import ColumnElement, delete, select
from sqlalchemy.orm import Session

from gemmsmith.service.errors import Forbidden
from gemmsmith.service.jobs import queue, store
from gemmsmith.service.schemas import OPEN_STATES, Job
from gemmsmith.service.store.database import Database
from gemmsmith.service.store.tables import JobRow, RequestRow
from gemmsmith.service.store.tokens import Caller


def add(session: Session, job: JobRow, requester: str, command: str, priority: int) -> None:
    """Under the queue's lock, for an open job, which may be new. Asking again can only raise the priority."""
    earlier = session.get(RequestRow, (job.id, requester, command))
    if earlier and earlier.priority >= priority:
        return
    turn = queue.next_turn(session, job, requester, priority)
    session.add(job)
    session.flush()
    session.merge(RequestRow(job_id=job.id, requester=requester, command=command, priority=priority, turn=turn))
    _follow_requests(session, job)


def cancel(database: Database, job_id: str, caller: Caller) -> Job:
    """Withdraws the caller's request. An admin cancels the job for everyone."""
    with database.transaction(queue.LOCK) as session:
        job = store.row_of(session, job_id, locked=True)
        if caller.may("admin"):
            store.end(session, job.id, "cancelled")
        elif job.state in OPEN_STATES and not withdraw(session, job, RequestRow.requester == caller.name):
            raise Forbidden(f"{caller.name} has no request for this job; only its requesters or an admin can cancel it")
        return store.present(session, job)


def withdraw(session: Session, job: JobRow, which: ColumnElement[bool]) -> bool:
    """Under the queue's lock, with the job's row locked. Says whether there was such a request."""
    removal = delete(RequestRow).filter_by(job_id=job.id).where(which)
    if withdrawn := bool(session.scalars(removal.returning(RequestRow.job_id)).all()):
        _follow_requests(session, job)
    return withdrawn


def _follow_requests(session: Session, job: JobRow) -> None:
    """A job belongs to its earliest request, and stands in the queue where its best placed one does."""
    requests = session.scalars(select(RequestRow).filter_by(job_id=job.id).order_by(RequestRow.created_at)).all()
    if not requests:
        store.end(session, job.id, "cancelled")
        return
    best = min(requests, key=lambda request: (-request.priority, request.turn))
    job.requester, job.priority = requests[0].requester or None, best.priority
    if not job.started_at:
        job.turn = best.turn

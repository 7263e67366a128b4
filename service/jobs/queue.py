"""The order in which queued jobs start. The queue is no more than those rows of the table `jobs`.

Higher priorities go first. Within one, jobs start in rounds, and a job's `turn` is the number of its round. Each
requester has at most one job in a round, so a newcomer waits for one job of each of the others, not for a backlog.
"""

from collections import defaultdict
from collections.abc import Iterable

from sqlalchemy import ColumnElement, Select, and_, exists, func, or_, select
from sqlalchemy.orm import Session

from gemmsmith.service.store import registry
from gemmsmith.service.store.tables import JobRow, RequestRow

LOCK = "queue"  # for adding and withdrawing requests. Neither a worker nor a read ever takes it
ORDER = JobRow.priority.desc(), JobRow.turn, JobRow.created_at
FIRST_TURN = 0  # ahead of every round, for a job that was interrupted


def for_worker(arch: str | None, gpu: str | None) -> Select[JobRow]:
    """In order. A worker with no GPU compiles drafts."""
    return select(JobRow).where(_runnable(arch if gpu else None, [gpu])).order_by(*ORDER)


def next_turn(session: Session, job: JobRow, requester: str, priority: int) -> int:
    """The first round that has not begun, and is after the requester's other jobs."""
    arch, models = _arch(job), _models(session, job)
    unstarted = select(JobRow.turn).filter_by(priority=priority, started_at=None).order_by(JobRow.turn).limit(1)
    fronts = (session.scalar(unstarted.where(_runnable(arch, [model]))) for model in models)
    # Where models of GPU are in different rounds, joining the earliest would jump the queue of the others.
    if not (front := max(filter(None, fronts), default=None)):
        return (session.scalar(select(func.max(JobRow.turn))) or FIRST_TURN) + 1
    begun = session.scalar(select(exists().where(JobRow.turn == front, JobRow.started_at.is_not(None))))
    own = select(RequestRow.turn).filter_by(requester=requester, priority=priority).order_by(RequestRow.turn.desc())
    last_own = session.scalar(own.join(JobRow).where(_runnable(arch, models)).limit(1)) or FIRST_TURN
    return max(front + 1 if begun else front, last_own + 1)


def positions(session: Session, jobs: Iterable[JobRow]) -> dict[str, int]:
    """By id, for those that are queued: from 1, among the jobs that wait for the same workers."""
    groups = defaultdict(list)
    for job in jobs:
        if job.state == "queued":
            groups[_arch(job), _models(session, job), job.priority].append(job)
    found: dict[str, int] = {}
    for (arch, models, priority), group in groups.items():
        rivals, turns = _runnable(arch, models), [job.turn for job in group]
        counted = select(func.count()).where(rivals)  # twice, since the index serves each condition but not their OR
        ahead = session.scalars(counted.where(JobRow.priority > priority)).one()
        ahead += session.scalars(counted.where(JobRow.priority == priority, JobRow.turn < min(turns))).one()
        number = func.row_number().over(order_by=(JobRow.turn, JobRow.created_at)).label("number")
        same_rounds = JobRow.priority == priority, JobRow.turn.between(min(turns), max(turns))
        numbered = select(JobRow.id, number).where(rivals, *same_rounds).subquery()
        wanted = select(numbered).where(numbered.c.id.in_([job.id for job in group]))
        found |= {job_id: ahead + number for job_id, number in session.execute(wanted)}
    return found


def _runnable(arch: str | None, models: Iterable[str | None]) -> ColumnElement[bool]:
    """The queued jobs that one of these models of GPU can run or, with no `arch`, the drafts."""
    queued = and_(JobRow.state == "queued", JobRow.draft == (not arch))
    if not arch:
        return queued
    return and_(queued, JobRow.arch == arch, or_(JobRow.gpu.is_(None), JobRow.gpu.in_([*filter(None, models)])))


def _arch(job: JobRow) -> str | None:
    return None if job.draft else job.arch


def _models(session: Session, job: JobRow) -> frozenset[str | None]:
    """Of the GPUs that may run it."""
    return frozenset([worker.gpu for worker in registry.serving(session, job)] or [job.gpu])

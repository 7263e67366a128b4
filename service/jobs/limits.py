"""What keeps a new job out of the queue. A request that joins an open job adds no work, so neither limit applies."""

from datetime import timedelta

from sqlalchemy import case, func, or_, select
from sqlalchemy.orm import Session

from gemmsmith.service.errors import Forbidden, ServiceError
from gemmsmith.service.store.tables import JobRow, now
from gemmsmith.service.store.tokens import Caller

HOUR_S = 3600


def check_room(session: Session, limit: int) -> None:
    if session.scalars(select(func.count()).where(JobRow.state == "queued")).one() >= limit:
        raise ServiceError(429, f"the queue is at its limit of {limit} jobs; try again later", {"Retry-After": "30"})


def check_gpu_time(session: Session, job: JobRow, caller: Caller) -> None:
    if caller.gpu_hours is None or job.draft:
        return
    needed, taken = job.expected_seconds / HOUR_S, _gpu_seconds(session, caller.name) / HOUR_S
    facts = f"{caller.name} may use {caller.gpu_hours:g} GPU hours a day, and this job would take about {needed:.2g}"
    if needed > caller.gpu_hours:
        raise Forbidden(f"{facts}; lower its budget, or ask an admin for `gemmsmith token limit`")
    if taken + needed > caller.gpu_hours:
        remedy = "cancel some jobs, or try again later"
        raise ServiceError(429, f"{facts}, with {taken:.2f} used or queued; {remedy}", {"Retry-After": "300"})


def _gpu_seconds(session: Session, requester: str) -> float:
    """What the jobs that ended in the last day took, and what the open ones are expected to take, or have."""
    is_open, used, expected = JobRow.finished_at.is_(None), JobRow.gpu_seconds, JobRow.expected_seconds
    total = select(func.sum(case((is_open & (expected > used), expected), else_=used)))
    recent = or_(is_open, JobRow.finished_at > now() - timedelta(days=1))
    return session.scalar(total.where(JobRow.requester == requester, recent)) or 0

"""Lists of jobs, and of the functions that they tune."""

from collections.abc import Sequence

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from gemmsmith.service.jobs import queue
from gemmsmith.service.kernels import search_terms
from gemmsmith.service.store.tables import JobRow, KernelRow


def newest(session: Session, offset: int, limit: int, **filters: object) -> Sequence[JobRow]:
    query = select(JobRow).filter_by(**filters).order_by(JobRow.created_at.desc(), JobRow.id.desc())
    return session.scalars(query.offset(offset).limit(limit)).all()


def queued(session: Session, limit: int) -> Sequence[JobRow]:
    """The first in the queue."""
    query = select(JobRow).filter_by(state="queued").order_by(*queue.ORDER)
    return session.scalars(query.limit(limit)).all()


def count_queued(session: Session) -> int:
    return session.scalars(select(func.count()).where(JobRow.state == "queued")).one()


def origin_of(session: Session, kernel: KernelRow) -> str | None:
    """The id of the first job that ended with this kernel."""
    ended_with_it = JobRow.kernel_ids[str(kernel.m)].as_string() == kernel.id
    query = select(JobRow.id).where(JobRow.function_id == kernel.function_id, ended_with_it)
    return session.scalar(query.order_by(JobRow.created_at).limit(1))


def function_ids(session: Session, search: str, offset: int, limit: int) -> Sequence[str]:
    """Of the functions that match every word, from the one with the newest job."""
    query = select(JobRow.function_id).group_by(JobRow.function_id)
    for word in search_terms.split(search):
        by_kernel = select(KernelRow.function_id).where(search_terms.of_kernel(word))
        query = query.where(search_terms.of_job(word) | JobRow.function_id.in_(by_kernel))
    query = query.order_by(func.max(JobRow.created_at).desc(), JobRow.function_id)
    return session.scalars(query.offset(offset).limit(limit)).all()

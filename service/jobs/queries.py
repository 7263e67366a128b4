"""Lists of jobs, and of the functions that they tune."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from gemmsmith.service.jobs import queue
from gemmsmith.service.kernels import search_terms
from gemmsmith.service.kernels.places import Place
from gemmsmith.service.schemas import OPEN_STATES
from gemmsmith.service.store.tables import JobRow, Json, KernelRow, TunedIntervalRow
from gemmsmith.tuner.manifest.span import Span


class JobSummary(NamedTuple):
    """What is quick to read of thousands of jobs."""

    id: str
    name: str
    function_id: str
    request: Json
    state: str
    error: str | None
    arch: str
    draft: bool
    started_at: datetime | None
    finished_at: datetime | None
    gpu: str | None  # the model that it asked for, or else ran on

    @property
    def open(self) -> bool:
        return self.state in OPEN_STATES

    @property
    def values_of_m(self) -> list[int]:
        m = self.request["workload"]["m"]
        return m if isinstance(m, list) else [m]

    def works_at(self, place: Place) -> bool:
        return self.arch == place.arch and (not place.gpu if self.draft else self.gpu in (None, place.gpu))


GPU = func.coalesce(JobRow.gpu, JobRow.ran_on)
SUMMARY = (*(getattr(JobRow, name) for name in JobSummary._fields[:-1]), GPU)


def newest(session: Session, offset: int, limit: int, **filters: object) -> Sequence[JobRow]:
    query = select(JobRow).filter_by(**filters).order_by(JobRow.created_at.desc(), JobRow.id.desc())
    return session.scalars(query.offset(offset).limit(limit)).all()


def queued(session: Session, limit: int) -> Sequence[JobRow]:
    """The first in the queue."""
    query = select(JobRow).filter_by(state="queued").order_by(*queue.ORDER)
    return session.scalars(query.limit(limit)).all()


def count_queued(session: Session) -> int:
    return session.scalars(select(func.count()).where(JobRow.state == "queued")).one()


def unfinished(session: Session, function_ids: Collection[str]) -> list[JobSummary]:
    """The jobs of these functions that are open, failed or cancelled, newest first."""
    query = select(*SUMMARY).where(JobRow.function_id.in_(function_ids), JobRow.state != "succeeded")
    return list(map(JobSummary._make, session.execute(query.order_by(JobRow.created_at.desc()))))


def spans_between(session: Session, pairs: Collection[tuple[str, str]], gpu: str) -> dict[tuple[str, str], list[Span]]:
    """What `intervals.find` gives, for many pairs of kernels' ids at once."""
    query = select(TunedIntervalRow).filter_by(gpu=gpu).where(TunedIntervalRow.high_id.in_({high for _, high in pairs}))
    found = {(row.low_id, row.high_id): list(map(Span.model_validate, row.spans)) for row in session.scalars(query)}
    used = KernelRow.id.in_({span.kernel_id for spans in found.values() for span in spans})
    revoked = set(session.scalars(select(KernelRow.id).where(used, KernelRow.revoked_at.is_not(None))))
    return {pair: spans for pair, spans in found.items() if revoked.isdisjoint(span.kernel_id for span in spans)}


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

"""Kernels as rows of a table: one for each GPU model that measured it, or one for a draft."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import urlencode

from pydantic import TypeAdapter
from sqlalchemy import Select, exists, func, select, tuple_
from sqlalchemy.orm import Session

from gemmsmith.service.schemas import Job
from gemmsmith.service.store.tables import BestRow, JobRow, KernelRow, MeasurementRow
from gemmsmith.tuner.codegen.generator import generator_version
from gemmsmith.tuner.manifest.format import Status
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.manifest.versions import readable
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.roofline import floor_us, least_bytes

Key = tuple[str, str | None]  # a kernel's id, and a GPU model

_SCHEDULES = TypeAdapter(Schedule)

IS_BEST = exists(BestRow.gpu).where(BestRow.kernel_id == MeasurementRow.kernel_id, BestRow.gpu == MeasurementRow.gpu)
# A pinned search says how good one intrinsic is, and not how good a kernel can be.
IS_UNPINNED = IS_BEST.where(BestRow.open_search)
IS_PINNED = tuple_(MeasurementRow.kernel_id, MeasurementRow.gpu).in_(
    select(BestRow.kernel_id, BestRow.gpu).where(~BestRow.open_search)
)


@dataclass(frozen=True)
class Result:
    """What a table needs of a manifest, which takes far longer to read whole."""

    id: str
    name: str
    workload: Workload
    schedule: Schedule
    arch: str
    status: Status
    stale: bool
    best: bool
    created_at: datetime
    gpu: str | None
    time_us: float | None
    baseline: str | None
    baseline_us: float | None
    speedup: float | None

    @property
    def bytes_moved(self) -> int:
        return least_bytes(self.workload)

    @property
    def floor_us(self) -> float | None:
        return floor_us(self.gpu, self.workload)

    @property
    def url(self) -> str:
        return f"/kernels/{self.id}?{urlencode({'gpu': self.gpu})}" if self.gpu else f"/kernels/{self.id}"


def keys() -> Select[str, str]:
    """The start of a query for `load`."""
    return select(KernelRow.id, MeasurementRow.gpu).outerjoin(MeasurementRow)


def load(session: Session, wanted: Iterable[Sequence[Any]]) -> list[Result]:
    """Takes pairs of a kernel's id and a GPU model, and keeps their order."""
    order: list[Key] = [(kernel_id, gpu) for kernel_id, gpu in wanted]
    k, m = KernelRow, MeasurementRow
    query = (
        keys()
        .add_columns(k.function_id, k.arch, k.generator, k.created_at, k.revoked_at)
        .add_columns(m.time_us, m.baseline_us, m.speedup, m.details["baseline"].label("baseline"))
        .add_columns(k.manifest["workload"].label("workload"), k.manifest["schedule"].label("schedule"))
        .add_columns(IS_BEST.label("best"))
        .where(k.id.in_({kernel_id for kernel_id, _ in order}))
    )
    rows = {(row.id, row.gpu): row for row in session.execute(query)}
    named = _names(session, {row.function_id for row in rows.values()})
    copied = ("id", "arch", "best", "created_at", "gpu", "time_us", "baseline", "baseline_us", "speedup")
    return [
        Result(
            workload=(workload := Workload.model_validate(readable(row.workload))),
            name=named.get(row.function_id) or workload.default_name,
            schedule=_SCHEDULES.validate_python(row.schedule),
            status="revoked" if row.revoked_at else "verified" if row.gpu else "draft",
            stale=row.generator != generator_version(),
            **{name: getattr(row, name) for name in copied},
        )
        for row in map(rows.get, order)
        if row  # a draft may have been measured since its key was read
    ]


def by_id(session: Session, kernel_ids: Iterable[str], gpu: str | None = None) -> dict[str, Result]:
    """With the figures from `gpu` if there are any, and otherwise the latest."""
    query = keys().where(KernelRow.id.in_(kernel_ids)).order_by(MeasurementRow.measured_at)
    return {each.id: each for each in sorted(load(session, session.execute(query)), key=lambda each: each.gpu == gpu)}


class Outcome(NamedTuple):
    """What a list says of a finished job: its kernel's result if it has one kernel, and how many of them lost."""

    result: Result | None
    losses: int


def outcomes(session: Session, jobs: Sequence[Job]) -> dict[str, Outcome]:
    single = by_id(session, [job.kernel_id for job in jobs if job.kernel_id])
    kernel_ids = {job.id: {entry.kernel_id for entry in job.dispatch} for job in jobs}
    query = select(MeasurementRow.kernel_id, MeasurementRow.speedup)
    speedups = session.execute(query.where(MeasurementRow.kernel_id.in_(set().union(*kernel_ids.values()))))
    lost = {kernel_id for kernel_id, speedup in speedups if speedup and speedup < 1}
    return {job.id: Outcome(single.get(job.kernel_id or ""), len(kernel_ids[job.id] & lost)) for job in jobs}


def _names(session: Session, function_ids: Iterable[str]) -> dict[str, str]:
    """A kernel has no name of its own, so it borrows that of the latest job for its function."""
    query = (
        select(JobRow.function_id, JobRow.name)
        .where(JobRow.function_id.in_(function_ids))
        .group_by(JobRow.function_id, JobRow.name)
        .order_by(func.max(JobRow.created_at))
    )
    return dict(session.execute(query).all())

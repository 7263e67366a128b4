"""Kernels as rows of a table: one for each GPU model that measured it, or one for a draft."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

from pydantic import TypeAdapter
from sqlalchemy import ColumnElement, Select, and_, case, exists, func, select, tuple_
from sqlalchemy.orm import Session, aliased

from gemmsmith.service.kernels import manifests
from gemmsmith.service.store.tables import BestRow, JobRow, KernelRow, MeasurementRow
from gemmsmith.tuner.codegen.fingerprint import codegen_fingerprint
from gemmsmith.tuner.manifest.format import Status
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.manifest.versions import readable
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.roofline import floor_us, least_bytes

Key = tuple[str, str | None]  # a kernel's id, and a GPU model

_SCHEDULES = TypeAdapter(Schedule)

IS_BEST = exists(BestRow.gpu).where(BestRow.kernel_id == MeasurementRow.kernel_id, BestRow.gpu == MeasurementRow.gpu)
_other = aliased(KernelRow)
# A pinned search says how good one intrinsic is, and not how good a kernel can be. A runner-up is what serves now.
_ONLY_PINNED = ~BestRow.open_search & ~exists(_other.id).where(
    _other.workload_id == BestRow.workload_id, _other.arch == BestRow.arch, _other.revoked_at.is_not(None)
)
IS_UNPINNED = IS_BEST.where(~_ONLY_PINNED)
IS_PINNED = tuple_(MeasurementRow.kernel_id, MeasurementRow.gpu).in_(
    select(BestRow.kernel_id, BestRow.gpu).where(_ONLY_PINNED)
)
IS_CONTENDED = MeasurementRow.details["contended"].as_boolean()
IS_SEARCHED = func.coalesce(MeasurementRow.details["trials"].as_integer(), 1) > 0  # or drafted; a filler is neither
# Revoked, with no other to take its place on that model of GPU.
IS_UNREPLACED = and_(
    KernelRow.id.in_(select(_other.id).where(_other.revoked_at.is_not(None))),
    IS_SEARCHED,
    MeasurementRow.gpu.is_not(None),
    ~exists(BestRow.gpu).where(
        BestRow.workload_id == KernelRow.workload_id, BestRow.arch == KernelRow.arch, BestRow.gpu == MeasurementRow.gpu
    ),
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
    revoked_reason: str | None
    stale: bool
    best: bool
    created_at: datetime
    gpu: str | None
    time_us: float | None
    baseline: str | None
    baseline_us: float | None
    speedup: float | None
    contended: bool

    @property
    def bytes_moved(self) -> int:
        return least_bytes(self.workload)

    @property
    def floor_us(self) -> float | None:
        return floor_us(self.gpu, self.workload)

    @property
    def function_url(self) -> str:
        place = {"gpu": self.gpu} if self.gpu else {"arch": self.arch}
        return f"/functions/{self.workload.function_id}?{urlencode(place)}"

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
        .add_columns(k.function_id, k.arch, k.generator, k.created_at, k.revoked_at, k.revoked_reason)
        .add_columns(m.time_us, m.baseline_us, m.speedup, m.details["baseline"].label("baseline"))
        .add_columns(k.manifest["workload"].label("workload"), k.manifest["schedule"].label("schedule"))
        .add_columns(IS_BEST.label("best"), IS_CONTENDED.label("contended"))
        .where(k.id.in_({kernel_id for kernel_id, _ in order}), manifests.NOT_LOST)
    )
    rows = {(row.id, row.gpu): row for row in session.execute(query)}
    named = function_names(session, {row.function_id for row in rows.values()})
    copied = ("id", "arch", "best", "created_at", "gpu", "time_us", "baseline", "baseline_us", "speedup")
    return [
        Result(
            workload=(workload := Workload.model_validate(readable(row.workload))),
            name=named.get(row.function_id) or workload.default_name,
            schedule=_SCHEDULES.validate_python(row.schedule),
            status="revoked" if row.revoked_at else "verified" if row.gpu else "draft",
            revoked_reason=row.revoked_reason,
            contended=bool(row.contended),
            stale=row.generator != codegen_fingerprint(),
            **{name: getattr(row, name) for name in copied},
        )
        for row in map(rows.get, order)
        if row  # a draft may have been measured since its key was read
    ]


def by_id(session: Session, kernel_ids: Iterable[str], gpu: str | None = None) -> dict[str, Result]:
    """With the figures from `gpu` if there are any, and otherwise the latest."""
    query = keys().where(KernelRow.id.in_(kernel_ids)).order_by(MeasurementRow.measured_at)
    return {
        result.id: result
        for result in sorted(load(session, session.execute(query)), key=lambda result: result.gpu == gpu)
    }


def of_workload(session: Session, workload_id: str, limit: int) -> list[Result]:
    """Newest first."""
    query = keys().where(KernelRow.workload_id == workload_id)
    return load(session, session.execute(query.order_by(KernelRow.created_at.desc()).limit(limit)))


def history(session: Session, function_id: str, arch: str, gpu: str | None, limit: int) -> list[Result]:
    """A function's kernels on one model of GPU, or else its drafts, newest first."""
    query = keys().where(KernelRow.function_id == function_id, MeasurementRow.gpu == gpu)
    newest = load(session, session.execute(query.order_by(KernelRow.created_at.desc()).limit(limit)))
    return [result for result in newest if result.arch == arch]  # in the query, SQLite would walk all of that arch


def best_of(session: Session, workload: Workload, arch: str, gpu: str | None) -> Result | None:
    query = select(BestRow.kernel_id, BestRow.gpu).filter_by(workload_id=workload.id, arch=arch, gpu=gpu)
    return next(iter(load(session, session.execute(query))), None)


def unserved_on(session: Session, gpu: str) -> list[Result]:
    return _unserved(session, MeasurementRow.gpu == gpu)


def unserved_of(session: Session, function_ids: Iterable[str]) -> list[Result]:
    return _unserved(session, KernelRow.function_id.in_(function_ids))


def _unserved(session: Session, condition: ColumnElement[bool]) -> list[Result]:
    """For each workload and GPU model that a revocation left with no kernel, the last that it had."""
    query = keys().add_columns(KernelRow.workload_id).where(IS_UNREPLACED, condition).order_by(KernelRow.revoked_at)
    last = {(workload_id, gpu): (kernel_id, gpu) for kernel_id, gpu, workload_id in session.execute(query)}
    return load(session, reversed(last.values()))


def baseline_of(baselines: Iterable[str | None]) -> str:
    """Its name, if every race had the same."""
    names = set(filter(None, baselines))
    return names.pop() if len(names) == 1 else "the baseline"


def function_names(session: Session, function_ids: Iterable[str]) -> dict[str, str]:
    """A function keeps the name of the first job that tuned it. Until one has, it has that of the first to ask."""
    tuned_at = case((JobRow.state == "succeeded", JobRow.finished_at))
    order = JobRow.state != "succeeded", tuned_at, JobRow.created_at, JobRow.id
    rank = func.row_number().over(partition_by=JobRow.function_id, order_by=order).label("rank")
    jobs = select(JobRow.function_id, JobRow.name, rank).where(JobRow.function_id.in_(function_ids)).subquery()
    return dict(session.execute(select(jobs.c.function_id, jobs.c.name).where(jobs.c.rank == 1)).all())

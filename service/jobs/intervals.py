"""The spans from one tuned kernel to the next. They belong to that pair, so every job that has it shares them."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.service.kernels import store as kernels
from gemmsmith.service.schemas import JobTrial
from gemmsmith.service.store.database import insert
from gemmsmith.service.store.tables import Json, KernelRow, MeasurementRow, SwitchRow, TunedIntervalRow, now
from gemmsmith.tuner.manifest.format import Manifest
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.manifest.span import Span
from gemmsmith.tuner.search.m_sweep import TunedInterval
from gemmsmith.tuner.space.legal import satisfies
from gemmsmith.tuner.workload.fields import Workload

Ends = tuple[Manifest | None, Manifest]  # a function's first interval has no lower kernel


def ends(manifests: Sequence[Manifest]) -> list[Ends]:
    """Takes a function's tuned kernels, by rising M."""
    return list(zip([None, *manifests], manifests, strict=False))


def find(session: Session, pair: Ends, gpu: str | None, since: datetime | None = None) -> list[Span]:
    """The latest, from `gpu` if one is given. None stands once one of its kernels is revoked."""
    query = select(TunedIntervalRow).filter_by(**_key(pair), **({"gpu": gpu} if gpu else {}))
    query = query.where(TunedIntervalRow.raced_at >= since) if since else query
    for row in session.scalars(query.order_by(TunedIntervalRow.raced_at.desc())).all():
        spans = [Span.model_validate(span) for span in row.spans]
        if not any(kernels.row_of(session, span.kernel_id).revoked_at for span in spans):
            return spans
    return []


def save(session: Session, pair: Ends, gpu: str, interval: TunedInterval) -> None:
    """A filler does not become a best kernel, and leaves alone the figures of a search that found the same kernel."""
    for filler in interval.fillers:
        if not session.get(MeasurementRow, (filler.manifest.id, gpu)):
            kernels.save(session, filler)
    kernels.mark_served(session, (span.kernel_id for span in interval.spans))
    spans = [span.model_dump() for span in interval.spans]
    insert(session, TunedIntervalRow, replace=True, **_key(pair), gpu=gpu, spans=spans, raced_at=now())
    if pair[0]:
        insert(session, SwitchRow, **_key(pair), max_m=interval.switch)


def proven(session: Session, workload: Workload, arch: str, pins: Sequence[str]) -> list[Schedule]:
    """The schedules of the function's verified kernels."""
    return [
        stored.schedule
        for stored in kernels.of_function(session, workload, arch)
        if stored.status == "verified" and satisfies(stored.intrinsics, stored.workload, ARCHS[arch], pins)
    ]


def candidates(
    session: Session, tuned: Manifest, known: Sequence[Schedule], trials: Sequence[JobTrial]
) -> list[Schedule]:
    """The `known` schedules, and that of the fastest trial of each tiling. None that was revoked."""
    fastest: dict[object, Schedule] = {}
    for trial in sorted((trial for trial in trials if trial.time_us), key=lambda candidate: candidate.time_us or 0):
        fastest.setdefault((trial.m, trial.schedule.tiling), trial.schedule)
    revoked = kernels.of_function(session, tuned.workload, tuned.arch, KernelRow.revoked_at.is_not(None))
    banned = {stored.schedule for stored in revoked if not stored.stale}
    return [schedule for schedule in [*known, *fastest.values()] if schedule not in banned]


def _key(pair: Ends) -> Json:
    low, high = pair
    return {"low_id": (low or high).id, "high_id": high.id}

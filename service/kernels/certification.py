"""Which stored kernels have yet to pass the current certification, and the record of those that do."""

from collections.abc import Sequence

from sqlalchemy import exists, func, select, update
from sqlalchemy.orm import Session

from gemmsmith.service.store.database import Database
from gemmsmith.service.store.tables import BestRow, KernelRow, MeasurementRow
from gemmsmith.tuner.manifest.format import CERTIFICATION, Manifest

_PASSED = func.coalesce(MeasurementRow.details["certification"].as_integer(), 1)
_OLDER = KernelRow.revoked_at.is_(None) & exists().where(
    MeasurementRow.kernel_id == KernelRow.id, (_PASSED < CERTIFICATION) | KernelRow.hashed_late
)


def is_older(manifest: Manifest) -> bool:
    """Whether it was verified, but only by an older certification."""
    return manifest.measurement is not None and manifest.measurement.certification < CERTIFICATION


def older(session: Session, **filters: str) -> list[str]:
    """Best kernels first, then kernels that were given out. Equals are shuffled, so two workers seldom meet."""
    is_best = exists().where(BestRow.kernel_id == KernelRow.id)
    query = select(KernelRow.id).filter_by(**filters).where(_OLDER)
    return list(session.scalars(query.order_by(is_best.desc(), KernelRow.served.desc(), func.random())))


def older_by_arch(session: Session) -> dict[str, int]:
    return dict(session.execute(select(KernelRow.arch, func.count()).where(_OLDER).group_by(KernelRow.arch)).all())


def record_pass(database: Database, manifest: Manifest, checks: Sequence[str]) -> None:
    """For every model of GPU that has timed it. The figures, and their date, stay as they are."""
    with database.transaction(lock=manifest.workload.id) as session:  # or a search that is ending could overwrite it
        query = select(MeasurementRow).filter_by(kernel_id=manifest.id).where(_PASSED <= CERTIFICATION)
        for row in session.scalars(query).all():
            row.details = row.details | {"certification": CERTIFICATION, "checks": list(checks)}
        session.execute(update(KernelRow).filter_by(id=manifest.id, hashed_late=True).values(hashed_late=False))

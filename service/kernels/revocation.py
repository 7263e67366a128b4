"""Takes kernels out of service. One cubin serves many values of M under as many ids, so a fault revokes them all."""

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from gemmsmith.service.errors import NotFound
from gemmsmith.service.kernels import rebuild, store
from gemmsmith.service.store import blobs
from gemmsmith.service.store.database import Database, insert, share
from gemmsmith.service.store.tables import BestRow, KernelRow, MeasurementRow, RevokedCubinRow, now
from gemmsmith.tuner.manifest.format import Manifest
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.workload.fields import Workload

ITSELF = "gemmsmith"  # who revokes, where no person or recheck does
DAMAGED = "is damaged in the store, and cannot be made again"  # how the reason ends, after the part that is
FOR_DAMAGE = (KernelRow.revoked_by == ITSELF) & KernelRow.revoked_reason.endswith(DAMAGED)


def revoke(database: Database, kernel_id: str, by: str, reason: str) -> Manifest:
    """With every kernel that has its cubin, now or later. They stay fetchable by id, and keep their first record."""
    with database.transaction(lock=blobs.LOCK) as session:  # so a `save` has either ended, or will see this
        if not (cubin := session.scalar(select(KernelRow.cubin_sha256).filter_by(id=kernel_id))):
            raise NotFound(f"no kernel has the id {kernel_id}")
        inherited = f"has the cubin of {kernel_id}, which was revoked: {reason}"
        insert(session, RevokedCubinRow, sha256=cubin, revoked_by=by, reason=inherited)
        sharing = session.scalars(select(KernelRow.id).filter_by(cubin_sha256=cubin).where(KernelRow.id != kernel_id))
        sharing_ids = sharing.all()
    for sharing_id in sharing_ids:  # first, so that a revocation that was cut short does not look done
        withdraw(database, sharing_id, by, inherited)
    withdraw(database, kernel_id, by, reason)
    with database.transaction() as session:
        return store.manifest_of(session, store.row_of(session, kernel_id))


def withdraw(database: Database, kernel_id: str, by: str, reason: str) -> None:
    """Revokes one kernel alone, as for damage, which says nothing against its code."""
    record = {"revoked_at": now(), "revoked_by": by, "revoked_reason": reason}
    with database.transaction() as session:
        place = session.execute(select(KernelRow.workload_id, KernelRow.arch).filter_by(id=kernel_id)).first()
    if not place:  # it has just been collected
        return
    with database.transaction(lock=place.workload_id) as session:  # or a search that is ending could make it the best
        session.execute(update(KernelRow).filter_by(id=kernel_id, revoked_at=None).values(record))
        for gpu in session.scalars(delete(BestRow).filter_by(kernel_id=kernel_id).returning(BestRow.gpu)).all():
            _promote_next(session, place.workload_id, place.arch, gpu)


def revoke_owners(database: Database, damaged_sha256: str) -> list[Manifest]:
    """Of a cubin or source that cannot be made again. Gives them as they were."""
    with database.transaction() as session:
        rows = session.scalars(select(KernelRow).filter_by(revoked_at=None).where(rebuild.owns(damaged_sha256))).all()
        owners = [store.manifest_of(session, row) for row in rows]
    for owner in owners:
        part = "cubin" if owner.sha256 == damaged_sha256 else "source"
        withdraw(database, owner.id, ITSELF, f"its {part} {DAMAGED}")
    return owners


def revoke_schedule(database: Database, workload: Workload, arch: str, schedule: Schedule, fault: str) -> None:
    """The stored kernels of a schedule that failed in a search, at whatever M."""
    with database.transaction() as session:
        stored = store.of_function(session, workload, arch, revoked_at=None)
    for manifest in stored:
        if manifest.schedule == schedule and not manifest.stale:
            revoke(database, manifest.id, ITSELF, f"its code failed in tuning for M = {workload.m}: {fault[:500]}")


def _promote_next(session: Session, workload_id: str, arch: str, gpu: str) -> None:
    """Makes the fastest that is left the best, preferring a clean timing. It does not make a new search needless."""
    share(session, blobs.LOCK)
    place = {"workload_id": workload_id, "arch": arch}
    left = select(MeasurementRow).filter_by(gpu=gpu).join(KernelRow).filter_by(**place, revoked_at=None)
    if fastest := min(session.scalars(left), key=lambda row: (row.details["contended"], row.time_us), default=None):
        session.add(BestRow(**place, gpu=gpu, kernel_id=fastest.kernel_id, open_search=False))
        store.mark_served(session, [fastest.kernel_id])

"""Merges one store's kernels, spans and bundles into another. What the target already has stays, unless it is revoked.

Each step is a short transaction that can be repeated, so a copy may run beside servers and workers, or be cut short.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from sqlalchemy import func, inspect, select, update
from sqlalchemy.orm import Session, undefer

from gemmsmith.service.bundles import store as bundles
from gemmsmith.service.errors import NotFound
from gemmsmith.service.kernels import manifests, rebuild, revocation, store
from gemmsmith.service.store import blobs
from gemmsmith.service.store.database import Corrupt, Database, insert, share
from gemmsmith.service.store.tables import (
    Base,
    BestRow,
    BlobRow,
    Json,
    KernelRow,
    MeasurementRow,
    RevokedCubinRow,
    SwitchRow,
    TunedIntervalRow,
)
from gemmsmith.tuner.errors import InvalidInput

_MEND = "`gemmsmith doctor` mends what it can"


@dataclass
class Copied:
    """Counts what the target did not have."""

    kernels: int = 0
    measurements: int = 0
    spans: int = 0
    bundles: int = 0
    revocations: int = 0  # of kernels that the target had in service
    left_out: list[str] = field(default_factory=list)  # what could not be copied, and why


class Conflict(Exception):
    """A kernel is not what its row says, or not the target's kernel of the same id."""


def copy_store(source: Database, target: Database) -> Copied:
    copied = Copied(revocations=_copy_revocations(source, target))  # first, since the rest may take long
    with source.transaction() as session:
        undamaged = manifests.NOT_LOST, KernelRow.revoked_at.is_(None) | ~revocation.FOR_DAMAGE
        kernels = session.execute(select(KernelRow.id, KernelRow.revoked_at).where(*undamaged)).all()
        archives = session.scalars(select(BlobRow.sha256).where(blobs.IS_ARCHIVE)).all()
    for kernel_id, revoked_at in kernels:
        try:
            _copy_kernel(source, target, kernel_id, copied)
        except (blobs.Damaged, manifests.DamagedManifest, Corrupt):
            if not revoked_at:  # nobody needs one that is, and nothing mends it
                copied.left_out.append(f"the kernel {kernel_id} is damaged; {_MEND}")
        except Conflict as error:
            copied.left_out.append(f"the kernel {kernel_id} {error}; run `gemmsmith recheck` on it in each store")
    copied.spans = _copy_spans(source, target)
    for digest in archives:
        try:
            copied.bundles += _copy_bundle(source, target, digest)
        except (blobs.Damaged, InvalidInput):
            copied.left_out.append(f"the bundle {digest} is damaged; {_MEND}")
        except NotFound as error:
            copied.left_out.append(f"the bundle {digest} needs a kernel that was not copied: {error}")
    return copied


def _copy_revocations(source: Database, target: Database) -> int:
    """One for damage in the source says nothing against the target's copy of that kernel."""
    record = select(KernelRow.id, KernelRow.revoked_by, KernelRow.revoked_reason)
    with source.transaction() as session:
        cubins = session.scalars(select(RevokedCubinRow)).all()
        revoked = session.execute(record.where(KernelRow.revoked_at.is_not(None), ~revocation.FOR_DAMAGE)).all()
    with target.transaction(lock=blobs.LOCK) as session:  # so a `save` has either ended, or will see these
        for cubin in cubins:
            insert(session, RevokedCubinRow, **_columns(cubin))
        in_service = select(KernelRow.id).filter_by(revoked_at=None)
        by_cubin = in_service.add_columns(RevokedCubinRow.revoked_by, RevokedCubinRow.reason).join(
            RevokedCubinRow, RevokedCubinRow.sha256 == KernelRow.cubin_sha256
        )
        serving = set(session.scalars(in_service))
        due = {kernel_id: why for kernel_id, *why in [*session.execute(by_cubin), *revoked] if kernel_id in serving}
    for kernel_id, (by, reason) in due.items():
        revocation.withdraw(target, kernel_id, str(by), str(reason))
    return len(due)


def _copy_kernel(source: Database, target: Database, kernel_id: str, copied: Copied) -> None:
    """Times from two stores come from no one race, so the target's measurement or best kernel is never replaced."""
    with source.transaction() as reading:
        if not (row := reading.get(KernelRow, kernel_id, options=[undefer(KernelRow.bundled_figures)])):
            return  # it has just been collected
        manifest = store.present(row, None)
        named = manifest.id, manifest.sha256, manifest.provenance.source_sha256
        if named != (row.id, row.cubin_sha256, row.source_sha256):
            raise Conflict("has a manifest that names other bytes")
        measurements = reading.scalars(select(MeasurementRow).filter_by(kernel_id=kernel_id)).all()
        bests = reading.scalars(select(BestRow).filter_by(kernel_id=kernel_id)).all()
        with target.transaction() as session:
            is_new = not _has_kernels(session, [kernel_id])
        parts = [rebuild.read(reading, digest) for digest in (row.cubin_sha256, row.source_sha256) if is_new]

    with target.transaction(lock=row.workload_id) as session:  # as the end of a search does
        share(session, blobs.LOCK)
        for part in parts:
            blobs.put(session, part)
        if is_new:
            insert(session, KernelRow, **_columns(row))
        if not (own := session.get(KernelRow, kernel_id)):
            return  # the target has just collected it
        if not (own.revoked_at or _are_alike(own, row)):
            raise Conflict("has another manifest in the target")
        store.inherit_revocation(session, own)
        own.served |= row.served
        if row.bundled_figures:  # so that the same pins give the same bundle
            unset = update(KernelRow).filter_by(id=kernel_id).where(KernelRow.bundled_figures.is_(None))
            session.execute(unset.values(bundled_figures=row.bundled_figures))
        copied.kernels += is_new
        copied.measurements += _add_missing(session, measurements)
        if not own.revoked_at:
            _add_missing(session, bests)


def _are_alike(own: KernelRow, other: KernelRow) -> bool:
    """A measurement vouches for a manifest's launches, which the kernel's id does not cover."""
    if own.manifest_sha256 == other.manifest_sha256:
        return True
    with suppress(manifests.DamagedManifest):  # two releases may spell one manifest differently
        return manifests.parse(own.id, own.manifest) == manifests.parse(other.id, other.manifest)
    return False


def _copy_spans(source: Database, target: Database) -> int:
    with source.transaction() as session:
        rows: list[SwitchRow | TunedIntervalRow] = list(session.scalars(select(SwitchRow)))
        rows += session.scalars(select(TunedIntervalRow))
    count = 0
    for row in rows:
        spans = row.spans if isinstance(row, TunedIntervalRow) else []
        kernel_ids = {row.low_id, row.high_id, *(span["kernel_id"] for span in spans)}
        with target.transaction() as session:
            share(session, blobs.LOCK)
            if _has_kernels(session, kernel_ids) and _add_missing(session, [row]):
                store.mark_served(session, kernel_ids)
                count += len(spans)
    return count


def _copy_bundle(source: Database, target: Database, digest: str) -> bool:
    """Only one that is kept for good. Raises NotFound if the target lacks one of its kernels."""
    with target.transaction() as session:
        if bundles.is_kept(session, digest):
            return False
    with source.transaction() as session:
        if not bundles.is_kept(session, digest):
            return False
        archive = bundles.read(session, digest)
    return archive.startswith(blobs.GZIP) and bundles.save(target, archive, bundles.index_of(archive), temporary=False)


def _has_kernels(session: Session, kernel_ids: Collection[str]) -> bool:
    return session.scalar(select(func.count()).where(KernelRow.id.in_(kernel_ids))) == len(kernel_ids)


def _add_missing(session: Session, rows: Iterable[Base]) -> int:
    """Takes rows of the source, and counts those whose keys the target lacked."""
    missing = [row for row in rows if not session.get(type(row), inspect(row).identity)]
    for row in missing:
        insert(session, type(row), **_columns(row))
    return len(missing)


def _columns(row: Base) -> Json:
    """Without those that are NULL, which in a JSON column would become the value null."""
    values = {column.key: getattr(row, column.key) for column in row.__table__.columns}
    return {name: value for name, value in values.items() if value is not None}

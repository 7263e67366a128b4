"""Saves kernels, and gives them back with their present status."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import ColumnElement, Row, select, update
from sqlalchemy.orm import Session

from gemmsmith.service.errors import NotFound
from gemmsmith.service.kernels import manifests, rebuild
from gemmsmith.service.store import blobs
from gemmsmith.service.store.database import insert, newest_rows
from gemmsmith.service.store.tables import Json, KernelRow, MeasurementRow, RevokedCubinRow, now
from gemmsmith.tuner.codegen.fingerprint import codegen_fingerprint
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.manifest.faults import FAULT, is_suspect
from gemmsmith.tuner.manifest.format import CERTIFICATION, Manifest
from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.workload.fields import Workload

Selected = Row[*tuple[Any, ...]]  # columns under their own names, without the cost of an object

HASHED_LATE = "Was stored before manifests had hashes; `gemmsmith recheck` certifies it as it is now."


def save(session: Session, kernel: Kernel) -> KernelRow:
    """Saving again changes only the measurement, and a contended one never replaces a clean one."""
    manifest, workload = kernel.manifest, kernel.manifest.workload
    stored = manifests.without_figures(manifest)
    insert(
        session,
        KernelRow,
        id=manifest.id,
        workload_id=workload.id,
        function_id=workload.function_id,
        arch=manifest.arch,
        **workload.model_dump(include={"m", "n", "k", "a_dtype", "b_dtype"}),
        intrinsic=manifest.schedule.intrinsic,
        generator=manifest.provenance.generator,
        **manifests.columns(stored),
        cubin_sha256=blobs.put(session, kernel.cubin),
        source_sha256=blobs.put(session, kernel.source.encode()),
    )
    if (row := row_of(session, manifest.id)).cubin_sha256 != manifest.sha256:  # it would be verified by proxy
        raise GemmsmithError(f"{row.id} is already stored with other bytes")
    if not row.manifest_sha256:  # it was lost
        row.manifest, row.manifest_sha256 = stored, manifests.hash_of(stored)
    inherit_revocation(session, row)
    if (measurement := manifest.measurement) and not (measurement.contended and cleanly_timed(session, manifest)):
        details = measurement.model_dump(mode="json")
        for earlier in session.scalars(select(MeasurementRow.details).filter_by(kernel_id=manifest.id)).all():
            if certification_of(earlier) > certification_of(details):  # it was rechecked while it raced
                details |= {name: earlier[name] for name in ("certification", "checks")}
        values = manifest.model_dump(include=set(manifests.TIMING)) | {"details": details}
        insert(session, MeasurementRow, replace=True, kernel_id=manifest.id, **values, measured_at=now())
    return row


def inherit_revocation(session: Session, row: KernelRow) -> None:
    """Revokes a kernel that has just been stored, if its cubin is revoked. The transaction shares the blobs' lock."""
    if not row.revoked_at and (revoked := session.get(RevokedCubinRow, row.cubin_sha256)):
        row.revoked_at, row.revoked_by, row.revoked_reason = now(), revoked.revoked_by, revoked.reason


def certification_of(details: Json) -> int:
    """A measurement from schema 0001 does not record it."""
    return int(details.get("certification", 1))


def cleanly_timed(session: Session, manifest: Manifest) -> bool:
    """Whether the stored timing, on the manifest's model of GPU, was taken with no other process there."""
    details = session.scalar(select(MeasurementRow.details).filter_by(kernel_id=manifest.id, gpu=manifest.gpu))
    return details is not None and not details["contended"]


def row_of(session: Session, kernel_id: str) -> KernelRow:
    if not (row := session.get(KernelRow, kernel_id)):
        raise NotFound(f"no kernel has the id {kernel_id}")
    return row


def mark_served(session: Session, kernel_ids: Iterable[str]) -> None:
    """Call it in the transaction that gives ids or bytes out: `gc` keeps these kernels from then on."""
    for kernel_id in sorted(set(kernel_ids)):  # in one order, so that two callers cannot deadlock
        marking = update(KernelRow).filter_by(id=kernel_id).values(served=True).returning(KernelRow.id)
        if not row_of(session, kernel_id).served and not session.scalar(marking):
            raise NotFound(f"the kernel {kernel_id} has just been collected")


def of_function(
    session: Session, workload: Workload, arch: str, *conditions: ColumnElement[bool], **filters: object
) -> list[Manifest]:
    """The stored kernels of the workload's function, at every M."""
    query = select(KernelRow).filter_by(function_id=workload.function_id, arch=arch, **filters)
    query = query.where(manifests.NOT_LOST, *conditions)
    return [manifest_of(session, row) for row in session.scalars(query).all()]


def manifest_of(session: Session, row: KernelRow, gpu: str | None = None) -> Manifest:
    """With the figures from `gpu` if there are any, and otherwise the latest."""
    query = select(MeasurementRow).filter_by(kernel_id=row.id).order_by(MeasurementRow.measured_at.desc())
    measurements = session.scalars(query).all()
    measured = next(
        (measurement for measurement in measurements if measurement.gpu == gpu),
        measurements[0] if measurements else None,
    )
    return present(row, measured, gpu)


def present(row: KernelRow, measured: MeasurementRow | None, gpu: str | None = None) -> Manifest:
    manifests.check(row.id, row.manifest, row.manifest_sha256)
    manifest = manifests.parse(row.id, row.manifest | figures(row, measured, gpu))
    if is_suspect(manifest) and not row.revoked_at:
        warning = f"Do not use it: it {FAULT}. Tune its workload again."
        return manifest.model_copy(update={"notes": (warning, *manifest.notes)})
    return manifest


def figures(row: KernelRow | Selected, measured: MeasurementRow | Selected | None, gpu: str | None) -> Json:
    """The fields of a manifest that can change after it was compiled."""
    stale = row.generator != codegen_fingerprint()
    notes = [f"Revoked by {row.revoked_by}: {row.revoked_reason}"] if row.revoked_at else []
    if measured:
        if certification_of(measured.details) < CERTIFICATION and not row.revoked_at:
            notes.append("Has only passed an older certification; `gemmsmith recheck` runs the current one.")
        elif row.hashed_late and not row.revoked_at:
            notes.append(HASHED_LATE)
        if measured.speedup and measured.speedup < 1:
            notes.append(
                f"{measured.details['baseline']} is faster: this kernel has {measured.speedup:.3f}× its speed."
            )
        if gpu and measured.gpu != gpu:
            notes.append(f"Measured on {measured.gpu}, not on {gpu}.")
        if measured.details["contended"]:
            notes.append("Timed while another process was using the GPU; a retune gives cleaner figures.")
    else:
        notes.append("A draft: compiled, but never run, verified or timed.")
    if stale:
        notes.append("Made by an older generator; a retune may beat it.")
    return {
        "status": "revoked" if row.revoked_at else "verified" if measured else "draft",
        "stale": stale,
        **{name: measured and getattr(measured, name) for name in manifests.TIMING},
        "measurement": measured and measured.details,
        "notes": notes,
    }


def load(session: Session, manifest: Manifest) -> Kernel:
    row = row_of(session, manifest.id)
    return Kernel(manifest, rebuild.read(session, row.cubin_sha256), rebuild.read(session, row.source_sha256).decode())


def newest(session: Session, limit: int, after: str | None = None, **filters: object) -> list[Manifest]:
    rows = newest_rows(
        session, KernelRow, limit, row_of(session, after) if after else None, manifests.NOT_LOST, **filters
    )
    return [manifest_of(session, row) for row in rows]

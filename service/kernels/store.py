"""Saves kernels, and gives them back with their present status."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import Row, delete, select, update
from sqlalchemy.orm import Session

from gemmsmith.service.errors import NotFound
from gemmsmith.service.kernels import manifests, rebuild
from gemmsmith.service.store import blobs
from gemmsmith.service.store.database import Database, insert, newest_rows, share
from gemmsmith.service.store.tables import BestRow, Json, KernelRow, MeasurementRow, now
from gemmsmith.tuner.codegen.generator import generator_version
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.manifest.format import CERTIFICATION, Manifest
from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.workload.fields import Workload

Selected = Row[*tuple[Any, ...]]  # columns under their own names, without the cost of an object

_TIMING = ("gpu", "time_us", "baseline_us", "speedup")
_FIGURES = {"status", "stale", *_TIMING, "measurement", "notes"}


def save(session: Session, kernel: Kernel) -> KernelRow:
    """Saving again changes only the measurement, and a contended one never replaces a clean one."""
    manifest, workload = kernel.manifest, kernel.manifest.workload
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
        manifest=manifest.model_dump(mode="json", exclude=_FIGURES),
        cubin_sha256=blobs.put(session, kernel.cubin),
        source_sha256=blobs.put(session, kernel.source.encode()),
    )
    if (row := row_of(session, manifest.id)).cubin_sha256 != manifest.sha256:  # it would be verified by proxy
        raise GemmsmithError(f"{row.id} is already stored with other bytes")
    if (measurement := manifest.measurement) and not (measurement.contended and cleanly_timed(session, manifest)):
        details = measurement.model_dump(mode="json")
        for earlier in session.scalars(select(MeasurementRow.details).filter_by(kernel_id=manifest.id)).all():
            if _certification(earlier) > _certification(details):  # it was rechecked while it raced
                details |= {name: earlier[name] for name in ("certification", "checks")}
        values = manifest.model_dump(include=set(_TIMING)) | {"details": details}
        insert(session, MeasurementRow, replace=True, kernel_id=manifest.id, **values, measured_at=now())
    return row


def _certification(details: Json) -> int:
    """The first release did not record it."""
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
    """Call it in the transaction that gives ids or bytes out: `gc` spares these kernels from then on."""
    for kernel_id in sorted(set(kernel_ids)):  # in one order, so that two callers cannot deadlock
        marking = update(KernelRow).filter_by(id=kernel_id).values(served=True).returning(KernelRow.id)
        if not row_of(session, kernel_id).served and not session.scalar(marking):
            raise NotFound(f"the kernel {kernel_id} has just been collected")


def of_function(session: Session, workload: Workload, arch: str, **filters: object) -> list[Manifest]:
    """The stored kernels of the workload's function, at every M."""
    query = select(KernelRow).filter_by(function_id=workload.function_id, arch=arch, **filters)
    return [manifest_of(session, row) for row in session.scalars(query).all()]


def revoke(database: Database, kernel_id: str, by: str, reason: str) -> Manifest:
    """The kernel is never best again, but stays fetchable by id. Revoking twice keeps the first record."""
    record = {"revoked_at": now(), "revoked_by": by, "revoked_reason": reason}
    with database.transaction() as session:
        workload_id = row_of(session, kernel_id).workload_id
    with database.transaction(lock=workload_id) as session:  # or a search that is ending could give it the title
        session.execute(update(KernelRow).filter_by(id=kernel_id, revoked_at=None).values(record))
        row = row_of(session, kernel_id)
        for gpu in session.scalars(delete(BestRow).filter_by(kernel_id=kernel_id).returning(BestRow.gpu)).all():
            _pass_title_on(session, row, gpu)
        return manifest_of(session, row)


def revoke_owners(database: Database, damaged_sha256: str) -> list[Manifest]:
    """Of a cubin or source that cannot be made again. Gives them as they were."""
    with database.transaction() as session:
        rows = session.scalars(select(KernelRow).filter_by(revoked_at=None).where(rebuild.owns(damaged_sha256))).all()
        owners = [manifest_of(session, row) for row in rows]
    for each in owners:
        part = "cubin" if each.sha256 == damaged_sha256 else "source"
        revoke(database, each.id, "gemmsmith", f"its {part} is damaged in the store, and cannot be made again")
    return owners


def revoke_schedule(database: Database, workload: Workload, arch: str, schedule: Schedule, fault: str) -> None:
    """A schedule compiles to one cubin for every M of a function, so a fault at any M condemns them all."""
    with database.transaction() as session:
        stored = of_function(session, workload, arch, revoked_at=None)
    for each in stored:
        if each.schedule == schedule and not each.stale:
            revoke(database, each.id, "gemmsmith", f"its code failed in tuning for M = {workload.m}: {fault[:500]}")


def _pass_title_on(session: Session, revoked: KernelRow, gpu: str) -> None:
    """To the fastest that is left, with a clean timing if any has one. It does not make a new search needless."""
    share(session, blobs.LOCK)
    place = {"workload_id": revoked.workload_id, "arch": revoked.arch}
    left = select(MeasurementRow).filter_by(gpu=gpu).join(KernelRow).filter_by(**place, revoked_at=None)
    if heir := min(session.scalars(left), key=lambda each: (each.details["contended"], each.time_us), default=None):
        session.add(BestRow(**place, gpu=gpu, kernel_id=heir.kernel_id, open_search=False))
        mark_served(session, [heir.kernel_id])


def manifest_of(session: Session, row: KernelRow, gpu: str | None = None) -> Manifest:
    """With the figures from `gpu` if there are any, and otherwise the latest."""
    query = select(MeasurementRow).filter_by(kernel_id=row.id).order_by(MeasurementRow.measured_at.desc())
    measurements = session.scalars(query).all()
    measured = next((each for each in measurements if each.gpu == gpu), measurements[0] if measurements else None)
    return present(row, measured, gpu)


def present(row: KernelRow, measured: MeasurementRow | None, gpu: str | None = None) -> Manifest:
    return manifests.parse(row.id, row.manifest | figures(row, measured, gpu))


def figures(row: KernelRow | Selected, measured: MeasurementRow | Selected | None, gpu: str | None) -> Json:
    """The fields of a manifest that can change after it was compiled."""
    stale = row.generator != generator_version()
    notes = [f"Revoked by {row.revoked_by}: {row.revoked_reason}"] if row.revoked_at else []
    if measured:
        if _certification(measured.details) < CERTIFICATION and not row.revoked_at:
            notes.append("Has only passed an older certification; `gemmsmith recheck` runs today's.")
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
        **{name: measured and getattr(measured, name) for name in _TIMING},
        "measurement": measured and measured.details,
        "notes": notes,
    }


def load(session: Session, manifest: Manifest) -> Kernel:
    row = row_of(session, manifest.id)
    return Kernel(manifest, rebuild.read(session, row.cubin_sha256), rebuild.read(session, row.source_sha256).decode())


def newest(session: Session, limit: int, after: str | None = None, **filters: object) -> list[Manifest]:
    rows = newest_rows(session, KernelRow, limit, row_of(session, after) if after else None, **filters)
    return [manifest_of(session, row) for row in rows]

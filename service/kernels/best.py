"""Which kernel is best for a workload, architecture and GPU model."""

from collections.abc import Sequence
from math import inf, log

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.service.database import insert
from gemmsmith.service.errors import NotFound
from gemmsmith.service.kernels import store
from gemmsmith.service.tables import BestRow, KernelRow, SwitchRow
from gemmsmith.tuner.manifest import Manifest
from gemmsmith.tuner.schedule import Schedule
from gemmsmith.tuner.space import satisfies
from gemmsmith.tuner.tuning import Result
from gemmsmith.tuner.workload import Workload

SEEDS = 6


def find(
    session: Session,
    workload: Workload,
    arch: str,
    gpu: str | None = None,
    intrinsics: Sequence[str] = (),
    *,
    allow_draft: bool = False,
) -> Manifest | None:
    """Prefers a kernel measured on `gpu`, then one that holds a title, then the fastest, then the newest draft."""
    place = {"workload_id": workload.id, "arch": arch}
    titles = {(row.kernel_id, row.gpu) for row in session.scalars(select(BestRow).filter_by(**place))}
    rows = session.scalars(select(KernelRow).filter_by(**place, revoked_at=None).order_by(KernelRow.created_at.desc()))
    candidates = [
        manifest
        for manifest in (store.manifest_of(session, row, gpu) for row in rows)
        if (allow_draft or manifest.status == "verified")
        and satisfies(manifest.intrinsics, workload, ARCHS[arch], intrinsics)
    ]
    return min(
        candidates,
        key=lambda each: (gpu is not None and each.gpu != gpu, (each.id, each.gpu) not in titles, each.time_us or inf),
        default=None,
    )


def miss(session: Session, workload: Workload, arch: str, intrinsics: Sequence[str]) -> NotFound:
    """Says what is stored instead."""
    rows = session.scalars(select(KernelRow).filter_by(function_id=workload.function_id).limit(1000)).all()
    exact = [row for row in rows if row.m == workload.m]
    here = {store.manifest_of(session, row).status for row in exact if row.arch == arch}
    if intrinsics and here - {"revoked"} and find(session, workload, arch, allow_draft="verified" not in here):
        instead = f"those stored use other intrinsics than {', '.join(intrinsics)}, or are drafts"
    elif "draft" in here:
        instead = "only a draft is stored, which allow_draft=true serves"
    elif here:
        instead = "all that are stored are revoked"
    elif exact:
        instead = f"it is stored for {', '.join(sorted({row.arch for row in exact}))}"
    elif rows:
        instead = f"it is stored for m = {', '.join(map(str, sorted({row.m for row in rows})))}"
    else:
        instead = "none is stored"
    return NotFound(f"no kernel serves this workload on {arch}: {instead}. POST /v1/jobs tunes one")


def settled(session: Session, workload: Workload, arch: str, gpu: str | None, pins: Sequence[str]) -> Manifest | None:
    """The verified kernel that makes a job needless. One from a pinned search does not answer for all intrinsics."""
    manifest = find(session, workload, arch, gpu, pins)
    if not manifest or (gpu and manifest.gpu != gpu):
        return None
    title = session.get(BestRow, (workload.id, arch, manifest.gpu))
    return manifest if pins or (title and title.open_search and title.kernel_id == manifest.id) else None


def record(session: Session, result: Result, intrinsics: Sequence[str]) -> str:
    """Stores the outcome of a search. Returns the id of the best kernel that honours `intrinsics`."""
    manifest, holder = result.kernel.manifest, result.holder
    for kernel in (result.kernel, holder) if holder else (result.kernel,):
        store.save(session, kernel)
    best = manifest if result.displaces or not holder else holder.manifest
    place = {"workload_id": manifest.workload.id, "arch": manifest.arch, "gpu": manifest.gpu}
    before = session.get(BestRow, place)
    open_search = not intrinsics or bool(before and before.open_search)
    insert(session, BestRow, replace=True, **place, kernel_id=best.id, open_search=open_search)
    return best.id if satisfies(best.intrinsics, best.workload, ARCHS[best.arch], intrinsics) else manifest.id


def nearby_schedules(session: Session, workload: Workload, arch: str) -> list[Schedule]:
    """The winners of the most similar workloads, as seeds for a search."""
    w = workload
    query = (
        select(KernelRow)
        .join(BestRow, BestRow.kernel_id == KernelRow.id)
        .where(KernelRow.arch == arch, KernelRow.a_dtype == w.a_dtype, KernelRow.b_dtype == w.b_dtype)
        .where(KernelRow.m.between(w.m // 16, w.m * 16))
        .order_by(func.abs(KernelRow.m - w.m), func.abs(KernelRow.n - w.n))
        .limit(100)
    )

    def distance(row: KernelRow) -> float:
        return abs(log(max(8, row.m) / max(8, w.m))) + abs(log(row.n / w.n)) + abs(log((row.k + 1) / (w.k + 1))) / 2

    return [store.present(row, None).schedule for row in sorted(session.scalars(query), key=distance)[:SEEDS]]


def switch_point(session: Session, low_id: str, high_id: str) -> int | None:
    row = session.get(SwitchRow, (low_id, high_id))
    return row.max_m if row else None

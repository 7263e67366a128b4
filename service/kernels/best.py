"""Which kernel is best for a workload, architecture and GPU model."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from math import inf, log

from pydantic_core import to_json
from sqlalchemy import ARRAY, Connection, Text, and_, any_, bindparam, cast, func, select
from sqlalchemy.orm import Session

from gemmsmith.intrins.arch import ARCHS, Arch, compatible_archs
from gemmsmith.service.errors import NotFound
from gemmsmith.service.kernels import manifests, store
from gemmsmith.service.store.database import insert
from gemmsmith.service.store.tables import BestRow, KernelRow, MeasurementRow, RevokedCubinRow, SwitchRow
from gemmsmith.tuner.codegen.fingerprint import codegen_fingerprint
from gemmsmith.tuner.manifest.faults import FAULT, is_suspect, predates_fix
from gemmsmith.tuner.manifest.format import Manifest
from gemmsmith.tuner.manifest.kernel import runs_on
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.search.task import Result
from gemmsmith.tuner.space.legal import satisfies
from gemmsmith.tuner.workload.fields import Workload

SEEDS = 6


# A kernel that is not revoked, with its timing on one model of GPU if it has any, and with `open_search` if it is
# the best there. The manifest stays text: /v1/kernels/best sends it on without parsing it.
Candidate = store.Selected
_CANDIDATES = (
    select(
        *(KernelRow.id, KernelRow.workload_id, KernelRow.arch, KernelRow.generator, KernelRow.revoked_at),
        *(MeasurementRow.gpu, MeasurementRow.time_us, MeasurementRow.baseline_us, MeasurementRow.speedup),
        *(MeasurementRow.details, KernelRow.served, BestRow.open_search),
        *(manifests.TEXT.label("manifest"), KernelRow.manifest_sha256, KernelRow.hashed_late, KernelRow.a_dtype),
    )
    .select_from(KernelRow)
    .outerjoin(MeasurementRow)
    .outerjoin(BestRow, and_(BestRow.kernel_id == KernelRow.id, BestRow.gpu == MeasurementRow.gpu))
    .where(KernelRow.revoked_at.is_(None))
)
_OF_WORKLOADS = {
    # Given many ids, SQLite would walk every kernel in the index of the bare column, to avoid a sort.
    "sqlite": _CANDIDATES.where(KernelRow.workload_id.in_(bindparam("ids", expanding=True))).order_by(
        cast(KernelRow.created_at, Text).desc()
    ),
    # An array keeps the statement the same for any number of ids, so it is prepared and planned once.
    "postgresql": _CANDIDATES.where(KernelRow.workload_id == any_(bindparam("ids", type_=ARRAY(Text)))).order_by(
        KernelRow.created_at.desc()
    ),
}


def candidates(connection: Connection, workload_ids: Collection[str]) -> dict[str, list[Candidate]]:
    found: dict[str, list[Candidate]] = {workload_id: [] for workload_id in workload_ids}
    for row in connection.execute(_OF_WORKLOADS[connection.dialect.name], {"ids": list(workload_ids)}).all():
        found[row.workload_id].append(row)
    return found


def choose(
    among: Iterable[Candidate], workload: Workload, arch: str, gpu: str | None, pins: Sequence[str], allow_draft: bool
) -> Candidate | None:
    """Prefers one measured on `gpu`, then the recorded best, a clean timing, the fastest, and last the newest draft.

    Passes over any that a known fault can affect.
    """

    def allowed(candidate: Candidate) -> bool:
        pinned = not pins or satisfies(json.loads(_text(candidate))["intrinsics"], workload, ARCHS[arch], pins)
        return pinned and not _is_suspect(candidate)

    def rank(candidate: Candidate) -> tuple[bool, bool, bool, float]:
        unclean = not candidate.gpu or candidate.details["contended"]
        return (
            gpu is not None and candidate.gpu != gpu,
            candidate.open_search is None,
            unclean,
            candidate.time_us or inf,
        )

    able = (
        candidate
        for candidate in among
        if candidate.arch == arch and (candidate.gpu or allow_draft) and allowed(candidate)
    )
    return min(able, key=rank, default=None)


def _text(candidate: Candidate) -> str:
    text: str = candidate.manifest
    manifests.check(candidate.id, text, candidate.manifest_sha256)
    return text


def _is_suspect(candidate: Candidate) -> bool:
    """Few need parsing to tell."""
    passed = store.certification_of(candidate.details) if candidate.gpu else None
    possible = candidate.a_dtype == "f64" and predates_fix(candidate.generator, passed)
    return possible and is_suspect(manifests.parse(candidate.id, document(candidate, None)))


def choose_for(
    device: Arch,
    among: Sequence[Candidate],
    workload: Workload,
    gpu: str | None,
    pins: Sequence[str],
    allow_draft: bool,
) -> Candidate | None:
    """Of the device's own architecture if there is one, and otherwise of the nearest whose kernels run on it."""
    for arch in compatible_archs(device.name):
        if chosen := choose(able(among, arch, device), workload, arch, gpu, pins, allow_draft):
            return chosen
    return None


def able(among: Iterable[Candidate], arch: str, device: Arch) -> Iterator[Candidate]:
    """Those built for `arch` that the device can run. Its own need no parsing to tell."""
    for candidate in (candidate for candidate in among if candidate.arch == arch):
        if arch == device.name or runs_on(
            manifests.parse(candidate.id, _text(candidate)), device.name, device.shared_bytes
        ):
            yield candidate


def document(candidate: Candidate, gpu: str | None, device: str | None = None) -> str:
    """The manifest, as JSON."""
    figures = store.figures(candidate, candidate if candidate.gpu else None, gpu)
    if device not in (None, candidate.arch):
        figures["notes"].append(f"Built for {candidate.arch}, and never run or timed on {device}.")
    return f"{_text(candidate)[:-1]},{to_json(figures).decode()[1:]}"


def find(
    session: Session,
    workload: Workload,
    arch: str,
    gpu: str | None = None,
    intrinsics: Sequence[str] = (),
    *,
    allow_draft: bool = False,
    only: Callable[[Candidate], bool] = lambda candidate: True,
) -> Manifest | None:
    among = filter(only, candidates(session.connection(), [workload.id])[workload.id])
    chosen = choose(among, workload, arch, gpu, intrinsics, allow_draft)
    return manifests.parse(chosen.id, document(chosen, gpu)) if chosen else None


def miss(session: Session, workload: Workload, arch: str, intrinsics: Sequence[str]) -> NotFound:
    """Says what is stored instead."""
    rows = session.scalars(select(KernelRow).filter_by(function_id=workload.function_id).limit(1000)).all()
    exact = [row for row in rows if row.m == workload.m]
    standing = [store.manifest_of(session, row) for row in exact if row.arch == arch and not row.revoked_at]
    here = {manifest.status for manifest in standing if not is_suspect(manifest)}
    if intrinsics and here and find(session, workload, arch, allow_draft="verified" not in here):
        instead = f"those stored use other intrinsics than {', '.join(intrinsics)}, or are drafts"
    elif "draft" in here:
        instead = "only a draft is stored, which allow_draft=true serves"
    elif suspect := next(filter(is_suspect, standing), None):
        instead = f"{suspect.id} {FAULT}"
    elif any(row.arch == arch for row in exact):
        instead = "all that are stored are revoked"
    elif exact:
        instead = f"it is stored for {', '.join(sorted({row.arch for row in exact}))}"
        if any(row.arch in compatible_archs(arch) for row in exact):
            instead += ", but as a draft, revoked, with other intrinsics or with too much shared memory"
    elif rows:
        instead = f"it is stored for m = {', '.join(map(str, sorted({row.m for row in rows})))}"
    else:
        instead = "none is stored"
    return NotFound(f"no kernel serves this workload on {arch}: {instead}. POST /v1/jobs tunes one")


def settled(session: Session, workload: Workload, arch: str, gpu: str | None, pins: Sequence[str]) -> Manifest | None:
    """The verified kernel that makes a job needless. One from a pinned search does not answer for all intrinsics."""

    def answers(candidate: Candidate) -> bool:
        searched = candidate.open_search is not None or bool(
            candidate.gpu and candidate.details["trials"]
        )  # a filler has none
        return gpu in (None, candidate.gpu) and bool(searched if pins else candidate.open_search)

    return find(session, workload, arch, gpu, pins, only=answers)


def current(session: Session, workload: Workload, arch: str, gpu: str) -> Manifest | None:
    """The kernel that a new one must beat on this model of GPU."""
    return find(session, workload, arch, gpu, only=lambda candidate: candidate.gpu == gpu)


def best_kernels(session: Session, workloads: Iterable[Workload], arch: str) -> list[str]:
    """Their ids, on every model of GPU, and with those that `choose` passes over."""
    query = select(BestRow.kernel_id).filter_by(arch=arch).distinct()
    return list(session.scalars(query.where(BestRow.workload_id.in_([workload.id for workload in workloads]))))


def record(session: Session, result: Result, pins: Sequence[str], raced: Manifest | None) -> str | None:
    """Stores the outcome of a search, and returns the id of the best kernel that honours `pins`.

    Returns None if the race must be run again, because the best kernel is no longer `raced` or the winner was revoked.
    The transaction holds the workload's id as its lock.
    """
    winner = result.kernel.manifest
    assert winner.gpu and winner.measurement
    present = current(session, winner.workload, winner.arch, winner.gpu)
    if (present and present.id) != (raced and raced.id):
        return None
    unfair = bool(raced and winner.measurement.contended and store.cleanly_timed(session, raced))
    if store.save(session, result.kernel).revoked_at:
        return None
    if result.previous_best:
        store.save(session, result.previous_best)

    best = raced if raced and (unfair or not result.is_better) else winner
    place = {"workload_id": winner.workload.id, "arch": winner.arch, "gpu": winner.gpu}
    open_search = not (pins or unfair) or bool(session.scalar(select(BestRow.open_search).filter_by(**place)))
    insert(session, BestRow, replace=True, **place, kernel_id=best.id, open_search=open_search)
    store.mark_served(session, [best.id])
    return best.id if satisfies(best.intrinsics, best.workload, ARCHS[best.arch], pins) else winner.id


def revoked_schedules(session: Session, workload: Workload, arch: str) -> list[Schedule]:
    """Those of the workload's revoked kernels, and of its function's revoked cubins.

    Only those of the current generator: it may have mended what an older one got wrong.
    """
    query = select(KernelRow).filter_by(function_id=workload.function_id, arch=arch, generator=codegen_fingerprint())
    applies = (KernelRow.workload_id == workload.id) | KernelRow.cubin_sha256.in_(select(RevokedCubinRow.sha256))
    query = query.where(KernelRow.revoked_at.is_not(None), manifests.NOT_LOST, applies)
    return list(dict.fromkeys(store.present(row, None).schedule for row in session.scalars(query)))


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

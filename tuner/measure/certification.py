"""What a kernel must survive to be called verified: all that a caller can do with it, and not only the tuned call."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain, product

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.manifest.format import Launch, Manifest
from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.measure.case import Call, Case, settings_for
from gemmsmith.tuner.measure.harness import Harness
from gemmsmith.tuner.measure.trial import Verdict
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.runtime.launcher import Launcher
from gemmsmith.tuner.space.draft import draft
from gemmsmith.tuner.workload.arguments import overwritable
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.operand import ceil_div, round_up

WAVES = 4  # times that the GPU is filled over
ROUNDS = ((True, False), (False, False), (True, True), (False, True))  # with dependent launch, and cramped
MOST_STREAMS = 32
MOST_ELEMENTS = 1 << 28  # of an operand, at more rows than the kernel was tuned for
STANDARD_M = 128

Faults = Iterator[str | None]

_draft = lru_cache(8)(draft)


def certify(harness: Harness, launcher: Launcher, tuned: Sequence[Case], standard: Launcher | None = None) -> Verdict:
    """`tuned` has a case of each setting, at the M that the kernel was tuned for. Its bits must be `standard`'s."""
    manifest, w, cache = launcher.manifest, tuned[0].workload, tuned[0].cache
    most = min(w.max_m, max(w.m, MOST_ELEMENTS // (w.batch * (w.top_k or 1) * max(w.b_columns, w.k))))
    full = WAVES * harness.gpu.multiprocessors * _resident(manifest, harness.gpu.index)
    odd_rows = sorted({min(m, most) for m in _odd_rows(manifest, w.m)})
    edge_cases = Plan(w, ARCHS[manifest.arch], manifest.schedule).main.edge_case_calls
    regridded = ((launcher.following(_on_grid(manifest, blocks)), min(m, most)) for m, blocks in edge_cases)
    full_rows = _on_each_path(manifest, min(most, _rows_for(manifest, full)))

    judged: set[str] = set()

    def cases(rows: list[int]) -> Iterator[Case]:
        for m, setting in product(rows, settings_for(w)):
            yield (case := Case(harness, w.replace(m=m), setting, cache))
            judged.update(case.judged)

    faults = chain(
        (fault for case in tuned for fault in _as_tuned(launcher, case)),
        (Case(harness, w, ("random", routing), cache).fault(launcher) for routing in ("even", "one") if w.groups > 1),
        _right(launcher, standard, cases(odd_rows)),
        (fault for regridded_kernel, m in regridded for fault in _right(regridded_kernel, standard, cases([m]))),
        (fault for case in cases(full_rows) for fault in _crowded(harness, launcher, case, full)),
        _right(launcher, standard, tuned) if standard else (),
    )
    if fault := next(filter(None, faults), None):
        return Verdict(fault)
    if unjudged := [store.tensor.name for store in w.epilogue_graph.stores if store.tensor.name not in judged]:
        return Verdict(f"the epilogue's {unjudged[0]} is not finite on any test input, so it cannot be verified")
    kinds = " and ".join(dict(settings_for(w)))
    checks = (
        f"{kinds} inputs, with poisoned surroundings, at the least promised alignment",
        f"M = {', '.join(map(str, odd_rows))}",
        f"the same bits on a full GPU and beside busy streams, at M = {', '.join(map(str, full_rows))}",
        *["an output in the place of an input"] * bool(_in_place(w)),
        *["each height of an elastic tile, on small grids"] * bool(edge_cases),
        *["C as D, and beta = 0"] * w.add_c,
        *["even and skewed routing, all to one group, empty groups, and indices out of range"] * (w.groups > 1),
        *["the same bits as the function's standard kernel"] * bool(standard),
    )
    return Verdict(None, checks)


def standard_for(manifest: Manifest) -> Kernel:
    """One kernel for a whole function. All that agree with it agree with each other, whenever they were tuned."""
    return _draft(manifest.workload.replace(m=min(STANDARD_M, manifest.max_m)), ARCHS[manifest.arch])


def _on_grid(manifest: Manifest, blocks: int) -> Manifest:
    """With another size for the persistent grid, which is the only one that has a cap."""

    def resized(launch: Launch) -> Launch:
        grid = launch.blocks.model_copy(update={"cap": launch.blocks.cap and blocks})
        return launch.model_copy(update={"blocks": grid})

    paths = (path.model_copy(update={"launches": tuple(map(resized, path.launches))}) for path in manifest.paths)
    return manifest.model_copy(update={"paths": tuple(paths)})


def _right(launcher: Launcher, standard: Launcher | None, cases: Iterable[Case]) -> Faults:
    for case in cases:
        yield case.fault(launcher)
        if standard:
            found = case.checksum
            yield case.fault(standard)
            if case.checksum != found:
                yield f"its bits differ from those of the function's standard kernel at M = {case.workload.m}"


def _as_tuned(launcher: Launcher, case: Case) -> Faults:
    yield case.fault(launcher)
    if case.workload.add_c:
        yield case.fault(launcher, in_place=("d", "c"))
        yield case.fault(launcher, without_c=True)
    for pair in _in_place(case.workload):
        yield case.fault(launcher, in_place=pair)


def _in_place(w: Workload) -> list[tuple[str, str]]:
    """With groups, rows that belong to none would keep the input, which would be taken for stray writes."""
    return overwritable(w)[:2] if w.groups == 1 else []


def _crowded(harness: Harness, launcher: Launcher, case: Case, full: int) -> Faults:
    """Races show when warps compete. Where M cannot fill the GPU, more streams of the same kernel do."""
    m = case.workload.m
    yield case.fault(launcher)
    alone = case.checksum

    def twice(call: Call, overlap: bool, stream: int) -> None:
        for _ in range(2):
            launcher.run(m, call.arguments, stream, overlap)

    streams = min(MOST_STREAMS, max(2, ceil_div(full, _blocks(launcher.manifest, m))))
    calls = [case.call(launcher) for _ in range(streams)]
    for overlap, cramped in ROUNDS:
        harness.side_by_side([partial(twice, call, overlap) for call in calls], cramped=cramped)
        for call in calls:
            if fault := case.judge(call):
                yield f"{fault}, beside other streams"
            if case.checksum != alone:
                yield f"two runs on the same inputs gave different bits at M = {m}"


def _odd_rows(manifest: Manifest, tuned_m: int) -> set[int]:
    """One row, part of a tile, and the start of a further cluster."""
    beyond = min(tuned_m, 2048) + max(128, manifest.schedule.block_m * manifest.schedule.cluster_m) + 3
    return {1, min(tuned_m, 1024) // 2 | 1, beyond | 1, round_up(beyond, 8)}


def _on_each_path(manifest: Manifest, limit: int) -> list[int]:
    """For each path, the largest M up to `limit` that takes it."""
    span = max(path.m_multiple for path in manifest.paths)
    ends = {min(limit, path.max_m or limit) for path in manifest.paths}
    nearby = sorted(m for end in ends for m in range(max(1, end - span + 1), end + 1))
    return sorted({manifest.paths.index(manifest.path(m)): m for m in nearby}.values())


def _blocks(manifest: Manifest, m: int) -> int:
    """The main kernel's work, in blocks: a persistent grid takes the same in turns."""
    s, w = manifest.schedule, manifest.workload
    return ceil_div(m * (w.top_k or 1), s.block_m) * _blocks_across(manifest)


def _blocks_across(manifest: Manifest) -> int:
    s, w = manifest.schedule, manifest.workload
    return ceil_div(w.b_columns, s.block_n) * w.batch * s.split_k * s.slices_k


def _rows_for(manifest: Manifest, blocks: int) -> int:
    """An M that makes at least so many blocks, and ends inside a tile."""
    return ceil_div(blocks, _blocks_across(manifest)) * manifest.schedule.block_m // (manifest.workload.top_k or 1) + 5


def _resident(manifest: Manifest, device: int) -> int:
    """The most blocks that could share a multiprocessor."""
    threads, shared_bytes = (
        driver.attribute(device, f"MAX_{resource}_PER_MULTIPROCESSOR") for resource in ("THREADS", "SHARED_MEMORY")
    )
    return min(threads // manifest.resources.threads, shared_bytes // manifest.resources.shared_bytes)

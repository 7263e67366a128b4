"""What a kernel must beat: the fastest way to do its work without it.

That is tuned cuBLASLt, on the same GEMM or the nearest that it has. An epilogue may also be left to a second kernel,
after cuBLASLt or after our own plain GEMM, so that fusing takes credit only for what it saves.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import cycle

from nvmath.bindings.cublasLt import cuBLASLtError

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.intrins.dtype import DTYPES, Type
from gemmsmith.tuner.codegen.build import build
from gemmsmith.tuner.codegen.parameters import call_of
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.codegen.template import KernelTemplate
from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.measure.cublaslt import Matmul
from gemmsmith.tuner.measure.grouped_baseline import grouped_baseline
from gemmsmith.tuner.measure.harness import THREADS, Buffer, Harness
from gemmsmith.tuner.measure.pace import affordable
from gemmsmith.tuner.measure.sources import second_pass_source
from gemmsmith.tuner.measure.timing import Arguments, Replay, Rotation, Stage, capture, fastest, launch_counts
from gemmsmith.tuner.measure.trial import Spacing
from gemmsmith.tuner.measure.unfused import bare, has_epilogue, plain_twin
from gemmsmith.tuner.runtime.launcher import Launcher
from gemmsmith.tuner.space.draft import draft
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.operand import ceil_div, round_up

Call = Callable[[Arguments], None]

_lenders: dict[str, KernelTemplate] = {}  # a function's kernels all have one epilogue, which is then compiled only once


@dataclass
class Baseline:
    name: str
    call: Call
    rotation: Rotation

    def replay(self, harness: Harness, *, spacing: Spacing = "never", count: int | None = None) -> Replay:
        return capture(harness, self.call, self.rotation.sets[:count], spacing=spacing)


def tune_baseline(
    harness: Harness, workload: Workload, rotation: Rotation, kernel: Kernel, plain: Kernel | None = None
) -> Baseline | None:
    """`kernel`, any of ours for this workload, lends its epilogue. `plain` is its twin, if that is already compiled."""
    if workload.groups > 1:
        found = grouped_baseline(harness, workload.with_16_bit_a, rotation.sets)
        return Baseline(*found, rotation) if found else None
    rivals, fused = [], False
    for whole, name in _stand_ins(workload.with_16_bit_a):
        operands = rotation if whole == workload else Rotation(harness, whole, len(rotation.sets))
        rivals = [Baseline(name, call, operands) for call in cublaslt_calls(harness, whole, operands.sets[0])]
        fused = bool(rivals) and not whole.applies_a_function  # a bias or a scale costs cuBLASLt less than any pass
        if not fused and has_epilogue(whole) and whole.operand("d") == workload.operand("d"):
            calls = two_pass_calls(harness, whole, operands.sets[0], kernel)
            rivals += [Baseline(f"{name} and an epilogue kernel", call, operands) for call in calls]
        if rivals:
            break
    if workload.a_from != "none" and not workload.w4a8:
        rivals = _after_quantising(harness, kernel, rotation, rivals)
    if workload.applies_a_function or (has_epilogue(workload) and not fused):
        call = own_two_pass_call(harness, workload, kernel, plain)
        rivals.append(Baseline("our plain kernel and an epilogue kernel", call, rotation))
    return _fastest(harness, rivals, workload) if rivals else None


def cublaslt_calls(harness: Harness, w: Workload, sample: Arguments) -> list[Call]:
    """A call for each algorithm that runs."""
    may_use_f16_sums = w.accumulate == "fast" and w.a_dtype == w.out_dtype == "f16"
    calls: list[Call] = []
    for f16_sums in {False, may_use_f16_sums}:
        matmul = Matmul(harness, w, sample, f16_sums=f16_sums)
        for call in (partial(matmul.run, algorithm) for algorithm in matmul.algorithms):
            with suppress(cuBLASLtError):  # the heuristic offers some that then refuse
                call(sample)
                calls.append(call)
    return calls


def two_pass_calls(harness: Harness, w: Workload, sample: Arguments, kernel: Kernel) -> list[Call]:
    second = _SecondPass(harness, w, kernel)
    return [partial(second.after, call) for call in cublaslt_calls(harness, bare(w), second.first(sample))]


def own_two_pass_call(harness: Harness, w: Workload, kernel: Kernel, plain: Kernel | None = None) -> Call:
    if not plain:
        arch = ARCHS[kernel.manifest.arch]
        twin = plain_twin(w, arch, kernel.manifest.schedule)
        plain = build(twin[0], arch, twin[1]) if twin else draft(bare(w), arch)
    launcher = Launcher(plain.manifest, plain.cubin, harness.gpu.index)
    workspace = Buffer(harness, plain.manifest.workspace_bytes(w.m))

    def multiply(arguments: Arguments) -> None:
        launcher.run(w.m, arguments | {"workspace": workspace.address}, harness.stream)

    return partial(_SecondPass(harness, w, kernel).after, multiply)


def _after_quantising(harness: Harness, kernel: Kernel, rotation: Rotation, rivals: list[Baseline]) -> list[Baseline]:
    """cuBLASLt takes an A that is already quantised, so our own pass runs before it."""
    manifest, m = kernel.manifest, rotation.workload.m
    alone = tuple(path.model_copy(update={"launches": path.launches[:1]}) for path in manifest.paths)
    launcher = Launcher(kernel.labelled(paths=alone).manifest, kernel.cubin, harness.gpu.index)
    workspace, turns = Buffer(harness, manifest.workspace_bytes(m)), cycle(rotation.sets)

    def both(multiply: Call, arguments: Arguments) -> None:
        launcher.run(m, next(turns) | {"workspace": workspace.address}, harness.stream)
        multiply(arguments)

    return [Baseline(f"our quantiser and {rival.name}", partial(both, rival.call), rival.rotation) for rival in rivals]


class _SecondPass:
    """A kernel's epilogue alone, applied to the product that another call leaves in a buffer."""

    def __init__(self, harness: Harness, w: Workload, kernel: Kernel) -> None:
        self._harness, self._workload, self._call = harness, w, call_of(w)
        own = Plan(kernel.manifest.workload, ARCHS[kernel.manifest.arch], kernel.manifest.schedule).main
        gemm = _lenders.setdefault(w.function_id, own)
        self._products = Buffer(harness, bare(w).operand("d").total_bytes)
        self._function = harness.load(second_pass_source(gemm), "second_pass")["second_pass"]
        self._scales = Buffer(harness, 4 * max(w.m, w.b_columns) * w.batch)  # for those that a stand-in lacks
        rows, widest = gemm.rows, gemm.schedule.d_offset_factor
        run = min(widest, 128 // bare(w).operand("d").bits) if w.n % widest == 0 else 1
        self._blocks = (
            ceil_div(w.batch * w.m, rows.of_a_block) if rows else ceil_div(w.batch * w.m * w.n // run, THREADS)
        )
        self._row_parts = Buffer(harness, w.m * rows.part_bytes if rows else 0)

    def first(self, arguments: Arguments) -> Arguments:
        kept = {name: arguments[name] for name in ("a", "b", "a_scale", "b_scale") if name in arguments}
        return kept | {"d": self._products.address, "alpha": 1, "beta": 0}

    def after(self, multiply: Call, arguments: Arguments) -> None:
        w = self._workload
        multiply(self.first(arguments))
        given = dict.fromkeys(("a_scale", "b_scale"), self._scales.address)
        given |= {name: value for name, value in arguments.items() if name in self._call.members}
        given["row_parts"] = self._row_parts.address
        words = self._call.words(
            0, m=w.m, d_batch_stride=w.operand("d").stride, partials=self._products.address, **given
        )
        self._harness.launch(self._function, (self._blocks, 1), *words)


def _stand_ins(w: Workload) -> Iterator[tuple[Workload, str]]:
    """The workload, in types that cuBLASLt has; then the same in its favourite layout and alignment."""
    a: Type = "s8" if DTYPES[w.a_dtype].integer else w.a_dtype
    b: Type = (
        a if DTYPES[w.b_dtype].integer or w.weights_only else "e4m3" if w.a_dtype == w.b_dtype == "e5m2" else w.b_dtype
    )
    out = "s32" if w.out_dtype == "u32" else w.out_dtype
    unpacked = {"sparse": "none", "group_size": None, "zero_point": False, "scale_dtype": None, "act_order": False}
    dense = w.gemms[0].replace(a_dtype=a, b_dtype=b, out_dtype=out, scale=w.scale if w.scales_a else "none", **unpacked)
    changes = ["dense"] * (w.sparse != "none") + [b] * ((a, b) != (w.a_dtype, w.b_dtype))
    yield dense, " ".join([*changes, "cuBLASLt"])
    if w.k:
        strides = {
            field: None for field in Workload.model_fields if field.startswith(("ld", "stride")) or "offset" in field
        }
        m = round_up(w.m, 4) if w.scales_a and w.scale == "block" else w.m
        padded = dense.replace(m=m, n=round_up(w.n, 16), k=round_up(w.k, 16), a_layout="row", b_layout="col", **strides)
        yield padded, " ".join([*changes, "cuBLASLt on padded K-major operands"])
        yield bare(padded), " ".join([*changes, "cuBLASLt on padded K-major operands, with no epilogue"])


def _fastest(harness: Harness, rivals: list[Baseline], workload: Workload) -> Baseline:
    count = launch_counts(workload)[0]
    replays = {index: rival.replay(harness, count=count) for index, rival in enumerate(rivals)}
    return rivals[fastest(harness, replays, stages_for(workload, len(rivals)))]


def stages_for(workload: Workload, rivals: int) -> list[Stage]:
    """A rival is dropped once it is clearly behind, or so many are ahead that one of them is likely to be as good.

    Those that are left have had 1, 3, 6 and 11 rounds in all after each stage, or fewer if a call is long.
    """
    return [
        Stage(1, within=2, most=rivals),  # one round can be slow by chance
        Stage(affordable(3, workload) - 1, within=1.1, most=max(4, rivals // 2)),
        Stage(affordable(4, workload) - 1, within=1.05, most=max(2, rivals // 4)),
        Stage(affordable(5, workload), within=1, most=1),
    ]

"""Tuned cuBLASLt: the fastest of its algorithms for the same work or, where it has no such GEMM, for the nearest."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from nvmath.bindings.cublasLt import cuBLASLtError

from gemmsmith.intrins.dtype import DTYPES, Type
from gemmsmith.tuner.gpu.cublaslt import Matmul
from gemmsmith.tuner.gpu.harness import THREADS, Buffer, Harness
from gemmsmith.tuner.gpu.timing import Arguments, Replay, Rotation, capture, launch_counts, race
from gemmsmith.tuner.kernel import Kernel
from gemmsmith.tuner.operand import ceil_div, round_up
from gemmsmith.tuner.source import kernel_file
from gemmsmith.tuner.workload import Workload

Call = Callable[[Arguments], None]


@dataclass
class Baseline:
    name: str
    call: Call
    rotation: Rotation

    def replay(self, harness: Harness, *, spaced: bool) -> Replay:
        return capture(harness, self.call, self.rotation.sets, spaced=spaced)


def tune_baseline(harness: Harness, workload: Workload, rotation: Rotation, kernel: Kernel) -> Baseline | None:
    """`kernel`, any of ours for this workload, lends its epilogue where cuBLASLt needs a second kernel."""
    for whole, name in _stand_ins(workload):
        operands = rotation if whole == workload else Rotation(harness, whole, len(rotation.sets))
        if calls := cublaslt_calls(harness, whole, operands.sets[0]):
            return Baseline(name, _fastest(harness, calls, operands, workload), operands)
        same_output = whole.operand("d") == workload.operand("d")
        if (
            same_output
            and _bare(whole) != whole
            and (calls := two_pass_calls(harness, whole, operands.sets[0], kernel))
        ):
            return Baseline(f"{name} and an epilogue kernel", _fastest(harness, calls, operands, workload), operands)
    return None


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
    bare, d = _bare(w), w.operand("d")
    products = Buffer(harness, bare.operand("d").total_bytes)

    def first(arguments: Arguments) -> Arguments:
        return {"a": arguments["a"], "b": arguments["b"], "d": products.address, "alpha": 1, "beta": 0}

    if not (calls := cublaslt_calls(harness, bare, first(sample))):
        return []
    function = harness.load(kernel.source + kernel_file("second_pass.cu"), "second_pass")["second_pass"]
    run = min(4, kernel.manifest.schedule.d_offset_factor) if w.n % 4 == 0 and w.out_dtype != "f64" else 1

    def both(call: Call, arguments: Arguments) -> None:
        call(first(arguments))
        optional = (arguments.get(name, 0) for name in ("c", "bias", "a_scale", "b_scale"))
        words = (
            w.m,
            *[0] * 6,
            arguments["d"],
            d.stride,
            *optional,
            products.address,
            arguments["alpha"],
            arguments["beta"],
        )
        harness.launch(function, (ceil_div(w.batch * w.m * w.n // run, THREADS), 1), *words)

    return [partial(both, call) for call in calls]


def _bare(w: Workload) -> Workload:
    """The product alone, packed."""
    out = "s32" if DTYPES[w.a_dtype].integer else w.out_dtype
    plain = {"bias": False, "add_c": False, "activation": "none", "scale": "none"}
    return w.replace(out_dtype=out, ldd=None, stride_d=None, d_offset_factor=None, **plain)


def _stand_ins(w: Workload) -> Iterator[tuple[Workload, str]]:
    """The workload, in types that cuBLASLt has; then the same in its favourite layout and alignment."""
    a: Type = "s8" if DTYPES[w.a_dtype].integer else w.a_dtype
    b: Type = a if DTYPES[w.b_dtype].integer else "e4m3" if w.a_dtype == w.b_dtype == "e5m2" else w.b_dtype
    out = "s32" if w.out_dtype == "u32" else w.out_dtype
    dense = w.replace(a_dtype=a, b_dtype=b, out_dtype=out, sparse="none", group_size=None, zero_point=False)
    changes = ["dense"] * (w.sparse != "none") + [b] * ((a, b) != (w.a_dtype, w.b_dtype))
    yield dense, " ".join([*changes, "cuBLASLt"])
    if w.k:
        strides = {
            field: None for field in Workload.model_fields if field.startswith(("ld", "stride")) or "offset" in field
        }
        padded = dense.replace(n=round_up(w.n, 16), k=round_up(w.k, 16), a_layout="row", b_layout="col", **strides)
        yield padded, " ".join([*changes, "cuBLASLt on padded K-major operands"])
        yield _bare(padded), " ".join([*changes, "cuBLASLt on padded K-major operands, with no epilogue"])


def _fastest(harness: Harness, calls: list[Call], rotation: Rotation, workload: Workload) -> Call:
    sets = rotation.sets[: launch_counts(workload)[0]]
    replays = {index: capture(harness, call, sets, spaced=False) for index, call in enumerate(calls)}
    heat = race(harness, replays, 3, levelled=True)
    close = {index: replays[index] for index, time in heat.items() if time <= 1.1 * min(heat.values())}
    final = race(harness, close, 11, levelled=True) if len(close) > 1 else heat
    return calls[int(min(final, key=final.__getitem__))]

"""The best that cuBLASLt's ordinary GEMMs can do for groups, when the host is told the routing in advance.

That is a launch for each group, or one batch with every group padded to the largest. The grouped GEMM that cuBLAS has
had since 13.4 is not tried. Only the GEMMs are timed: rows are taken to be in place already, and nothing is gated,
weighted or summed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import product

from nvmath.bindings.cublasLt import cuBLASLtError

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.tuner.measure.cublaslt import WORKSPACE_BYTES, Matmul
from gemmsmith.tuner.measure.harness import Buffer, DeviceMatrix, Harness, Pattern
from gemmsmith.tuner.measure.inputs import WEIGHTS
from gemmsmith.tuner.measure.timing import Arguments, capture, race
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.routing import TIMED

NAME = "ungrouped cuBLASLt, told the routing"
RANKS = 3  # of the algorithms that the heuristic offers for each shape
MOST_PADDED_BYTES = 2 << 30

Call = Callable[[Arguments], None]


def grouped_baseline(harness: Harness, workload: Workload, sets: Sequence[Arguments]) -> tuple[str, Call] | None:
    """Each GEMM finds its fastest way for each kind of routing."""
    chosen: dict[int, list[Call]] = {id(arguments): [] for arguments in sets}
    for gemm, weights in zip(workload.gemms, WEIGHTS, strict=False):
        ways = _Ways(harness, gemm, weights, sets)
        for kind in range(len(TIMED)):
            alike = sets[kind :: len(TIMED)]
            calls = list(ways.that_run(alike))
            if not calls:
                return None
            replays = {index: capture(harness, call, alike[:1]) for index, call in enumerate(calls)}
            times = race(harness, replays, 3, levelled=True)
            for arguments in alike:
                chosen[id(arguments)].append(calls[min(times, key=times.__getitem__)])

    def run(arguments: Arguments) -> None:
        for call in chosen[id(arguments)]:
            call(arguments)

    whole = not workload.top_k and workload.gate == "none" and not workload.applies_a_function and not workload.bias
    name = f"{workload.a_dtype} {NAME}" if workload.weights_only else NAME
    return name + ("" if whole and workload.scale == "none" else ", for the products alone"), run


class _Ways:
    def __init__(self, harness: Harness, gemm: Workload, weights: str, sets: Sequence[Arguments]) -> None:
        self._harness, self._weights, self._groups = harness, weights, gemm.groups
        plain = {"gate": "none", "activation": "none", "bias": False, "groups": 1, "ldd": None, "d_offset_factor": None}
        plain |= {
            "epilogue": None,
            "scale": "none",
            "group_size": None,
            "out_dtype": "s32" if DTYPES[gemm.a_dtype].integer else gemm.out_dtype,
        }
        self._plain = w = gemm.replace(
            n=gemm.b_columns, b_dtype=gemm.a_dtype if gemm.weights_only else gemm.b_dtype, **plain
        )
        self._pitches = [w.operand(name).ld * w.operand(name).bits // 8 for name in ("a", "d")]
        padded = gemm.groups * max(int(arguments["sizes"].max()) for arguments in sets)
        self._rows = max(gemm.m, min(padded, MOST_PADDED_BYTES // sum(self._pitches)))
        self._a = self._random(DeviceMatrix.of(w.operand("a")).with_rows(self._rows))
        self._d = Buffer(harness, self._rows * self._pitches[1])
        self._widened = (
            self._random(DeviceMatrix.of(w.replace(batch=gemm.groups).operand("b"))) if gemm.weights_only else None
        )
        self._workspace = Buffer(harness, WORKSPACE_BYTES)
        self._matmul = cache(self._make_matmul)

    def that_run(self, sets: Sequence[Arguments]) -> Iterator[Call]:
        fits = all(self._groups * arguments["sizes"].max() <= self._rows for arguments in sets)
        for way, rank in product([self._one_by_one, *[self._padded] * fits], range(RANKS)):
            with suppress(cuBLASLtError, IndexError):  # the heuristic offers none, or some that then refuse
                for arguments in sets:
                    way(rank, arguments)
                yield partial(way, rank)

    def _one_by_one(self, rank: int, arguments: Arguments) -> None:
        b, top = self._plain.operand("b"), 0
        for group, rows in enumerate(arguments["sizes"].tolist()):
            if rows:
                self._run(self._matmul(rows, 1), rank, top, self._b(arguments) + group * b.stride * b.bits // 8)
                top += rows

    def _padded(self, rank: int, arguments: Arguments) -> None:
        self._run(self._matmul(int(arguments["sizes"].max()), self._groups), rank, 0, self._b(arguments))

    def _run(self, matmul: Matmul, rank: int, top: int, b: int) -> None:
        a, d = (operand.address + top * pitch for operand, pitch in zip((self._a, self._d), self._pitches, strict=True))
        matmul.run(matmul.algorithms[: rank + 1][-1], {"a": a, "b": b, "d": d, "alpha": 1, "beta": 0})

    def _b(self, arguments: Arguments) -> int:
        return self._widened.address if self._widened else int(arguments[self._weights])

    def _random(self, matrix: DeviceMatrix) -> Buffer:
        buffer = Buffer(self._harness, matrix.bytes)
        self._harness.over("fill", replace(matrix, address=buffer.address), Pattern.RANDOM, 0, 8, 0, 0, 0, 0, 1.0)
        return buffer

    def _make_matmul(self, rows: int, batch: int) -> Matmul:
        return Matmul(self._harness, self._plain.replace(m=rows, batch=batch), {}, workspace=self._workspace)

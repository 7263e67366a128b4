"""The operands of one call, filled on the GPU."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np

from gemmsmith.intrins.dtype import DTYPES, parse_type
from gemmsmith.tuner.measure.harness import ABSENT, Buffer, Harness, Matrix, Pattern
from gemmsmith.tuner.runtime.launcher import Launcher
from gemmsmith.tuner.workload.arguments import EXTRAS
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.operand import ceil_div
from gemmsmith.tuner.workload.routing import Routing, draw

Kind = Literal["exact", "random", "extreme"]
INDICES = ("offsets", "ids")  # the arguments that hold a routing


def cancelling_period(k: int) -> int:
    """Exact inputs repeat after this much of K with B negated, so every k counts and yet the sums stay small.

    At most 63 products are left over, so each sum is within bf16's 256 whole numbers. The period is an odd number
    of eights: whole groups of 2:4 repeat, but no pattern of dropped steps cancels itself.
    """
    return (k - 48) // 32 * 16 + 8 if k >= 64 else 0


class Inputs:
    """Everything around and between the elements is poison. `skewed` gives each the least alignment promised."""

    def __init__(
        self, harness: Harness, workload: Workload, kind: Kind, *, skewed: bool, routing: Routing = "even"
    ) -> None:
        self._harness, self.workload, self._kind, self._skewed = harness, workload, kind, skewed
        self.matrices: dict[str, Matrix] = {}
        self.buffers: dict[str, Buffer] = {}
        self.indices = draw(workload, routing, workload.m) if workload.groups > 1 else None  # the ids or offsets
        self.types = 0  # a wild routing comes with each argument in its alternative type
        w, exact = workload, kind == "exact"
        small = Pattern.UNIT if w.accumulate == "fast" else Pattern.SMALL
        values = {"exact": small, "random": Pattern.RANDOM, "extreme": Pattern.EXTREME}[kind]
        positive = Pattern.SMALL_POSITIVE if exact else Pattern.RANDOM_POSITIVE

        self._factor("a", values)
        self._factor("b", Pattern.RANDOM if w.group_size else values)
        if w.group_size:
            groups = Matrix(w.a_dtype, (1, ceil_div(w.k, w.group_size), w.b_columns), (0, w.b_columns, 1))
            half = 2 ** (w.operand("b").bits - 1)
            self._add("scales", groups, positive, magnitude=1 / half)
            if w.zero_point:
                self._add("zeros", groups, positive, magnitude=1 if exact else half)
        for argument in (each for each in EXTRAS if each.applies(w)):
            array, name = argument.array(w), argument.name
            other = argument.alternative if routing == "wild" else None
            dtype = other.dtype(w) if other else DTYPES[array.dtype].array
            self.types |= other.bit if other else 0
            if name in INDICES:
                self._upload(name, np.dtype(dtype))
            else:
                matrix = Matrix.lying(array._replace(dtype=parse_type(dtype)) if other else array)
                alignment = array.alignment if name == "down" else 0  # only a factor has an offset factor
                self._add(
                    name, matrix, positive if argument.positive else values, alignment, magnitude=self.magnitude(name)
                )

    def magnitude(self, name: str) -> float:
        """A power of two that keeps the outputs, and what lies between a layer's GEMMs, within f16."""
        w = self.workload
        if name in ("a_scale", "b_scale"):
            return 2.0**-7 if DTYPES[w.a_dtype].integer and self._kind != "exact" else 1
        if w.top_k and name in ("b", "down"):
            return 2.0 ** -((w.k if name == "b" else w.n).bit_length() // 2)
        return 1

    def __getitem__(self, name: str) -> Matrix:
        return self.matrices.get(name, ABSENT)

    def allocate(self, size: int, alignment: int) -> Buffer:
        return Buffer(self._harness, size, alignment if self._skewed or alignment < 16 else 0)

    def arguments(self, launcher: Launcher) -> dict[str, Buffer]:
        """The buffers that a call reads, with the packed one made by this kernel's own `pack`."""
        w, pack = self.workload, launcher.manifest.pack
        buffers = {name: buffer for name, buffer in self.buffers.items() if name not in ("scales", "zeros")}
        if pack:
            source, packed = self[pack.operand], self.allocate(pack.bytes(w.m), 16)
            row, k = source.strides[1:] if pack.operand == "a" else source.strides[:0:-1]
            given = {"source": source.address, "row_stride": row, "k_stride": k, "packed": packed.address}
            given |= {name: self[name].address for name in ("scales", "zeros")}
            if fault := launcher.pack(w.m, given, self._harness.stream):
                raise RuntimeError(f"pack refused a valid operand at {fault}")
            buffers[pack.operand] = packed
        return buffers

    def _factor(self, name: Literal["a", "b"], pattern: Pattern) -> None:
        w, operand = self.workload, self.workload.operand(name)
        matrix = Matrix.of(operand)
        if name == w.packed_operand and operand.bits == 4:  # pack takes one value a byte
            matrix = replace(matrix, dtype="s8" if operand.dtype == "s4" else "u8")
        period = cancelling_period(w.k) if pattern in (Pattern.UNIT, Pattern.SMALL) else 0
        along_k = (name == "a", period, name == "b", operand.per_byte if w.sparse == name else 0)
        self._add(name, matrix, pattern, operand.promised_bytes, operand.bits, along_k, self.magnitude(name))

    def _upload(self, name: str, dtype: np.dtype[Any]) -> None:
        assert self.indices is not None
        self.buffers[name] = self.allocate(self.indices.size * dtype.itemsize, dtype.itemsize if self._skewed else 16)
        self._harness.upload(self.buffers[name].address, self.indices.astype(dtype))

    def _add(
        self,
        name: str,
        matrix: Matrix,
        pattern: Pattern,
        alignment: int = 0,
        range_bits: int = 0,
        along_k: tuple[int, int, int, int] = (0, 0, 0, 0),
        magnitude: float = 1,
    ) -> None:
        bits = DTYPES[matrix.dtype].bits
        self.buffers[name] = self.allocate(matrix.bytes, alignment or (bits // 8 if self._skewed else 16))
        self.matrices[name] = replace(matrix, address=self.buffers[name].address)
        seed = len(self.matrices) + 100 * len(self._kind)
        distinct = replace(self.matrices[name], shape=(matrix.shape[0] if matrix.strides[0] else 1, *matrix.shape[1:]))
        self._harness.over("fill", distinct, pattern, seed, min(32, range_bits or bits), *along_k, float(magnitude))

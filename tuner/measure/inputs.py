"""The operands of one call, filled on the GPU."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from gemmsmith.intrins.dtype import DTYPES, parse_type
from gemmsmith.tuner.measure.harness import ABSENT, Buffer, DeviceMatrix, Harness, Pattern
from gemmsmith.tuner.runtime.launcher import Launcher
from gemmsmith.tuner.workload.arguments import arguments_of, extras_of
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.operand import ceil_div
from gemmsmith.tuner.workload.routing import Routing, draw

Kind = Literal["exact", "random", "extreme"]
WEIGHTS = ("b", "down")  # the B of each part of a workload
INDICES = ("offsets", "ids")  # the arguments that hold a routing
_NUMBERS = (1.5, 0.625, 2.25, 0.375)  # for an epilogue


def cancelling_period(k: int) -> int:
    """Exact inputs repeat after this much of K with B negated, so every k counts and yet the sums stay small.

    At most 63 products are left over, so each sum is within bf16's 256 whole numbers. The period is an odd number
    of eights: whole groups of 2:4 repeat, but no pattern of dropped steps cancels itself.
    """
    return (k - 48) // 32 * 16 + 8 if k >= 64 else 0


class Inputs:
    """Everything around and between the elements is poison. `skewed` gives each the least alignment promised.

    Projections lie side by side, as one matrix.
    """

    def __init__(
        self, harness: Harness, workload: Workload, kind: Kind, *, skewed: bool, routing: Routing = "even"
    ) -> None:
        workload = workload.replace(widths=None)
        self._harness, self.workload, self._kind, self._skewed = harness, workload, kind, skewed
        self.matrices: dict[str, DeviceMatrix] = {}
        self.buffers: dict[str, Buffer] = {}
        self.indices = draw(workload, routing, workload.m) if workload.groups > 1 else None  # the ids or offsets
        self.types = 0  # a wild routing comes with each argument in its alternative type
        self.order = np.random.default_rng(workload.k).permutation(workload.k) if workload.act_order else None
        w = workload
        self.numbers = dict(zip(w.epilogue_graph.number_slots.values(), _NUMBERS, strict=False))
        small = Pattern.UNIT if w.accumulate == "fast" else Pattern.SMALL
        values = {"exact": small, "random": Pattern.RANDOM, "extreme": Pattern.EXTREME}[kind]
        positive = Pattern.SMALL_POSITIVE if kind == "exact" else Pattern.RANDOM_POSITIVE

        self._factor("a", w, values)
        for name, part in zip(WEIGHTS, w.parts, strict=False):
            self._factor(name, part, Pattern.RANDOM if w.group_size else values)
            if w.group_size:
                self._group_scales(name, part, positive)
        if self.order is not None:
            self._upload("order", self.order.astype(np.int32))
        for argument in (extra for extra in extras_of(w) if not extra.output and extra.name not in WEIGHTS):
            array, name = argument.array(w), argument.name
            other = argument.alternative if routing == "wild" else None
            dtype = other.dtype(w) if other else DTYPES[array.dtype].array
            self.types |= other.bit if other else 0
            if self.indices is not None and name in INDICES:
                self._upload(name, self.indices.astype(dtype))
            else:
                matrix = DeviceMatrix.lying(array._replace(dtype=parse_type(dtype)) if other else array)
                pattern = positive if argument.positive else values
                alignment = array.alignment if argument.tensor or array.alignment == 16 else 0
                self._add(name, matrix, pattern, alignment, magnitude=self._magnitude(name))

    def shrinking(self, name: str) -> float:
        """A power of two on a layer's weights, which keeps what lies between its GEMMs within f16."""
        w = self.workload
        return 2.0 ** -((w.k if name == "b" else w.n).bit_length() // 2) if w.top_k else 1

    def _magnitude(self, name: str) -> float:
        w, exact = self.workload, self._kind == "exact"
        integer = DTYPES[w.a_dtype].integer
        if name == "a" and w.a_from != "none" and exact:
            return 127 / 128 if integer else 1.75  # whose scales are powers of two
        if name in WEIGHTS and w.scale == "none" and not w.group_size:
            return self.shrinking(name)
        if name in ("a_scale", "b_scale", "down_scale"):
            return (
                2.0**-7
                if integer and not exact
                else self.shrinking(name.removesuffix("_scale"))
                if name != "a_scale"
                else 1
            )
        return 1

    def __getitem__(self, name: str) -> DeviceMatrix:
        return self.matrices.get(name, ABSENT)

    def allocate(self, size: int, alignment: int) -> Buffer:
        return Buffer(self._harness, size, alignment if self._skewed or alignment < 16 else 0)

    def arguments(self, launcher: Launcher) -> dict[str, Buffer]:
        """The buffers that a call reads, with the packed ones made by this kernel's own `pack`."""
        w, manifest = self.workload, launcher.manifest
        buffers = {
            argument.name: self.buffers[argument.name] for argument in arguments_of(w) if argument.name in self.buffers
        }
        for pack in filter(None, (manifest.pack, manifest.down_pack)):
            name = pack.operand
            source, buffers[name] = self[name], self.allocate(pack.bytes(w.m), 16)
            row, k = source.strides[1:] if name == "a" else source.strides[:0:-1]
            given = {"source": source.address, "row_stride": row * source.format.bits // max(8, source.format.bits)}
            given |= {"k_stride": k, "packed": buffers[name].address}
            given |= {table: self[f"{name}_{table}"].address for table in ("scales", "zeros")}
            given |= {"order": self.buffers["order"].address} if w.act_order else {}
            if fault := launcher.pack(w.m, given, self._harness.stream, name if name == "down" else None):
                raise RuntimeError(f"pack refused a valid operand at {fault}")
        return buffers

    def _factor(self, name: str, part: Workload, pattern: Pattern) -> None:
        operand = part.operand("a" if name == "a" else "b")
        matrix, packed = DeviceMatrix.of(operand), operand.name == part.packed_operand
        if packed and operand.dtype in ("s4", "u4"):  # pack takes one integer a byte
            matrix = DeviceMatrix.of(replace(operand, dtype="s8" if operand.dtype == "s4" else "u8"))
        period = cancelling_period(part.k) if pattern in (Pattern.UNIT, Pattern.SMALL) else 0
        along_k = (name == "a", period, name != "a", operand.per_byte if part.sparse == name else 0)
        drawn = replace(matrix, dtype="u4") if matrix.dtype == "e2m1" else matrix  # all of its codes alike
        self._add(name, drawn, pattern, operand.promised_bytes, operand.bits, along_k, self._magnitude(name))
        self.matrices[name] = replace(matrix, address=self.buffers[name].address)

    def _group_scales(self, name: str, part: Workload, pattern: Pattern) -> None:
        """They bring the weights to about 1. Those of one byte lie along K, as in a checkpoint."""
        rows, columns = ceil_div(part.k, part.group_size or 1), part.b_columns
        strides = (rows * columns, 1, rows) if part.scale_dtype else (rows * columns, columns, 1)
        matrix = DeviceMatrix(part.scale_dtype or part.given_a_dtype, (part.groups, rows, columns), strides)
        half = 2 if part.scale_dtype else 2 ** (part.operand("b").bits - 1)
        random_w4a8 = part.w4a8 and self._kind != "exact"
        self._add(
            f"{name}_scales",
            matrix,
            Pattern.SOMETIMES_TINY if random_w4a8 and part.scale_dtype else pattern,
            magnitude=(self.shrinking(name) if part.scale == "none" else 1) / half,
        )
        if part.zero_point and random_w4a8:
            self._add(f"{name}_zeros", matrix, Pattern.ANY_S4 if part.b_dtype == "s4" else Pattern.ANY_U4)
        elif part.zero_point:
            self._add(f"{name}_zeros", matrix, pattern, magnitude=1 if self._kind == "exact" else half)

    def _upload(self, name: str, array: NDArray[Any]) -> None:
        self.buffers[name] = self.allocate(array.nbytes, array.itemsize if self._skewed else 16)
        self._harness.upload(self.buffers[name].address, array)

    def _add(
        self,
        name: str,
        matrix: DeviceMatrix,
        pattern: Pattern,
        alignment: int = 0,
        range_bits: int = 0,
        along_k: tuple[int, int, int, int] = (0, 0, 0, 0),
        magnitude: float = 1,
    ) -> None:
        bits = matrix.format.bits
        self.buffers[name] = self.allocate(matrix.bytes, alignment or (bits // 8 if self._skewed else 16))
        self.matrices[name] = replace(matrix, address=self.buffers[name].address)
        seed = len(self.matrices) + 100 * len(self._kind)
        distinct = replace(self.matrices[name], shape=(matrix.shape[0] if matrix.strides[0] else 1, *matrix.shape[1:]))
        self._harness.over("fill", distinct, pattern, seed, min(32, range_bits or bits), *along_k, float(magnitude))


def further_outputs(inputs: Inputs) -> dict[str, Buffer]:
    """Room for each of the epilogue's own outputs."""
    w = inputs.workload
    arrays = {argument.name: argument.array(w) for argument in extras_of(w) if argument.output}
    return {name: inputs.allocate(DeviceMatrix.lying(array).bytes, array.alignment) for name, array in arrays.items()}

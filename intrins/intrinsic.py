"""The record of one instruction: everything that the tuner, the docs and the tests know about it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmsmith.intrins.arch import Arch
from gemmsmith.intrins.dtype import DTYPES, FP8_TYPES, Type
from gemmsmith.intrins.lanes import Lanes, one_thread, quads, stacked_matrices

Layout = Literal["row", "col"]
Array = NDArray[np.float64]


class Shape(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"m{self.m}n{self.n}k{self.k}"


@dataclass(frozen=True)
class Intrinsic(ABC):
    family: str
    min_arch: int

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def types(self) -> tuple[Type, ...]: ...

    @property
    @abstractmethod
    def offset_factors(self) -> dict[str, int]:
        """For each operand, the innermost extent of its fragment as it lies in memory, in the default layouts."""

    @property
    def lanes(self) -> dict[str, Lanes]:
        """The mapping of each operand that is held in registers. wmma's are opaque, and so absent."""
        return {}

    @property
    def note(self) -> str:
        return ""

    def exists_on(self, arch: Arch) -> bool:
        return arch.number == 90 if self.family.startswith("wgmma") else arch.number >= self.min_arch

    def meaning(self, *operands: Array) -> Array:
        """The result in NumPy, on logical matrices. Moving a fragment changes no value."""
        return operands[0]


@dataclass(frozen=True)
class Multiply(Intrinsic):
    """D += A B by a thread (dp4a, fma), a warp (wmma, mma, mma_sp) or a warpgroup (wgmma, wgmma_sp)."""

    shape: Shape
    a: Type
    b: Type
    d: Type

    def __post_init__(self) -> None:
        m, n, k = self.shape
        expected = {"a": (m, k // 2 if self.sparse else k), "b": (k, n), "d": (m, n)}
        assert all(lanes.shape == expected[operand] for operand, lanes in self.lanes.items()), self.name

    @cached_property
    def name(self) -> str:
        shape = "" if self.threads == 1 else f"_{self.shape}"
        return f"{self.family}{shape}_{self.a}_{self.b}_{self.d}"

    @property
    def types(self) -> tuple[Type, ...]:
        return self.a, self.b, self.d

    @cached_property
    def threads(self) -> int:
        return {"dp4a": 1, "fma": 1, "wgmma": 128, "wgmma_sp": 128}.get(self.family, 32)

    @cached_property
    def sparse(self) -> bool:
        return self.family.endswith("_sp")

    @cached_property
    def bits(self) -> int:
        """The width of an element of A, and of B."""
        return DTYPES[self.a].bits

    @property
    def transposes(self) -> bool:
        """Whether an operand may lie in shared memory with K outermost. ldmatrix, like wgmma, turns 16 bits only."""
        return self.bits == 16

    @property
    def offset_factors(self) -> dict[str, int]:
        return self.offset_factors_for("row", "col")

    def offset_factors_for(self, a_layout: Layout, b_layout: Layout) -> dict[str, int]:
        m, n, k = self.shape
        return {"a": k if a_layout == "row" else m, "b": k if b_layout == "col" else n, "d": n}

    @property
    def lanes(self) -> dict[str, Lanes]:
        """A sparse A is mapped as it is stored: half as wide."""
        m, n, k = self.shape
        if self.family == "wmma":
            return {}
        if self.threads == 1:
            return {"a": one_thread(k), "b": one_thread(k).transposed(), "d": one_thread(1)}
        run, warps = max(1, 32 // self.bits), self.threads // 32
        held = {"a": quads(m, k // 2 if self.sparse else k, run, warps), "d": quads(m, n, 2, warps)}
        return held if warps > 1 else held | {"b": quads(n, k, run).transposed()}

    def registers(self, operand: Literal["a", "b", "d"]) -> int:
        """How many registers (of 64 bits for f64) one thread gives to an operand."""
        m, n, k = self.shape
        if self.family == "wmma" and self.a == "f16" and operand != "d":
            return 8  # whatever the shape: the fragment repeats elements
        count = {"a": m * k // (2 if self.sparse else 1), "b": k * n, "d": m * n}[operand]
        return count * min(32, DTYPES[getattr(self, operand)].bits) // 32 // self.threads

    @property
    def note(self) -> str:
        notes = {
            "Exists only for row-major A and column-major B.": self.family == "wmma" and self.bits == 4,
            "Emulated from sm_90 on, where widening to 8 bits is faster.": self.bits == 4,
            "A is 2:4 along K.": self.sparse and self.bits > 4,
            "A is 4:8 along K, in pairs.": self.sparse and self.bits == 4,
            "sm_90 only.": self.threads == 128,
            "Sums keep about 13 mantissa bits.": self.a in FP8_TYPES,
        }
        return " ".join(note for note, applies in notes.items() if applies)

    def meaning(self, *operands: Array) -> Array:
        a, b, d = operands
        total = d + a @ b
        if not DTYPES[self.d].integer:
            return total
        lowest = DTYPES[self.d].lowest
        return (total - lowest) % 2**32 + lowest


@dataclass(frozen=True)
class MatrixMove(Intrinsic):
    """ldmatrix or stmatrix: matrices of 8 rows by 16 bytes, between shared memory and a warp's registers."""

    count: int
    transposed: bool

    @property
    def name(self) -> str:
        return f"{self.family}_x{self.count}{'_trans' if self.transposed else ''}"

    @property
    def types(self) -> tuple[Type, ...]:
        halves: tuple[Type, ...] = ("f16", "bf16")
        if self.transposed or self.family == "stmatrix":
            return halves
        return (*halves, "tf32", *FP8_TYPES, "s8", "u8", "s4", "u4")

    @property
    def offset_factors(self) -> dict[str, int]:
        return {"tile": 8}

    @property
    def lanes(self) -> dict[str, Lanes]:
        return {"tile": stacked_matrices(self.count, transposed=self.transposed)}

    @property
    def note(self) -> str:
        return "Transposes 16-bit elements only." if self.transposed else "Counted in 16-bit elements."


@dataclass(frozen=True)
class FragmentLoad(Intrinsic):
    """wmma's load of A or B."""

    shape: Shape
    operand: Literal["a", "b"]
    type: Type
    layout: Layout
    registers: int

    @property
    def name(self) -> str:
        return f"{self.family}_{self.operand}_{self.shape}_{self.type}_{self.layout}"

    @property
    def types(self) -> tuple[Type, ...]:
        return (self.type,)

    @property
    def offset_factors(self) -> dict[str, int]:
        m, n, k = self.shape
        rows, columns = (m, k) if self.operand == "a" else (k, n)
        return {self.operand: columns if self.layout == "row" else rows}


@dataclass(frozen=True)
class AccumulatorMove(Intrinsic):
    """The fill or the store of an accumulator fragment, for mma or wmma."""

    shape: Shape  # mma's accumulators do not depend on k, which is 0 here
    type: Type
    registers: int

    @property
    def name(self) -> str:
        return f"{self.family}_{str(self.shape).removesuffix('k0')}_{self.type}"

    @property
    def types(self) -> tuple[Type, ...]:
        return (self.type,)

    @property
    def offset_factors(self) -> dict[str, int]:
        return {"d": self.shape.n}

    @property
    def lanes(self) -> dict[str, Lanes]:
        return {} if self.family.startswith("wmma") else {"d": quads(self.shape.m, self.shape.n, 2)}

    def meaning(self, *operands: Array) -> Array:
        """A fill spreads its one value; a store keeps the fragment."""
        return np.broadcast_to(operands[0], (self.shape.m, self.shape.n))

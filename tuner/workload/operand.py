"""How one matrix of a workload lies in memory: `lines` runs of `length` elements, `ld` apart."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd
from typing import Literal

from gemmsmith.intrins.dtype import DTYPES, Type
from gemmsmith.intrins.intrinsic import Layout
from gemmsmith.tuner.errors import InvalidInput

MAX_SIZE = 2**31 - 1


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


@dataclass(frozen=True)
class Operand:
    name: Literal["a", "b", "d"]
    dtype: Type
    rows: int
    columns: int
    layout: Layout
    given_ld: int | None
    batch: int
    given_stride: int | None
    offset_factor: int | None

    def at(self, m: int) -> "Operand":
        """The same operand in a call with another M."""
        return self if self.name == "b" else replace(self, rows=m)

    @cached_property
    def bits(self) -> int:
        return DTYPES[self.dtype].bits

    @cached_property
    def k_major(self) -> bool:
        """Whether K is the contiguous dimension of A or B."""
        return (self.layout == "row") == (self.name == "a")

    @property
    def runs_along_m(self) -> bool:
        return self.name == "a" and self.layout == "col"

    @property
    def ld_follows_m(self) -> bool:
        return self.runs_along_m and self.given_ld is None

    @property
    def lines(self) -> int:
        return self.rows if self.layout == "row" else self.columns

    @property
    def length(self) -> int:
        return self.columns if self.layout == "row" else self.rows

    @property
    def per_byte(self) -> int:
        return 2 if self.bits == 4 else 1

    @property
    def packed_ld(self) -> int:
        return round_up(self.length, self.per_byte)

    @property
    def ld(self) -> int:
        return self.packed_ld if self.given_ld is None else round_up(self.given_ld, self.per_byte)

    @property
    def stride(self) -> int:
        """Elements from one member of the batch to the next."""
        return self.lines * self.ld if self.given_stride is None else self.given_stride

    @property
    def distinct(self) -> int:
        """How many different matrices the batch has: a stride of 0 repeats one."""
        return 1 if self.given_stride == 0 else self.batch

    @property
    def span(self) -> int:
        """Elements from the first of one matrix to just past its last."""
        return (self.lines - 1) * self.ld + self.length if self.lines and self.length else 0

    @property
    def total_bytes(self) -> int:
        return DTYPES[self.dtype].bytes((self.batch - 1) * self.stride + self.span)

    @cached_property
    def promised_bytes(self) -> int:
        """The alignment of the first element. No instruction gains from more than 16."""
        return max(1, gcd((self.offset_factor or 0) * self.bits, 128) // 8)

    @cached_property
    def aligned_bytes(self) -> int:
        """The alignment that every run has."""
        stride = self.stride if self.batch > 1 else 0
        return gcd(self.promised_bytes, self.ld * self.bits // 8, stride * self.bits // 8)

    @property
    def _stacked(self) -> bool:
        """Whether an explicit stride puts each matrix wholly after the one before."""
        return self.batch > 1 and self.given_stride is not None and self.given_stride >= max(1, self.span)

    @property
    def max_m(self) -> int:
        if self.runs_along_m and self.given_ld is not None:
            return min(self.ld, MAX_SIZE)
        if not self._stacked or not self.span or self._interleaved:
            return MAX_SIZE
        if self.runs_along_m:
            return max(self.rows, self.stride // self.lines // self.per_byte * self.per_byte)
        return (self.stride - self.length) // self.ld + 1

    @property
    def _interleaved(self) -> bool:
        """Whether the batch lies side by side within each run's `ld`, as the heads of attention do."""
        return self.length <= self.stride and (self.batch - 1) * self.stride + self.length <= self.ld

    def check(self) -> None:
        if self.ld < self.length:
            raise InvalidInput(f"ld{self.name}", f"{self.ld} is less than the {self.length} elements of each run")
        if self.batch == 1 or self.given_stride is None:
            return
        if self.stride % self.per_byte:
            raise InvalidInput(f"stride_{self.name}", "must be even for a 4-bit type")
        if self.name == "d" and not (self._stacked or self._interleaved):
            raise InvalidInput("stride_d", f"{self.stride} makes outputs overlap; use at least {self.span}")

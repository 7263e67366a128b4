"""Where a kernel finds a matrix, in formulas of M."""

from dataclasses import dataclass

from gemmsmith.tuner.manifest.format import Formula, Word
from gemmsmith.tuner.workload.operand import Operand, ceil_div


@dataclass(frozen=True)
class Size:
    """M or a constant, in whole units."""

    value: int | None  # None for M

    def units(self, unit: int = 1) -> Formula:
        return Formula(terms=((1, unit),)) if self.value is None else Formula(constant=ceil_div(self.value, unit))


def times(a: Formula, b: Formula) -> Formula:
    """At most one factor depends on M."""
    return a * b.constant if a.terms else b * a.constant


@dataclass(frozen=True)
class Matrix:
    """Strides are in bytes."""

    address: Word
    lines: Size
    length: Size
    pitch: Formula
    batch_stride: Formula

    @classmethod
    def of(cls, operand: Operand) -> "Matrix":
        rows, columns = Size(operand.rows if operand.name == "b" else None), Size(operand.columns)
        lines, length = (rows, columns) if operand.layout == "row" else (columns, rows)
        pitch = Formula(constant=operand.ld * operand.bits // 8)
        if operand.ld_follows_m:
            pitch = length.units(operand.per_byte) * ceil_div(operand.bits, 8)
        stride = times(pitch, lines.units())
        if operand.given_stride is not None:
            stride = Formula(constant=operand.given_stride * operand.bits // 8)
        return cls(Word(buffer=operand.name), lines, length, pitch, stride)

    @property
    def words(self) -> tuple[Word, ...]:
        """As a `Source`."""
        return self.address, Word(value=self.pitch), Word(value=self.batch_stride)

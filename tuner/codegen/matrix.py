"""Where a kernel finds a matrix, in formulas of M."""

from dataclasses import dataclass

from gemmsmith.tuner.manifest.format import Formula, Word
from gemmsmith.tuner.workload.operand import Operand, ceil_div


@dataclass(frozen=True)
class Size:
    """A constant, or a multiple of M."""

    value: int | None  # None for M
    factor: int = 1

    def units(self, unit: int = 1) -> Formula:
        """Rounded up; and with a factor that does not divide the unit, perhaps further."""
        if self.value is None:
            return Formula(terms=((ceil_div(self.factor, unit), max(1, unit // self.factor)),))
        return Formula(constant=ceil_div(self.value, unit))


def times(a: Formula, b: Formula) -> Formula:
    """At most one factor depends on M."""
    return a * b.constant if a.terms else b * a.constant


@dataclass(frozen=True)
class MatrixFormulas:
    """Strides are in bytes."""

    address: Word
    lines: Size
    length: Size
    pitch: Formula
    batch_stride: Formula

    @classmethod
    def of(cls, operand: Operand, address: Word | None = None, m: Size | None = None) -> "MatrixFormulas":
        """By default, the call's own argument of that name, with a row for each of M."""
        rows, columns = Size(operand.rows) if operand.name == "b" else m or Size(None), Size(operand.columns)
        lines, length = (rows, columns) if operand.layout == "row" else (columns, rows)
        pitch = Formula(constant=operand.ld * operand.bits // 8)
        if operand.ld_follows_m:
            pitch = length.units(operand.per_byte) * ceil_div(operand.bits, 8)
        stride = times(pitch, lines.units())
        if operand.batch == 1:
            stride = Formula()
        elif operand.given_stride is not None:
            stride = Formula(constant=operand.given_stride * operand.bits // 8)
        return cls(address or Word(buffer=operand.name), lines, length, pitch, stride)

    @property
    def words(self) -> tuple[Word, ...]:
        """As a `Source`."""
        return self.address, Word(value=self.pitch), Word(value=self.batch_stride)

"""Lane mappings: which thread holds which element of a fragment.

The PTX ISA manual draws them in its sections "Matrix Fragments for mma", "... for wgmma" and "ldmatrix".
"""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple


class Digit(NamedTuple):
    """One digit of a thread's or an element's index, and how far one step of it moves in the matrix."""

    radix: int
    rows: int = 0
    columns: int = 0


@dataclass(frozen=True)
class Lanes:
    """Both indices are mixed-radix numbers, least significant digit first."""

    by_thread: tuple[Digit, ...]
    by_element: tuple[Digit, ...]

    @property
    def threads(self) -> int:
        return prod(digit.radix for digit in self.by_thread)

    @property
    def elements(self) -> int:
        """How many each thread holds."""
        return prod(digit.radix for digit in self.by_element)

    @property
    def shape(self) -> tuple[int, int]:
        row, column = self.place(self.threads - 1, self.elements - 1)
        return row + 1, column + 1

    def place(self, thread: int, element: int) -> tuple[int, int]:
        """The row and column of a thread's element."""
        row = column = 0
        for index, digits in ((thread, self.by_thread), (element, self.by_element)):
            for digit in digits:
                index, value = divmod(index, digit.radix)
                row += value * digit.rows
                column += value * digit.columns
        return row, column

    def transposed(self) -> "Lanes":
        def flip(digits: tuple[Digit, ...]) -> tuple[Digit, ...]:
            return tuple(Digit(digit.radix, digit.columns, digit.rows) for digit in digits)

        return Lanes(flip(self.by_thread), flip(self.by_element))


def quads(rows: int, columns: int, run: int, warps: int = 1) -> Lanes:
    """The tensor cores' one pattern: four lanes share a row, each holding `run` neighbours.

    That covers 8 rows by 4 runs. Further registers go down the warp's rows first, and then across.
    """
    height = rows // warps
    return Lanes(
        (Digit(4, columns=run), Digit(8, rows=1), Digit(warps, rows=height)),
        (Digit(run, columns=1), Digit(height // 8, rows=8), Digit(columns // (4 * run), columns=4 * run)),
    )


def one_thread(columns: int) -> Lanes:
    return Lanes((), (Digit(columns, columns=1),))


def stacked_matrices(count: int, *, transposed: bool) -> Lanes:
    """What ldmatrix and stmatrix move: `count` matrices of 8 x 8, one below the other, a register each."""
    one = quads(8, 8, 2).transposed() if transposed else quads(8, 8, 2)
    return Lanes(one.by_thread, (*one.by_element, Digit(count, rows=8)))

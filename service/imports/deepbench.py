"""DeepBench's table of packed, column-major BLAS calls. It records no type."""

from collections.abc import Iterator

from gemmsmith.models.rows import Fields, LeftOut, Row
from gemmsmith.service.imports.blas import BlasMatrix, gemm
from gemmsmith.service.imports.table import Cells, Table
from gemmsmith.tuner.errors import InvalidInput

COLUMNS = {"m", "n", "k", "a_t", "b_t"}
_TRANSPOSED = dict.fromkeys(("true", "yes", "1", "t"), True) | dict.fromkeys(("false", "no", "0", "n"), False)


def read(table: Table) -> Iterator[Row | LeftOut]:
    def convert(cells: Cells) -> Fields:
        m, n, k = (table.integer(cells, column) for column in "mnk")
        return gemm(m, n, k, _matrix(cells, "a_t"), _matrix(cells, "b_t"), BlasMatrix("col"))

    return table.rows(convert)


def _matrix(cells: Cells, column: str) -> BlasMatrix:
    if (transposed := _TRANSPOSED.get(cells[column].lower())) is None:
        raise InvalidInput(column, f"should be true or false, not {cells[column]!r}")
    return BlasMatrix("col").transposed(transposed)

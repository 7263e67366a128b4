"""The CSV of CUTLASS's profiler: a row for each kernel on each problem, with packed operands."""

import re
from collections.abc import Iterator
from dataclasses import replace

from gemmsmith.models.rows import Fields, LeftOut, Row
from gemmsmith.service.imports.blas import BlasMatrix, gemm
from gemmsmith.service.imports.table import Cells, Table
from gemmsmith.tuner.errors import InvalidInput

COLUMNS = {"operationkind", "m", "n", "k", "a", "b", "c"}
_TYPES = {"fe4m3": "e4m3", "fe5m2": "e5m2"}


def read(table: Table) -> Iterator[Row | LeftOut]:
    def convert(cells: Cells) -> Fields:
        for column in ("operationkind", "gemm_kind"):
            if (kind := cells.get(column, "gemm")).lower() not in ("gemm", "universal"):
                raise InvalidInput(column, f"{kind!r} is not a plain GEMM")
        m, n, k = (table.integer(cells, column) for column in "mnk")
        batch = table.integer(cells, "batch_count") if cells.get("batch_count") else 1
        d = _matrix(cells, "d" if cells.get("d") else "c")
        add_c = not re.fullmatch(r"[0.,]*", cells.get("beta", ""))
        if add_c and _matrix(cells, "c") != d:
            raise InvalidInput("C", "should have the type and layout of D")
        d = replace(d, dtype="f32") if d.dtype == "tf32" else d
        fields = gemm(m, n, k, _matrix(cells, "a"), _matrix(cells, "b"), d, batch)
        return fields | {"add_c": add_c, "accumulate": "fast" if cells.get("accum") == "f16" else "exact"}

    return table.rows(convert)


def _matrix(cells: Cells, column: str) -> BlasMatrix:
    dtype, _, layout = cells[column].lower().partition(":")
    if layout not in ("row", "column"):
        raise InvalidInput(column.upper(), f"should be a type with :row or :column, not {cells[column]!r}")
    return BlasMatrix("row" if layout == "row" else "col", _TYPES.get(dtype, dtype))

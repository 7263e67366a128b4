"""AITER's tables, tuned or untuned: row-major linear layers. A file's name, not its columns, often holds the type."""

from collections.abc import Iterator

from gemmsmith.models.rows import Fields, LeftOut, Row
from gemmsmith.service.imports.table import REMARKS, Cells, Table
from gemmsmith.tuner.errors import InvalidInput

_SHARED = {"", "m", "n", "k", "bias", "dtype", *REMARKS}  # with workload CSV
_OWN = {"b", "outdtype", "q_dtype_w", "scaleab", "bpreshuffle", "gfx", "cu_num"}
_RESULTS = {"kernelid", "kernelname", "libtype", "solidx", "soltimes", "splitk", "us", "tflops", "bw"}
_RESULTS |= {"errratio", "err_ratio"}


def recognises(table: Table) -> bool:
    """Any other column might change the GEMM, so it is left for the workload CSV's reader to refuse."""
    columns = set(table.columns)
    return "m" in columns and bool(columns & (_OWN | {"kernelname"})) and columns <= _SHARED | _OWN | _RESULTS


def read(table: Table) -> Iterator[Row | LeftOut]:
    def convert(cells: Cells) -> Fields:
        fields: Fields = {column: table.integer(cells, column) for column in "mnk"}
        fields |= {"bias": _flag(cells, "bias"), "dtype": cells.get("dtype"), "out_dtype": cells.get("outdtype")}
        if "b" in cells:
            fields["batch"] = table.integer(cells, "b")
        if _flag(cells, "scaleab"):
            fields["scale"] = "tensor"
        if "q_dtype_w" in cells:  # its a8w8 kernels, which have a scale for each row of A and column of B
            if not cells["q_dtype_w"]:
                raise InvalidInput("q_dtype_w", "is empty")
            fields |= {"dtype": cells["q_dtype_w"], "scale": "row"}
        return fields

    return table.rows(convert)


def _flag(cells: Cells, column: str) -> bool:
    if (text := cells.get(column, "")).lower() not in ("true", "1", "false", "0", ""):
        raise InvalidInput(column, f"should be True or False, not {text!r}")
    return text.lower() in ("true", "1")

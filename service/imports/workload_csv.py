"""Workload CSV: a column for each field, and a row for each workload."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from itertools import pairwise

from gemmsmith.models.rows import Fields, LeftOut, Row
from gemmsmith.service.imports.table import REMARKS, Cells, Table
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.fields import FIELDS
from gemmsmith.tuner.workload.spec import Spec

# A spreadsheet would run a name that starts like a formula, and # starts a comment: both get an apostrophe.
_FORMULA = r"(?='*[=+@#-])"
_STATEMENT = re.compile(r"\w+\s*(\[\s*m\b.*=|:\s*\w+\d$)")  # an output or a type, without which the rest is still valid
_SYNONYMS = dict.fromkeys(("b", "bs", "batch_size", "batch_count"), "batch")


def read(table: Table) -> Iterator[Row | LeftOut]:
    for column in table.columns:
        if column and column not in FIELDS and column not in REMARKS:
            close = get_close_matches(_SYNONYMS.get(column, column), FIELDS, n=1)
            renamed = f"name it notes if it changes no GEMM, or else one of {', '.join(FIELDS)}"
            remedy = f"did you mean {close[0]}?" if close else renamed
            problem = f"the column {column!r} is not a workload field"
            raise InvalidInput("file", f"line {table.header_line}: {problem}; {remedy}")

    def convert(cells: Cells) -> Fields:
        for column, following in pairwise(cells):
            if column == "epilogue" and table.delimiter == ";" and cells[column] and _STATEMENT.match(cells[following]):
                raise InvalidInput(column, f"seems to go on under {following}; quote a cell that holds ';'")
        name = re.sub(f"^'{_FORMULA}", "", cells.pop("name", ""))
        if re.fullmatch(r"(grand |sub)?totals?:?", name.lower()):
            raise InvalidInput("name", f"{name!r} looks like a row of sums; remove the row, or rename it")
        fields = (column for column in cells if column in FIELDS)
        return {field: table.number(field, cells[field], may_list=field == "m") for field in fields} | {"name": name}

    return table.rows(convert)


def write(specs: Sequence[Spec]) -> str:
    """Has only the columns that some workload needs, and reads back as the same specs."""
    rows = [row | {"name": re.sub(f"^{_FORMULA}", "'", row["name"])} for row in flat(specs)]
    used = {key for row in rows for key in row}
    text = io.StringIO()
    writer = csv.DictWriter(text, [field for field in FIELDS if field in used], lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: "true" if value is True else value for key, value in row.items()} for row in rows)
    return text.getvalue()


def flat(specs: Sequence[Spec]) -> list[Fields]:
    """A row for each name and M. It always states its input types, and otherwise leaves out defaults."""
    rows = []
    for spec in specs:
        for workload in spec.workloads:
            fields = workload.fields() | {"name": spec.name, "a_dtype": workload.a_dtype, "b_dtype": workload.b_dtype}
            if workload.a_dtype == workload.b_dtype:
                fields["dtype"] = fields.pop("a_dtype")
                del fields["b_dtype"]
            rows.append({field: fields[field] for field in FIELDS if field in fields})
    return rows

"""A CSV file as people and spreadsheets save it."""

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice, zip_longest

from gemmsmith.models.rows import Fields, LeftOut, Row, attempt
from gemmsmith.tuner.errors import InvalidInput

Cells = dict[str, str]

REMARKS = {"comment", "comments", "description", "note", "notes", "remark", "remarks"}

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_MAX_COLUMNS = 500
_LINE = re.compile(r".*\n|.+")  # StringIO would copy the text, at four bytes a character
_EPILOGUE = "epilogue"
_CODE = re.compile(r"[=()\[\]#]")
_ERROR_CELL = re.compile(r"#+#|#N/?[AVD]|#[^\sa-z]+[!?]")


@dataclass(frozen=True)
class Table:
    columns: list[str]
    delimiter: str
    header_line: int
    body: str

    @classmethod
    def find(cls, text: str) -> "Table | None":
        """The header is the first line that names the columns n and k. What lies above it is a title."""
        for number, match in enumerate(islice(_LINE.finditer(text), _HEADER_WITHIN_LINES), 1):
            for delimiter in _DELIMITERS:
                cells = match[0].rstrip(f"{delimiter} \n").split(delimiter, _MAX_COLUMNS)[:_MAX_COLUMNS]
                columns = list(map(_column, cells))
                if {"n", "k"} <= set(columns):
                    return cls(columns, delimiter, number, text[match.end() :])
        return None

    def rows(self, convert: Callable[[Cells], Fields]) -> Iterator[Row | LeftOut]:
        """Passes over blank rows, comments and repeats of the header."""
        named = [column for column in self.columns if column]
        if len(set(named)) < len(named):
            repeated = next(column for column in named if named.count(column) > 1)
            raise InvalidInput("file", f"line {self.header_line}: the column {repeated} appears twice; remove one")
        lines = (match[0] for match in _LINE.finditer(self.body))
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)

        @lru_cache(1024)  # a log has the same few rows many times
        def converted(*raw: str) -> Row | LeftOut | None:
            cells = [cell.strip() for cell in raw]
            filled = [cell for cell in cells if cell]
            if filled and not self._is_comment(cells) and [_column(cell) for cell in filled] != named:
                return attempt(0, partial(self._convert, convert), cells)
            return None

        line = self.header_line + 1
        try:
            for raw in reader:
                if any(raw[_MAX_COLUMNS:]):
                    raise InvalidInput("file", f"line {line}: has more than the limit of {_MAX_COLUMNS} columns")
                if row := converted(*raw[:_MAX_COLUMNS]):
                    yield Row(line, row.fields) if isinstance(row, Row) else LeftOut(line, row.reason)
                line = self.header_line + reader.line_num + 1
        except csv.Error as error:
            raise InvalidInput("file", f"line {line}: {error}; is a quote left open?") from None

    def _is_comment(self, cells: list[str]) -> bool:
        """Also a row that is commented out, but not a spreadsheet's error, a label such as #1, or an open quote."""
        first, *others = (cell for cell in cells if cell)
        opens_an_epilogue = self.columns[0] == _EPILOGUE and "\n" in cells[0]
        if not first.startswith("#") or opens_an_epilogue or self._swallows_lines(cells):
            return False
        label = first[1:2].isdigit() and self.columns[0] in ("", "name")
        return not others or (first == cells[0] and not label and not _ERROR_CELL.fullmatch(first))

    def _swallows_lines(self, cells: list[str]) -> bool:
        """Only a remark or an epilogue may run over several lines, and then none of them may look like a row."""
        broken = [(column, cell) for column, cell in zip_longest(self.columns, cells, fillvalue="") if "\n" in cell]
        later = ((column, line) for column, cell in broken for line in cell.split("\n")[1:])
        lines = (
            line.split(self.delimiter) for column, line in later if not (column == _EPILOGUE and _CODE.search(line))
        )
        like_rows = (sum(part.strip(' "')[:1].isdigit() for part in line) >= 2 and len(line) >= 3 for line in lines)
        return any(column not in (*REMARKS, _EPILOGUE) for column, _ in broken) or any(like_rows)

    def _convert(self, convert: Callable[[Cells], Fields], cells: list[str]) -> Fields:
        pairs = list(zip_longest(self.columns, cells, fillvalue=""))
        if self._swallows_lines(cells):
            raise InvalidInput("row", "has a cell that runs over several lines; is a quote left open?")
        # A first column with no heading is a data frame's index.
        if stray := [cell for column, cell in pairs[1:] if cell and not column]:
            raise InvalidInput("row", f"has {stray[0]!r} under no heading; quote a cell that holds {self.delimiter!r}")
        return convert({column: cell for column, cell in pairs if column})

    def number(self, column: str, cell: str, *, may_list: bool = False) -> str:
        """Undoes a spreadsheet's formatting of a whole number, unless it reads two ways. Other text is kept."""
        if whole := re.fullmatch(r"(\d+)[.,](0{1,2}|0{4,})|(\d{4,})[.,]000", cell):
            return whole[1] or whole[3]
        if scientific := re.fullmatch(r"(\d)[.,]?(\d*)[eE]\+?(\d\d?)", cell):
            digits, length = scientific[1] + scientific[2], int(scientific[3]) + 1
            if len(digits) < length or digits[length:].strip("0"):
                raise InvalidInput(column, f"{cell!r} may be rounded; write it with digits alone")
            return digits[:length]
        if not (grouped := re.fullmatch(r"\d{1,3}([.,'\u2019\s])\d{3}(\1\d{3})*", cell)):
            return cell
        separator, digits = grouped[1], cell.replace(grouped[1], "")
        if separator == "," and may_list and ",0" not in cell:
            listed = cell.replace(",", ", ")
            raise InvalidInput(column, f"{cell!r} may be one number or several; write {digits} or {listed!r}")
        if separator in ".," and separator != self.delimiter and not grouped[2]:
            raise InvalidInput(column, f"{cell!r} may have decimals or thousands; write it with digits alone")
        return digits

    def integer(self, cells: Cells, column: str) -> int:
        text = self.number(column, cells[column])
        if not re.fullmatch(r"\d{1,18}", text):
            raise InvalidInput(column, f"should be a whole number, not {text!r}")
        return int(text)


def _column(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.strip().strip("\"'#").strip().lower())

"""From the rows of any format to specs: the options applied, repeats merged, and the rest left out."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from gemmsmith.models.rows import Item, LeftOut, Note, Row, whole
from gemmsmith.service.errors import encodable
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.spec import MAX_VALUES_OF_M, Spec, merge

MAX_WORKLOADS = 20_000
MAX_REPEATS = 1000

_CROWDED = Note(f"where a function has more than {MAX_VALUES_OF_M} values of M, they became a range")


def gathered(items: Iterable[Item], overrides: Mapping[str, Any]) -> list[Item]:
    """Counts the workloads as they come, so that a huge file is refused before any is checked.

    It holds one row of each function, whatever the size of the file. One with too many values of M gets their range.
    """
    firsts: dict[str, Item] = {}
    lines: dict[str, dict[int, int]] = defaultdict(dict)  # of each function: where each of its values of M first is
    repeats: list[tuple[str, Row]] = []  # only so that their lines are named, if they are left out
    for item in items:
        if isinstance(item, Row):
            item = _overridden(item, overrides)
            m = whole(item.fields.get("m"))
            function = repr(item.fields | {"m": ...} if m else item.fields)
            if m in lines[function] and len(repeats) < MAX_REPEATS:
                repeats.append((function, item))
            lines[function].setdefault(m, item.line)
        else:
            function = repr(item)
        firsts.setdefault(function, item)
        _check_count(len(firsts))
    ranges = {function: f"{min(ms)}..{max(ms)}" for function, ms in lines.items() if len(ms) > MAX_VALUES_OF_M}
    _check_count(sum(len(ms) for function, ms in lines.items() if function not in ranges))
    found: list[Item] = []
    for function, first in firsts.items():
        if isinstance(first, Row) and function in ranges:
            found.append(_overridden(first, {"m": ranges[function]}))
        elif isinstance(first, Row) and len(lines[function]) > 1:
            found += (_overridden(first, {"m": m})._replace(line=line) for m, line in lines[function].items())
        else:
            found.append(first)
    return [*found, *(row for function, row in repeats if function not in ranges), *[_CROWDED] * bool(ranges)]


def specs_of(items: list[Item], options: Collection[str]) -> tuple[list[Spec], list[LeftOut], list[str]]:
    """With the rows left out, and the notes. A fault of one of the `options` is raised if it leaves no row."""
    checked = _checked(item for item in items if isinstance(item, Row))
    specs = merge(entry for entry in checked.values() if isinstance(entry, Spec))
    problems = (entry for entry in checked.values() if isinstance(entry, InvalidInput) and entry.field in options)
    if not specs and (problem := next(problems, None)):
        raise problem
    left_out, notes, typed = [], [], set()
    for item in items:
        if isinstance(item, Note):
            notes.append(item)
        elif isinstance(item, LeftOut):
            left_out.append(item)
        elif isinstance(error := checked[repr(item.fields)], InvalidInput):
            left_out.append(LeftOut(item.line, item.why(error, of_option=error.field in options)))
            _check_count(len(left_out))
        else:
            typed.add(bool(item.fields.get("dtype") or item.fields.get("a_dtype")))
    if False in typed:
        where = "some rows name" if True in typed else "the file names"
        notes.append(Note(f"{where} no type, so f16 is assumed; --dtype sets it"))
    if (tunable := [spec.thinned() for spec in specs]) != specs:
        notes.append(_CROWDED)
    reasons = (LeftOut(row.line, encodable(row.reason)) for row in sorted(left_out, key=lambda row: row.line))
    return tunable, list(dict.fromkeys(reasons)), list(dict.fromkeys(map(encodable, notes)))


def _checked(rows: Iterable[Row]) -> dict[str, Spec | InvalidInput]:
    """By the `repr` of their fields, so that repeats are checked once."""
    checked: dict[str, Spec | InvalidInput] = {}
    first_of_name: dict[str, Spec] = {}
    count = 0
    for row in rows:
        if (key := repr(row.fields)) in checked:
            continue
        try:
            checked[key] = spec = Spec.parse(row.fields)
            merge([first_of_name.setdefault(spec.name, spec), spec])  # refuses a namesake that differs in more than M
        except InvalidInput as error:
            checked[key] = error
        else:
            count += len(spec.workloads)
            _check_count(count)
    return checked


def _overridden(row: Row, given: Mapping[str, Any]) -> Row:
    """`dtype` replaces both input types, and an output type that only follows them."""
    own = row.fields
    if "dtype" in given:
        follows = own.get("out_dtype") == (own.get("a_dtype") or own.get("dtype"))
        own = own | {"a_dtype": None, "b_dtype": None} | ({"out_dtype": None} if follows else {})
    return row._replace(fields=own | dict(given)) if given else row


def _check_count(count: int) -> None:
    if count > MAX_WORKLOADS:
        raise InvalidInput("file", f"has more than the limit of {MAX_WORKLOADS:,} workloads; divide it")

"""From a file in any supported format to specs, and the rows left out."""

import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from gemmsmith.service.imports import cublaslt, cutlass, deepbench, huggingface, tunableop, workload_csv, workload_json
from gemmsmith.service.imports.rows import Fields, LeftOut, Options, Row
from gemmsmith.service.imports.table import Table
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.spec import Spec, merge

MAX_WORKLOADS = 20_000

Format = Literal["csv", "json", "huggingface", "tunableop", "cutlass", "deepbench", "cublaslt"]


@dataclass(frozen=True)
class Imported:
    format: Format
    specs: list[Spec]  # one for each name, in the order of the file
    left_out: list[LeftOut]
    counts: Mapping[str, int] = field(default_factory=dict)  # of a model: each name's calls in one pass


def read_file(data: bytes, options: Options) -> Imported:
    """Tells the format by the content. Raises InvalidInput for a fault of the whole file, or of the options."""
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise InvalidInput("file", "is not UTF-8 text; save it as UTF-8 (in a spreadsheet, as CSV UTF-8)") from None
    given = {key: value for key, value in options.fields.items() if value not in (None, "")}
    kind, rows = _rows(text, replace(options, fields=given))
    if kind != "huggingface" and (options.tp != 1 or options.fuse):
        raise InvalidInput("fuse" if options.fuse else "tp", "applies only to a model's config.json")
    specs, left_out = _specs(_distinct(rows), given)
    if not specs and not left_out:
        raise InvalidInput("file", "has no workloads")
    return Imported(kind, specs, left_out)


def _rows(text: str, options: Options) -> tuple[Format, Iterable[Row | LeftOut]]:
    if workload_json.recognises(text):
        values = workload_json.parse(text)
        if len(values) == 1 and huggingface.recognises(values[0]):
            return "huggingface", huggingface.read(values[0], options)
        return "json", workload_json.read(values)
    if table := Table.find(text):
        if cutlass.COLUMNS.issubset(table.columns):
            return "cutlass", cutlass.read(table)
        if deepbench.COLUMNS.issubset(table.columns):
            return "deepbench", deepbench.read(table)
        return "csv", workload_csv.read(table)
    if cublaslt.recognises(text):
        return "cublaslt", cublaslt.read(text)
    if tunableop.recognises(text):
        return "tunableop", tunableop.read(text)
    workload_json.check_preamble(text)
    expected = "a CSV with a header such as m,n,k, workload JSON, a config.json, a TunableOp file or a cuBLASLt log"
    raise InvalidInput("file", f"{'is in no known format' if text.strip() else 'is empty'}; it should be {expected}")


def _distinct(rows: Iterable[Row | LeftOut]) -> list[tuple[str, Row | LeftOut]]:
    """Each row with a key that its repeats share. Counting before checking refuses a huge file quickly."""
    keyed, keys = [], set()
    for row in rows:
        keys.add(key := repr(row.fields if isinstance(row, Row) else row))
        _check_count(len(keys))
        keyed.append((key, row))
    return keyed


def _specs(rows: list[tuple[str, Row | LeftOut]], given: Mapping[str, Any]) -> tuple[list[Spec], list[LeftOut]]:
    specs, left_out, count = [], [], 0
    first_of_name: dict[str, Spec] = {}
    problems: dict[str, InvalidInput | None] = {}
    for key, row in rows:
        if isinstance(row, LeftOut):
            left_out.append(row)
            continue
        if key not in problems:
            try:
                spec = Spec.parse(_overridden(row.fields, given))
                merge([first_of_name.setdefault(spec.name, spec), spec])
            except InvalidInput as error:
                problems[key] = error
            else:
                problems[key] = None
                specs.append(spec)
                count += len(spec.workloads)
                _check_count(count)
        if problem := problems[key]:
            left_out.append(LeftOut(row.line, str(problem)))
            _check_count(len(left_out))
    if not specs and (option := next((each for each in problems.values() if each and each.field in given), None)):
        raise option
    return merge(specs), list(dict.fromkeys(left_out))


def _overridden(own: Fields, given: Mapping[str, Any]) -> Fields:
    """`dtype` replaces both input types, and an output type that only follows them."""
    if "dtype" in given:
        follows = own.get("out_dtype") == (own.get("a_dtype") or own.get("dtype"))
        own = own | {"a_dtype": None, "b_dtype": None} | ({"out_dtype": None} if follows else {})
    return own | dict(given)


def _check_count(count: int) -> None:
    if count > MAX_WORKLOADS:
        raise InvalidInput("file", f"has more than the limit of {MAX_WORKLOADS:,} workloads; divide it")

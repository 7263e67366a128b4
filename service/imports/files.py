"""From a file in any supported format to specs, and the rows left out."""

import io
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, Literal

from gemmsmith.service.imports import (
    aiter,
    cublaslt,
    cutlass,
    deepbench,
    folders,
    foreign,
    profiler,
    tunableop,
    workload_csv,
    workload_json,
)
from gemmsmith.service.imports.contents import MAX_BYTES, MAX_UPLOADED_BYTES, START, text_of
from gemmsmith.service.imports.models import config, reader, safetensors
from gemmsmith.service.imports.models.reader import Checkpoint
from gemmsmith.service.imports.models.types import TYPE_FIELDS
from gemmsmith.service.imports.rows import Fields, Item, LeftOut, Note, Options, Row, whole
from gemmsmith.service.imports.table import Table
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.spec import MAX_VALUES_OF_M, Spec, merge

MAX_WORKLOADS = 20_000

Format = Literal[
    "csv", "json", "huggingface", "safetensors", "profiler", "tunableop", "cutlass", "deepbench", "aiter", "cublaslt"
]
MODELS = ("huggingface", "safetensors")

_CROWDED = f"where a function has more than {MAX_VALUES_OF_M} values of M, they became a range"


@dataclass(frozen=True)
class Imported:
    format: Format
    specs: list[Spec]  # one for each name, in the order of the file
    left_out: list[LeftOut]
    counts: Mapping[str, int] = field(default_factory=dict)  # of a model: each name's calls in one pass
    notes: list[str] = field(default_factory=list)

    @property
    def reasons(self) -> list[str]:
        """For each row left out. A model's have no line to speak of."""
        return [row.reason if self.format in MODELS else str(row) for row in self.left_out]


def read_file(data: bytes, options: Options) -> Imported:
    """Tells the format by the content. Raises InvalidInput for a fault of the whole file, or of the options."""
    return read_stream(io.BytesIO(data), options, limit=MAX_UPLOADED_BYTES)


def read_path(path: Path, options: Options) -> Imported:
    """Also reads a folder, and the files that belong beside a config or a safetensors file."""
    if path.is_dir():
        return _imported(folders.checkpoint_in(path), options)
    with path.open("rb") as file:
        if path.name.endswith(folders.INDEX):
            return _imported(folders.checkpoint_in(path.parent, path), options)
        return read_stream(file, options, path)


def read_stream(file: BinaryIO, options: Options, path: Path | None = None, limit: int = MAX_BYTES) -> Imported:
    if safetensors.recognises(start := file.read(START)):
        tensors = safetensors.header(file, start)
        checkpoint = folders.beside(path.with_name(folders.CONFIG), tensors) if path else Checkpoint(tensors=tensors)
        imported = _imported(checkpoint, options)
        if path and path.match("*-of-*.safetensors"):
            imported.notes.append("this is one shard of a checkpoint; give its folder for all the layers")
        return imported
    return _imported(_content(text_of(file, start, limit), path), options)


def _imported(content: Checkpoint | tuple[Format, Iterable[Item]], options: Options) -> Imported:
    given = {key: value for key, value in options.fields.items() if value not in (None, "")}
    if isinstance(content, Checkpoint):
        kind: Format = "huggingface" if content.tensors is None else "safetensors"
        items: Iterable[Item] = reader.read(content, replace(options, fields=given))
        overrides = {key: value for key, value in given.items() if key not in TYPE_FIELDS}
    else:
        options.check_unused()
        (kind, items), overrides = content, given
    rows, notes = _distinct(items)
    specs, left_out = _specs(rows, overrides, given)
    if not specs and not left_out:
        raise InvalidInput("file", "has no workloads")
    stated = [given, *(row.fields for _, row in rows if isinstance(row, Row))]
    if specs and not any(fields.get(name) for fields in stated for name in ("dtype", "a_dtype")):
        notes.append("the file names no type, so f16 is assumed; --dtype sets it")
    tunable = [spec.thinned() for spec in specs]
    counts = {row.fields["name"]: row.calls for _, row in rows if isinstance(row, Row) and row.calls}
    return Imported(kind, tunable, left_out, counts, list(dict.fromkeys(notes + [_CROWDED] * (tunable != specs))))


def _content(text: str, path: Path | None) -> Checkpoint | tuple[Format, Iterable[Item]]:
    if profiler.recognises(text):
        return "profiler", profiler.read(text)
    if workload_json.recognises(text):
        values = workload_json.parse(text)
        foreign.check_json(values[0])
        if len(values) == 1 and config.recognises(values[0]):
            return Checkpoint(values[0], folders.quantiser_beside(path) if path else None)
        return "json", workload_json.read(values)
    if table := Table.find(text):
        if cutlass.COLUMNS.issubset(table.columns):
            return "cutlass", cutlass.read(table)
        if deepbench.COLUMNS.issubset(table.columns):
            return "deepbench", deepbench.read(table)
        if aiter.recognises(table):
            return "aiter", aiter.read(table)
        return "csv", workload_csv.read(table)
    if cublaslt.recognises(text):
        return "cublaslt", cublaslt.read(text)
    if tunableop.recognises(text):
        return "tunableop", tunableop.read(text)
    workload_json.check_preamble(text)
    expected = "a CSV with a header such as m,n,k, workload JSON, a config.json, a safetensors file, a trace or a log"
    raise InvalidInput("file", f"{'is in no known format' if text.strip() else 'is empty'}; it should be {expected}")


def _distinct(items: Iterable[Item]) -> tuple[list[tuple[str, Row | LeftOut]], list[str]]:
    """Each row with a key that its repeats share, and the notes. Counting before checking refuses a huge file quickly.

    The rows of a function with too many values of M all get the range of those values.
    """
    rows: list[tuple[str, Row | LeftOut]] = []
    values: dict[str, set[int]] = defaultdict(set)
    notes = []
    for item in items:
        if isinstance(item, Note):
            notes.append(str(item))
            continue
        m = whole(item.fields.get("m")) if isinstance(item, Row) else 0
        function = repr(item if isinstance(item, LeftOut) else item.fields | {"m": ...} if m else item.fields)
        values[function].add(m)
        _check_count(len(values))
        rows.append((function, item))
    ranges = {function: f"{min(ms)}..{max(ms)}" for function, ms in values.items() if len(ms) > MAX_VALUES_OF_M}
    _check_count(sum(len(ms) for function, ms in values.items() if function not in ranges))
    for index, (function, row) in enumerate(rows):
        if isinstance(row, Row):
            fields = row.fields | {"m": ranges[function]} if function in ranges else row.fields
            rows[index] = repr(fields), row._replace(fields=fields)
    return rows, notes + [_CROWDED] * bool(ranges)


def _specs(
    rows: list[tuple[str, Row | LeftOut]], overrides: Mapping[str, Any], given: Mapping[str, Any]
) -> tuple[list[Spec], list[LeftOut]]:
    specs, left_out, count = [], [], 0
    first_of_name: dict[str, Spec] = {}
    problems: dict[str, InvalidInput | None] = {}
    for key, row in rows:
        if isinstance(row, LeftOut):
            left_out.append(row)
            continue
        if key not in problems:
            try:
                spec = Spec.parse(_overridden(row.fields, overrides))
                merge([first_of_name.setdefault(spec.name, spec), spec])
            except InvalidInput as error:
                problems[key] = error
            else:
                problems[key] = None
                specs.append(spec)
                count += len(spec.workloads)
                _check_count(count)
        if problem := problems[key]:
            left_out.append(LeftOut(row.line, row.why(problem, of_option=problem.field in given)))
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

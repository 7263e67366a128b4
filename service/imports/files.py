"""From a file in any supported format to specs, and the rows left out."""

import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, Literal

from gemmsmith.models import reader
from gemmsmith.models.description import Checkpoint
from gemmsmith.models.rows import Item, LeftOut, Options, Row
from gemmsmith.models.sources import config, safetensors
from gemmsmith.models.types import TYPE_FIELDS
from gemmsmith.service.imports import (
    aiter,
    cublaslt,
    cutlass,
    deepbench,
    flashinfer,
    folders,
    foreign,
    profiler,
    tunableop,
    workload_csv,
    workload_json,
)
from gemmsmith.service.imports.concurrency import reading_slot
from gemmsmith.service.imports.contents import MAX_BYTES, MAX_UPLOADED_BYTES, START, text_of
from gemmsmith.service.imports.specs import gathered, specs_of
from gemmsmith.service.imports.table import Table
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.spec import Spec

Format = Literal[
    "csv",
    "json",
    "huggingface",
    "safetensors",
    "profiler",
    "tunableop",
    "cutlass",
    "deepbench",
    "aiter",
    "cublaslt",
    "flashinfer",
]
MODELS = ("huggingface", "safetensors")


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


def read_file(data: bytes, options: Options, quantiser: bytes | None = None) -> Imported:
    """For an upload, in any format. Raises InvalidInput for a fault of the whole file, or of the options.

    `quantiser` is the file that `read_path` would find beside a config.
    """
    with reading_slot():
        if quantiser is None:
            return read_stream(io.BytesIO(data), options, limit=MAX_UPLOADED_BYTES)
        return _imported(_with_quantiser(io.BytesIO(data), io.BytesIO(quantiser)), options)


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


def _with_quantiser(file: BinaryIO, quantiser: BinaryIO) -> Checkpoint:
    if not isinstance(content := _content(text_of(file, file.read(START), MAX_UPLOADED_BYTES), None), Checkpoint):
        raise InvalidInput("quantiser", "goes only with a model's config.json")
    try:
        return replace(content, quantiser=folders.json_object(quantiser, MAX_UPLOADED_BYTES))
    except InvalidInput as error:
        raise InvalidInput("quantiser", error.problem) from None


def _imported(content: Checkpoint | tuple[Format, Iterable[Item]], options: Options) -> Imported:
    given = {key: value for key, value in options.fields.items() if value not in (None, "")}
    if isinstance(content, Checkpoint):
        kind: Format = "huggingface" if content.tensors is None else "safetensors"
        overrides = {key: value for key, value in given.items() if key not in TYPE_FIELDS}
        items = gathered(reader.read(content, replace(options, fields=given)), overrides)
    else:
        options.check_unused()
        kind, items = content[0], gathered(content[1], given)
        if kind == "flashinfer" and any(isinstance(row, Row) and "m" not in row.fields for row in items):
            raise InvalidInput("m", "the definition leaves M open; give some, such as --m 1,16,512 or --m 1..4096")
    specs, left_out, notes = specs_of(items, given)
    if not specs and not left_out:
        raise InvalidInput("file", "has no workloads")
    counts = {row.fields["name"]: row.calls for row in items if isinstance(row, Row) and row.calls}
    return Imported(kind, specs, left_out, counts, notes)


def _content(text: str, path: Path | None) -> Checkpoint | tuple[Format, Iterable[Item]]:
    if profiler.recognises(text):
        return "profiler", profiler.read(text)
    if workload_json.recognises(text):
        values = workload_json.parse(text)
        if definitions := flashinfer.definitions_in(values):
            return "flashinfer", flashinfer.read(definitions)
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

"""What the reader of every format takes and gives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from gemmsmith.tuner.errors import InvalidInput

Fields = dict[str, Any]
Source = TypeVar("Source")


@dataclass(frozen=True)
class Options:
    fields: Mapping[str, Any] = field(default_factory=dict)  # of a workload; they override the file's own
    tp: int = 1  # the GPUs that a model's layers are divided among
    fuse: bool = False  # q, k and v are one layer, and so are gate and up


class Row(NamedTuple):
    line: int
    fields: Fields


@dataclass(frozen=True)
class LeftOut:
    line: int
    reason: str

    def __str__(self) -> str:
        return f"line {self.line}: {self.reason}"


def attempt(line: int, convert: Callable[[Source], Fields], source: Source) -> Row | LeftOut:
    try:
        return Row(line, convert(source))
    except InvalidInput as error:
        return LeftOut(line, str(error))

"""What the reader of every format takes and gives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from gemmsmith.tuner.errors import InvalidInput

Fields = dict[str, Any]
Source = TypeVar("Source")

DEFAULT_M = "1..8192"  # the numbers of tokens that an engine is tuned for


@dataclass(frozen=True)
class Options:
    fields: Mapping[str, Any] = field(default_factory=dict)  # of a workload; they override the file's own
    tp: int = 1  # the GPUs that a model's layers are divided among
    fuse: bool = False  # q, k and v are one layer, and so are gate and up
    experts: bool = False  # a layer of experts is one workload
    ep: int | None = None  # the GPUs that the experts are divided among
    engine: str | None = None  # --for: the one whose functions are wanted

    @property
    def whole_experts(self) -> bool:
        return self.experts or self.ep is not None

    def check_unused(self) -> None:
        """For what is not a model."""
        for name in ("fuse", "tp", "ep", "experts", "engine"):
            if getattr(self, name) != getattr(Options, name):
                option = "for" if name == "engine" else name
                raise InvalidInput(option, "applies only to a model's config.json or checkpoint")


class Row(NamedTuple):
    line: int
    fields: Fields
    subject: str = ""  # what to call it if it is left out, where a line does not say
    refusal: str = ""  # why it is left out, if its fields are refused through no fault of the user's
    calls: int | None = None  # of a model's layer, in one pass

    def why(self, problem: InvalidInput, *, of_option: bool) -> str:
        if self.refusal and not of_option:
            return f"{self.refusal}. The cause is {problem}"
        return f"{self.subject}: {problem}" if self.subject else str(problem)


@dataclass(frozen=True)
class LeftOut:
    line: int
    reason: str

    def __str__(self) -> str:
        return f"line {self.line}: {self.reason}"


class Note(str):
    """What a user should know of a whole file, such as what had to be assumed."""


Item = Row | LeftOut | Note


def attempt(line: int, convert: Callable[[Source], Fields], source: Source) -> Row | LeftOut:
    try:
        return Row(line, convert(source))
    except InvalidInput as error:
        return LeftOut(line, str(error))


def whole(value: object) -> int:
    """A size that is yet to be checked, or 0 for anything else."""
    return int(str(value)) if str(value).isdecimal() and len(str(value)) < 10 else 0

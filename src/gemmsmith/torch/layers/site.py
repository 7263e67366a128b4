"""A site: a place in a model that one function serves. Finding, tuning, fusing and reporting know nothing else.

A module of gemmsmith's own, such as a quantised layer, offers its site through a method `gemmsmith_site(path)`.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch

from gemmsmith.models.layers import Module
from gemmsmith.torch.layers.comparison import Comparisons
from gemmsmith.torch.operators.policy import PLAIN, Policy, Race
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.tuner.runtime.function import Function
from gemmsmith.tuner.workload.fields import Workload


class Product:
    """One call in place of several layers, or of a layer and its activation. It is deep-copied with its model."""

    def activated(self, layers: Sequence[Module], x: Tensor) -> Tensor | None:
        """The result of a function that has an activation, with x's leading dimensions, or None. It may be traced."""
        raise NotImplementedError

    def parts(self, layers: Sequence[Module], x: Tensor, *, adapted: bool) -> Sequence[Tensor] | None:
        """Each layer's own result, which an adapter may be waiting for, or None to have each layer called."""
        raise NotImplementedError


class StockRace(NamedTuple):
    """How a site's function did against the stock module."""

    speedups: Mapping[Race, float] = {}  # in the spans that were raced
    obstacle: str = ""  # why others that needed a race got none

    @property
    def overruled(self) -> list[Race]:
        return [span for span, speedup in self.speedups.items() if (speedup < 1) != span.lost]


@dataclass(eq=False)
class Site:
    path: str
    module: Module
    weights: int  # how many numbers it multiplies by
    fields: dict[str, Any] = field(default_factory=dict)  # of its workload, but for M
    obstacle: str | None = None  # why no kernel can stand in for it
    in_adapter: bool = False  # it is one of a PEFT adapter's small GEMMs
    race: StockRace = field(default_factory=StockRace, init=False)  # which comes before `install`

    policy: ClassVar[Policy] = PLAIN
    is_spare: ClassVar[bool] = False  # an ordinary pass calls a fusion in its place

    @cached_property
    def workload(self) -> Workload:
        return Workload.parse(self.fields | {"m": 1})

    @property
    def label(self) -> str:
        return label_of(self.path)

    @property
    def members(self) -> Sequence["Site"]:
        """The layers that it serves."""
        return (self,)

    def compare(self, comparisons: Comparisons) -> None:
        """Runs the module beside its workload, and sets `obstacle` if they differ."""

    def needs_race(self, span: Race) -> bool:
        """Whether the span's speedup over cuBLASLt leaves it open if the stock module is faster."""
        return False

    def rival(self) -> str:
        """Names what the stock module runs. Sites with the same function and rival are raced once."""
        raise NotImplementedError

    def speedup(self, key: str, x: Tensor, random: torch.Generator) -> float:
        """The stock module's time on this input, over that of the function. No hook is run."""
        raise NotImplementedError

    def install(self, function: Function) -> None:
        """Makes the module call the function, in place. A fusion that it is part of was made first."""
        raise NotImplementedError

    def remove(self) -> None:
        """Undoes any `install`. Every swap begins with it."""

    def fuses(self, members: Sequence["Site"]) -> bool:
        """Whether one call can serve these layers, of which this is the first. Their fields differ at most in n."""
        return False

    def fuse(self, members: Sequence["Site"], key: str) -> Product:
        """B is the members' side by side, in order. The key's function has any gate and activation."""
        raise NotImplementedError

    def unactivated(self, members: Sequence["Site"]) -> "Site | None":
        """What these need beside a fusion with their activation, for a hook or an adapter, if PyTorch cannot help."""
        return None


def label_of(path: str) -> str:
    """The end of a layer's path, which the same layer of every block shares."""
    return re.split(r"\.\d+\.", path)[-1].removesuffix(".base_layer") or "the model"

"""Which values of M a kernel takes from PyTorch.

A span's speedup is over tuned cuBLASLt, which is what a plain layer runs. A stock module has other code for a fused
site and for its experts, so a race with that code can overrule the span.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from gemmsmith.tuner.manifest.span import Span
from gemmsmith.tuner.runtime.function import Function, calls_of, spans_of

LARGE_M = 2048  # a kernel tuned for this fills the GPU with its largest tiles, and more rows only add waves


class Race(NamedTuple):
    """A span, or for a function with none, the values of M that one kernel serves."""

    arch: str
    min_m: int
    max_m: int
    speedup: float | None

    @classmethod
    def of(cls, span: Span) -> "Race":
        return cls(span.arch, span.min_m, span.max_m, span.speedup)

    @property
    def lost(self) -> bool:
        return self.speedup is not None and self.speedup < 1


@dataclass(frozen=True)
class Policy:
    takes_every_m: bool = False
    open_from: float = inf  # a last span that reaches this M also decides all above it
    overruled: frozenset[Race] = frozenset()  # the spans in which a race with the stock module ended the other way

    def accepts(self, race: Race) -> bool:
        return self.takes_every_m or race.lost == (race in self.overruled)

    def over(self, function: Function, overruled: Iterable[Race] = ()) -> "Policy":
        """A batch-invariant function takes every M, or a row's bits would depend on who multiplied it."""
        if self.takes_every_m or calls_of(function).workload.batch_invariant:
            return ALWAYS
        return replace(self, overruled=frozenset(overruled))

    def pays(self, function: Function, arch: str, m: int) -> bool:
        if self.takes_every_m:
            return True
        races = [race for race in races_of(function) if race.arch == arch]
        if m > races[-1].max_m >= self.open_from:
            return self.accepts(races[-1])
        return any(race.min_m <= m <= race.max_m and self.accepts(race) for race in races)

    def ever_pays(self, function: Function) -> bool:
        return any(map(self.accepts, races_of(function)))


PLAIN = Policy()
FUSED = Policy(open_from=LARGE_M)  # also of experts
ALWAYS = Policy(takes_every_m=True)  # where PyTorch cannot stand in


def races_of(function: Function) -> list[Race]:
    """By rising M on each architecture."""
    races = list(map(Race.of, spans_of(function)))
    reached = dict.fromkeys(archs_without_spans(function), 0)
    for kernel, max_m in calls_of(function).entries:
        if (arch := kernel.manifest.arch) in reached:
            races.append(Race(arch, reached[arch] + 1, max_m, kernel.manifest.speedup))
            reached[arch] = max_m
    return races


def archs_of(function: Function) -> set[str]:
    return {entry.kernel.manifest.arch for entry in calls_of(function).entries}


def archs_without_spans(function: Function) -> set[str]:
    """The architectures on which it lacks spans, as a draft does."""
    return archs_of(function) - {span.arch for span in spans_of(function)}

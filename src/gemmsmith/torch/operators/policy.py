"""Which values of M a kernel takes from PyTorch.

A span's speedup is over tuned cuBLASLt doing the same fused work. That is what a plain layer runs, but a stock model
takes several calls for a fused site, and many for its experts. There a kernel that lost narrowly still pays.
"""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from gemmsmith.tuner.runtime.function import Function, calls_of, spans_of

LARGE_M = 2048  # a kernel tuned for this fills the GPU with its largest tiles, and more rows only add waves


class Race(NamedTuple):
    """A span, or for a function with none, the values of M that one kernel serves."""

    arch: str
    min_m: int
    max_m: int
    speedup: float | None


@dataclass(frozen=True)
class Policy:
    floor: float  # the least speedup that pays
    open_from: float = inf  # a last span that reaches this M also decides all above it

    def accepts(self, race: Race) -> bool:
        return race.speedup is None or race.speedup >= self.floor

    def over(self, function: Function) -> "Policy":
        """A batch-invariant function takes every M, or a row's bits would depend on who multiplied it."""
        return ALWAYS if calls_of(function).workload.batch_invariant else self

    def pays(self, function: Function, arch: str, m: int) -> bool:
        if self.over(function) == ALWAYS:
            return True
        races = [race for race in races_of(function) if race.arch == arch]
        if m > races[-1].max_m >= self.open_from:
            return self.accepts(races[-1])
        return any(race.min_m <= m <= race.max_m and self.accepts(race) for race in races)

    def ever_pays(self, function: Function) -> bool:
        return any(map(self.accepts, races_of(function)))


PLAIN, FUSED, EXPERTS = Policy(1), Policy(0.92, LARGE_M), Policy(0.75, LARGE_M)
ALWAYS = Policy(0, 0)  # where PyTorch cannot stand in


def races_of(function: Function) -> list[Race]:
    """By rising M on each architecture."""
    races = [Race(span.arch, span.min_m, span.max_m, span.speedup) for span in spans_of(function)]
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

"""Races a function's kernels at the values of M that they were not tuned for, and finds which should serve each.

A tuned interval runs from one tuned M to the next. The values of `LADDER` cut it into smaller intervals, each of which
gets one kernel. Those are raced at both ends, because kernels and the baseline slow down in different steps as M grows.
If the tuned kernels do badly in an interval, another candidate of the search may serve it: a filler.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import pairwise, takewhile
from math import inf
from typing import NamedTuple

from gemmsmith.intrins.arch import parse_arch
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.manifest.span import Span, joined
from gemmsmith.tuner.measure.pace import affordable
from gemmsmith.tuner.measure.sandbox import ChildLost
from gemmsmith.tuner.measure.trial import Race
from gemmsmith.tuner.search.tuning import CLEAR_WIN, Tuner
from gemmsmith.tuner.space.cost import estimate_us
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.spec import LADDER

ROUNDS = 7
DECODE_ROWS = 16  # a function tuned for so few is swept from M = 1
HOPELESS = 1.5  # times the best estimate in an interval: not worth racing there
MOST_CANDIDATES = 4  # raced in one interval, beside the verified kernels
FAR_BEHIND = 1.1  # times another's time: a kernel gives up an interval even though it beats the baseline
CLEARLY = 1.03  # a smaller gain may be noise, and is not worth another kernel or another race


class Interval(NamedTuple):
    min_m: int
    max_m: int


@dataclass(frozen=True)
class TunedInterval:
    spans: list[Span]
    fillers: list[Kernel]  # verified, and new to the function
    switch: int  # the largest M for the lower tuned kernel, in a dispatch that has no fillers


@dataclass(frozen=True)
class _Timing:
    """A kernel's races in one interval, by rising M."""

    kernel: Kernel
    rows: tuple[int, ...]
    times_us: tuple[float, ...]
    baselines_us: tuple[float | None, ...]

    @property
    def speedups(self) -> list[float | None]:
        return [base and round(base / time, 4) for time, base in zip(self.times_us, self.baselines_us, strict=True)]

    @property
    def worst(self) -> float | None:
        return min(filter(None, self.speedups), default=None)

    @property
    def score(self) -> float:
        """Higher is better: the worst speedup or, with no baseline, the reciprocal of the total time."""
        return self.worst or 1 / sum(self.times_us)

    @property
    def at_top(self) -> "_Timing":
        return _Timing(self.kernel, self.rows[-1:], self.times_us[-1:], self.baselines_us[-1:])

    def should_replace(self, other: "_Timing") -> bool:
        """It takes less to replace a kernel that loses to the baseline."""
        lost = (other.worst or inf) < 1
        return self.score > other.score * (CLEARLY if lost else FAR_BEHIND)


def intervals_between(low: int | None, high: int, *, alone: bool = False) -> list[Interval]:
    """Between two tuned values of M, or below the first. `alone` says that the function has no other."""
    if low is None:
        low = 0 if high <= DECODE_ROWS else high // 2
    cuts = [] if alone and high > DECODE_ROWS else [m for m in LADDER if low < m < high]
    return [Interval(above + 1, up_to) for above, up_to in pairwise([low, *cuts, high])]


def _timings_of(kernels: list[Kernel], races: dict[int, Race]) -> list[_Timing]:
    rows = tuple(sorted(races))
    baselines = tuple(races[m].baseline_us for m in rows)
    return [
        _Timing(kernel, rows, tuple(races[m].times_us[index] for m in rows), baselines)
        for index, kernel in enumerate(kernels)
    ]


class MSweep:
    """The sweep over one function's values of M. Its calls belong inside `Tuner.working`."""

    def __init__(self, tuner: Tuner, workloads: Sequence[Workload]) -> None:
        """Takes the values of M that the function is tuned for."""
        self._tuner, self._arch, self._alone = tuner, parse_arch(tuner.gpu.arch), len(workloads) == 1
        self._workload_at = cache(lambda m: workloads[0].replace(m=m))
        self._verified: dict[str, Kernel] = {}
        self._candidates: list[Schedule] = []
        self._dropped: set[Schedule] = set()
        self._top_m: int  # of the present tuned interval
        self._twin_of: Kernel  # the neighbour with the better estimate in the present interval: see `Tuner.race`

    def tuned_interval(self, low: Kernel | None, high: Kernel, candidates: Iterable[Schedule] = ()) -> TunedInterval:
        """From just above the M of `low` to that of `high`, which always serves its own.

        `candidates` were compiled for this function before, and may become fillers.
        """
        neighbours, self._top_m = [low, high] if low else [high], high.manifest.workload.m
        self._verified |= {neighbour.manifest.id: neighbour for neighbour in neighbours}
        self._candidates = [] if self._alone and self._top_m > DECODE_ROWS else list(dict.fromkeys(candidates))
        known, first = len(self._verified), low.manifest.workload.m if low else None
        spans: list[Span] = []
        leads = []  # for each interval, whether `low` beat `high`
        for interval in intervals_between(first, self._top_m, alone=self._alone):
            timings = self._race_interval(interval, neighbours)
            spans += self._spans(interval, timings)
            scores = [next((t.score for t in timings if t.kernel is kernel), 0) for kernel in neighbours]
            leads.append((interval.max_m, CLEAR_WIN * scores[0] > scores[-1]))
        led = [max_m for max_m, _ in takewhile(lambda lead: lead[1], leads)]
        switch = min(max(led, default=first or 0), self._top_m - 1)
        return TunedInterval(joined(spans), list(self._verified.values())[known:], switch)

    def _race_interval(self, interval: Interval, neighbours: list[Kernel]) -> list[_Timing]:
        """Candidates run in the same races as the rest, since most of a race's cost is in preparing its M."""
        verified, candidates = self._worth_racing(interval, neighbours)
        if candidates:
            try:
                return self._time_all(interval, verified + candidates)
            except ChildLost:  # only a candidate is unverified
                self._drop(candidates)
        return self._time_all(interval, verified)

    def _worth_racing(self, interval: Interval, neighbours: list[Kernel]) -> tuple[list[Kernel], list[Kernel]]:
        """The verified kernels, and the candidates, whose estimates give them a chance in this interval."""

        @cache
        def cost(schedule: Schedule) -> float:
            return sum(self._estimate_us(schedule, m) for m in interval)

        costs = {kernel.manifest.id: cost(kernel.manifest.schedule) for kernel in self._verified.values()}
        ranked = sorted(self._verified.values(), key=lambda kernel: costs[kernel.manifest.id])
        limit = HOPELESS * min(costs.values())
        promising = [kernel for kernel in neighbours + ranked[:2] if costs[kernel.manifest.id] <= limit]
        self._twin_of = min(neighbours, key=lambda kernel: costs[kernel.manifest.id])
        own = [neighbour for neighbour in neighbours if neighbour.manifest.workload.m == interval.max_m]
        verified = {kernel.manifest.id: kernel for kernel in [*own, self._twin_of, *promising]}

        workload = self._workload_at(interval.max_m)
        taken = self._dropped | {kernel.manifest.schedule for kernel in self._verified.values()}
        untried = (schedule for schedule in self._candidates if schedule not in taken)
        legal = (schedule for schedule in untried if not Plan(workload, self._arch, schedule).fault())
        chosen = [schedule for schedule in sorted(legal, key=cost)[:MOST_CANDIDATES] if cost(schedule) <= limit]
        pack_format = neighbours[-1].manifest.pack_format
        compiled = self._tuner.compiled(workload, chosen)
        return list(verified.values()), [kernel for kernel in compiled if kernel.manifest.pack_format == pack_format]

    def _time_all(self, interval: Interval, kernels: list[Kernel]) -> list[_Timing]:
        races = {m: self._race(m, kernels) for m in sorted(set(interval), reverse=True)}  # max_m is prepared already
        at_ends = _timings_of(kernels, races)
        if m := self._weak_point(interval, self._best_verified(at_ends, self._own(interval, at_ends))):
            races[m] = self._race(m, kernels)
        return _timings_of(kernels, races)

    def _race(self, m: int, kernels: list[Kernel]) -> Race:
        """With a small kernel between launches, since a model has other kernels between its GEMMs."""
        workload = self._workload_at(m)
        rounds = affordable(ROUNDS, workload)
        return self._tuner.race(workload, kernels, rounds, self._twin_of, baseline=True, spacing="always")

    def _spans(self, interval: Interval, timings: list[_Timing]) -> Iterator[Span]:
        own = self._own(interval, timings)
        if not own:
            yield self._span(interval, self._choose(timings, None))
        elif interval.min_m == interval.max_m:
            yield self._span(interval, own)
        else:  # a tuned M keeps its own kernel and its own verdict, whatever happens below it
            below = self._span(interval, self._choose(timings, own))
            yield below.model_copy(update={"max_m": interval.max_m - 1})
            yield self._span(Interval(interval.max_m, interval.max_m), own.at_top)

    def _own(self, interval: Interval, timings: list[_Timing]) -> _Timing | None:
        """Of the kernel that was tuned for the interval's largest M, if one was."""
        return timings[0] if interval.max_m == self._top_m else None

    def _best_verified(self, timings: list[_Timing], own: _Timing | None) -> _Timing:
        """The kernel that was tuned for the interval keeps it, unless another is clearly better."""
        verified = (timing for timing in timings if timing.kernel.manifest.id in self._verified)
        best = max(verified, key=lambda timing: timing.score)
        return own if own and not best.should_replace(own) else best

    def _choose(self, timings: list[_Timing], own: _Timing | None) -> _Timing:
        """The best verified kernel, unless a clearly better candidate passes certification."""
        best = self._best_verified(timings, own)
        for candidate in sorted(timings, key=lambda timing: -timing.score):
            if candidate.kernel.manifest.id not in self._verified and candidate.should_replace(best):
                with suppress(ChildLost):
                    if filler := self._tuner.adopt(candidate.kernel):
                        self._verified[filler.manifest.id] = filler
                        return candidate
                self._drop([candidate.kernel])
        return best

    def _span(self, interval: Interval, timing: _Timing) -> Span:
        speedup = timing.worst
        if speedup and (m := self._weak_point(interval, timing)):
            (there,) = _timings_of([timing.kernel], {m: self._race(m, [timing.kernel])})
            speedup = min(speedup, there.worst or inf)
        return Span(arch=self._arch.name, **interval._asdict(), kernel_id=timing.kernel.manifest.id, speedup=speedup)

    def _weak_point(self, interval: Interval, timing: _Timing) -> int | None:
        """An M inside the interval at which a winning kernel starts another wave, and may be clearly worse off."""
        schedule, (first, last) = timing.kernel.manifest.schedule, interval
        times, (low_us, high_us) = timing.times_us, (timing.baselines_us[0], timing.baselines_us[-1])
        if not (low_us and high_us) or timing.score < 1:
            return None
        scale = times[-1] / self._estimate_us(schedule, last)

        def expected(m: int) -> float:
            baseline_us = low_us + (high_us - low_us) * (m - first) / (last - first)
            return baseline_us / min(times[-1], scale * self._estimate_us(schedule, m))

        step = Plan(self._workload_at(last), self._arch, schedule).main.least_rows * schedule.cluster_m
        starts = range((first - 1) // step * step + step + 1, last, step * max(1, (last - first) // step // 32))
        weakest = min(starts, key=expected, default=first)
        return weakest if weakest not in timing.rows and expected(weakest) * CLEARLY < timing.score else None

    def _drop(self, candidates: list[Kernel]) -> None:
        self._dropped.update(candidate.manifest.schedule for candidate in candidates)

    def _estimate_us(self, schedule: Schedule, m: int) -> float:
        return estimate_us(Plan(self._workload_at(m), self._arch, schedule), self._tuner.gpu.multiprocessors)

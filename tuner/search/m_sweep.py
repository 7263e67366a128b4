"""Races a function's kernels at the values of M that they were not tuned for, and finds which should serve each.

A tuned interval runs from one tuned M to the next. The values of `LADDER` cut it into smaller intervals, each of which
gets one kernel. Kernels and the baseline slow down in different steps as M grows, so an interval is raced at its
largest M, and then at its best kernel's weak points: the values of M at which that is likeliest to fall behind.
If the tuned kernels do badly in an interval, another candidate of the search may serve it: a filler.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import pairwise, takewhile
from math import inf
from typing import NamedTuple

import numpy as np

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
from gemmsmith.tuner.workload.operand import round_up
from gemmsmith.tuner.workload.spec import LADDER

ROUNDS = 7
DECODE_ROWS = 16  # a function tuned for so few is swept from M = 1
HOPELESS = 1.5  # times the best estimate in an interval: not worth racing there
MOST_CANDIDATES = 4  # raced in one interval, beside the verified kernels
MOST_RACES = 5  # in one interval
MOST_ESTIMATES = 32  # in the search for a kernel's weak point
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


class MSweep:
    """The sweep over one function's values of M. Its calls belong inside `Tuner.working`."""

    def __init__(self, tuner: Tuner, workloads: Sequence[Workload]) -> None:
        """Takes the values of M that the function is tuned for."""
        self._tuner, self._arch, self._alone = tuner, parse_arch(tuner.gpu.arch), len(workloads) == 1
        self._workload_at = cache(lambda m: workloads[0].replace(m=m))
        self._estimate_us = cache(self._estimate_afresh)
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
            timings, chosen = self._race_interval(interval, neighbours)
            spans += self._spans(interval, chosen, self._own(interval, timings))
            scores = [next((t.score for t in timings if t.kernel is kernel), 0) for kernel in neighbours]
            leads.append((interval.max_m, CLEAR_WIN * scores[0] > scores[-1]))
        led = [max_m for max_m, _ in takewhile(lambda lead: lead[1], leads)]
        switch = min(max(led, default=first or 0), self._top_m - 1)
        return TunedInterval(joined(spans), list(self._verified.values())[known:], switch)

    def _race_interval(self, interval: Interval, neighbours: list[Kernel]) -> tuple[list[_Timing], _Timing]:
        """Candidates run in the same races as the rest, since most of a race's cost is in preparing its M."""
        verified, candidates = self._worth_racing(interval, neighbours)
        if candidates and interval.min_m < self._top_m:  # a tuned M keeps its own kernel
            try:
                return self._choose(interval, verified + candidates)
            except ChildLost:  # only a candidate is unverified
                self._drop(candidates)
        return self._choose(interval, verified)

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

    def _choose(self, interval: Interval, kernels: list[Kernel]) -> tuple[list[_Timing], _Timing]:
        """Every kernel's timing, and that of the one to serve. A race at the best one's weak point may unseat it."""
        races = {interval.max_m: self._race(interval.max_m, kernels)}  # first, since a tuned M is prepared already
        while True:
            timings = self._timings(kernels, races)
            best = self._best(timings, self._own(interval, timings))
            if len(races) < MOST_RACES and (m := self._weak_point(interval, best)):
                races[m] = self._race(m, kernels)
            elif best.kernel.manifest.id in self._verified:
                return timings, best
            elif filler := self._adopt(best.kernel):
                measured = [filler if kernel is best.kernel else kernel for kernel in kernels]
                return timings, self._timings(measured, races)[timings.index(best)]

    def _race(self, m: int, kernels: list[Kernel]) -> Race:
        """With a small kernel between launches, since a model has other kernels between its GEMMs."""
        workload = self._workload_at(m)
        rounds = affordable(ROUNDS, workload)
        return self._tuner.race(
            workload, kernels, rounds, self._twin_of, baseline=True, spacing="always", watched=False
        )

    def _timings(self, kernels: list[Kernel], races: dict[int, Race]) -> list[_Timing]:
        rows = tuple(sorted(races))
        baselines = tuple(self._baseline_us(m, kernels, races[m]) for m in rows)
        return [
            _Timing(kernel, rows, tuple(races[m].times_us[index] for m in rows), baselines)
            for index, kernel in enumerate(kernels)
        ]

    def _baseline_us(self, m: int, kernels: list[Kernel], race: Race) -> float | None:
        """Lowered until no kernel that was made for this M does better than in the longer race of its manifest.

        If a short race flattered that kernel, it flattered the others too.
        """
        limits = (
            time_us * manifest.speedup
            for manifest, time_us in zip((kernel.manifest for kernel in kernels), race.times_us, strict=True)
            if manifest.speedup and (manifest.workload.m, manifest.gpu) == (m, self._tuner.gpu.name)
        )
        return race.baseline_us and min([race.baseline_us, *limits])

    def _spans(self, interval: Interval, chosen: _Timing, own: _Timing | None) -> Iterator[Span]:
        """A tuned M keeps its own kernel and its own verdict, whatever happens below it."""
        if not own:
            yield self._span(interval, chosen)
            return
        if interval.min_m < interval.max_m:
            yield self._span(Interval(interval.min_m, interval.max_m - 1), chosen)
        yield self._span(Interval(interval.max_m, interval.max_m), own.at_top)

    def _span(self, interval: Interval, timing: _Timing) -> Span:
        kernel_id = timing.kernel.manifest.id
        return Span(arch=self._arch.name, **interval._asdict(), kernel_id=kernel_id, speedup=timing.worst)

    def _own(self, interval: Interval, timings: list[_Timing]) -> _Timing | None:
        """Of the kernel that was tuned for the interval's largest M, if one was."""
        return timings[0] if interval.max_m == self._top_m else None

    def _best(self, timings: list[_Timing], own: _Timing | None) -> _Timing:
        """The interval's own kernel, unless another is clearly better. A candidate must be clearly better again."""
        ranked = sorted(timings, key=lambda timing: -timing.score)
        best = next(timing for timing in ranked if timing.kernel.manifest.id in self._verified)
        if own and not best.should_replace(own):
            best = own
        candidates = (
            timing
            for timing in ranked
            if timing.kernel.manifest.id not in self._verified and timing.kernel.manifest.schedule not in self._dropped
        )
        return next((candidate for candidate in candidates if candidate.should_replace(best)), best)

    def _adopt(self, candidate: Kernel) -> Kernel | None:
        """None if it fails certification."""
        with suppress(ChildLost):
            if filler := self._tuner.adopt(candidate):
                self._verified[filler.manifest.id] = filler
                return filler
        self._drop([candidate])
        return None

    def _weak_point(self, interval: Interval, timing: _Timing) -> int | None:
        """The next M at which to race the kernel, or None if its races so far are likely to include its worst."""
        unraced = [m for m in self._tile_starts(interval, timing.kernel) if m not in timing.rows]
        if not all(timing.baselines_us):
            return interval.min_m if interval.min_m in unraced else None
        expected = {m: self._expected_speedup(timing, m) for m in unraced}
        weakest = min(expected, key=expected.__getitem__, default=None)
        if weakest is None or len(timing.rows) == 1:
            return weakest
        if expected.get(interval.min_m, inf) < timing.score * CLEARLY:  # an estimate is least sure so far from max_m
            return interval.min_m
        return weakest if expected[weakest] * CLEARLY < timing.score else None

    def _tile_starts(self, interval: Interval, kernel: Kernel) -> list[int]:
        """The first M, and those at which the kernel starts another row of tiles. It is at its worst at one of them."""
        schedule, (first, last) = kernel.manifest.schedule, interval
        step = Plan(self._workload_at(last), self._arch, schedule).main.least_rows * schedule.cluster_m
        stride = step * max(1, (last - first) // step // MOST_ESTIMATES)
        return [first, *range(round_up(first, step) + 1, last, stride)]

    def _expected_speedup(self, timing: _Timing, m: int) -> float:
        """The kernel follows the cost model, as corrected by its races.

        The baseline has a tile for nearly every M, so its time is taken to rise steadily from zero through its races.
        """
        schedule, rows = timing.kernel.manifest.schedule, timing.rows
        corrections = np.divide(timing.times_us, [self._estimate_us(schedule, raced) for raced in rows])
        baseline_us = np.interp(m, (0, *rows), np.array((0, *timing.baselines_us), dtype=float))
        return float(baseline_us / (np.interp(m, rows, corrections) * self._estimate_us(schedule, m)))

    def _drop(self, candidates: list[Kernel]) -> None:
        self._dropped.update(candidate.manifest.schedule for candidate in candidates)

    def _estimate_afresh(self, schedule: Schedule, m: int) -> float:
        return estimate_us(Plan(self._workload_at(m), self._arch, schedule), self._tuner.gpu.multiprocessors)

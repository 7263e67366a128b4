"""Races a function's kernels at the values of M that they were not tuned for, and finds which should serve each.

A stretch runs from one tuned M to the next, and is cut into cells along the ladder. A cell is raced at both ends:
kernels and the baseline both take longer as M grows, but in steps of their own.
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
from gemmsmith.tuner.search.tuning import DISPLACES, Tuner
from gemmsmith.tuner.space.cost import estimate_us
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.spec import LADDER

ROUNDS = 7
DECODE_ROWS = 16  # a function tuned for so few is surveyed from M = 1
HOPELESS = 1.5  # times the model's best time in a cell: not worth racing there
SPARES = 4  # raced in one cell
FAR_BEHIND = 1.1  # times another's time: a kernel gives up a cell even though it beats the baseline
CLEARLY = 1.03  # a lesser gain may be noise, and is not worth another kernel or another race


class Cell(NamedTuple):
    min_m: int
    max_m: int


@dataclass(frozen=True)
class TunedInterval:
    spans: list[Span]
    fillers: list[Kernel]  # verified, and new to the function
    switch: int  # the largest M for the lower tuned kernel, in a dispatch that has no fillers


@dataclass(frozen=True)
class _Showing:
    """A kernel's races in one cell, by rising M."""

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
    def merit(self) -> float:
        """Higher is better, with a baseline or without."""
        return self.worst or 1 / sum(self.times_us)

    @property
    def at_top(self) -> "_Showing":
        return _Showing(self.kernel, self.rows[-1:], self.times_us[-1:], self.baselines_us[-1:])

    def displaces(self, other: "_Showing") -> bool:
        lost = (other.worst or inf) < 1
        return self.merit > other.merit * (CLEARLY if lost else FAR_BEHIND)


def intervals_between(low: int | None, high: int, *, alone: bool = False) -> list[Cell]:
    """Of the stretch above `low`, or of the first. `alone` says that the function has no other tuned M."""
    if low is None:
        low = 0 if high <= DECODE_ROWS else high // 2
    cuts = [] if alone and high > DECODE_ROWS else [m for m in LADDER if low < m < high]
    return [Cell(above + 1, up_to) for above, up_to in pairwise([low, *cuts, high])]


def _shown(kernels: list[Kernel], races: dict[int, Race]) -> list[_Showing]:
    rows = tuple(sorted(races))
    baselines = tuple(races[m].baseline_us for m in rows)
    return [
        _Showing(kernel, rows, tuple(races[m].times_us[index] for m in rows), baselines)
        for index, kernel in enumerate(kernels)
    ]


class MSweep:
    """Of one function. Its calls belong inside `Tuner.working`."""

    def __init__(self, tuner: Tuner, workloads: Sequence[Workload]) -> None:
        """Takes the values of M that the function is tuned for."""
        self._tuner, self._arch, self._alone = tuner, parse_arch(tuner.gpu.arch), len(workloads) == 1
        self._workload_at = cache(lambda m: workloads[0].replace(m=m))
        self._verified: dict[str, Kernel] = {}
        self._spares: list[Schedule] = []
        self._dropped: set[Schedule] = set()
        self._top_m: int  # of the stretch at hand
        self._likelier: Kernel  # neighbour in the cell at hand, whose plain twin serves that cell's baselines

    def tuned_interval(self, low: Kernel | None, high: Kernel, spares: Iterable[Schedule] = ()) -> TunedInterval:
        """From just above the M of `low` to that of `high`, which always serves its own.

        `spares` were compiled for this function before, and may fill a cell that its kernels serve badly.
        """
        neighbours, self._top_m = [low, high] if low else [high], high.manifest.workload.m
        self._verified |= {neighbour.manifest.id: neighbour for neighbour in neighbours}
        self._spares = [] if self._alone and high.manifest.workload.m > DECODE_ROWS else list(dict.fromkeys(spares))
        known, first = len(self._verified), low.manifest.workload.m if low else None
        spans: list[Span] = []
        leads = []  # for each cell, whether `low` beat `high`
        for cell in intervals_between(first, high.manifest.workload.m, alone=self._alone):
            showings = self._heat(cell, neighbours)
            spans += self._spans(cell, showings)
            merits = [next((s.merit for s in showings if s.kernel is neighbour), 0) for neighbour in neighbours]
            leads.append((cell.max_m, DISPLACES * merits[0] > merits[-1]))
        led = [max_m for max_m, _ in takewhile(lambda lead: lead[1], leads)]
        switch = min(max(led, default=first or 0), high.manifest.workload.m - 1)
        return TunedInterval(joined(spans), list(self._verified.values())[known:], switch)

    def _heat(self, cell: Cell, neighbours: list[Kernel]) -> list[_Showing]:
        """Spares run in the same races as the rest, since most of a race's cost is in preparing its M."""
        verified, spares = self._entrants(cell, neighbours)
        if spares:
            try:
                return self._showings(cell, verified + spares)
            except ChildLost:  # only a spare is unproven
                self._drop(spares)
        return self._showings(cell, verified)

    def _entrants(self, cell: Cell, neighbours: list[Kernel]) -> tuple[list[Kernel], list[Kernel]]:
        """The verified kernels and the spares that the model gives a chance."""

        @cache
        def cost(schedule: Schedule) -> float:
            return sum(self._estimate_us(schedule, m) for m in cell)

        costs = {kernel.manifest.id: cost(kernel.manifest.schedule) for kernel in self._verified.values()}
        ranked = sorted(self._verified.values(), key=lambda kernel: costs[kernel.manifest.id])
        limit = HOPELESS * min(costs.values())
        hopeful = [kernel for kernel in neighbours + ranked[:2] if costs[kernel.manifest.id] <= limit]
        self._likelier = min(neighbours, key=lambda kernel: costs[kernel.manifest.id])
        own = [neighbour for neighbour in neighbours if neighbour.manifest.workload.m == cell.max_m]
        verified = {kernel.manifest.id: kernel for kernel in [*own, self._likelier, *hopeful]}

        workload = self._workload_at(cell.max_m)
        taken = self._dropped | {kernel.manifest.schedule for kernel in self._verified.values()}
        legal = (
            spare for spare in self._spares if spare not in taken and not Plan(workload, self._arch, spare).fault()
        )
        chosen = [schedule for schedule in sorted(legal, key=cost)[:SPARES] if cost(schedule) <= limit]
        pack_format = neighbours[-1].manifest.pack_format
        spares = [
            kernel for kernel in self._tuner.compiled(workload, chosen) if kernel.manifest.pack_format == pack_format
        ]
        return list(verified.values()), spares

    def _showings(self, cell: Cell, kernels: list[Kernel]) -> list[_Showing]:
        races = {m: self._race(m, kernels) for m in sorted(set(cell), reverse=True)}  # its top is prepared already
        at_ends = _shown(kernels, races)
        if m := self._weak_point(cell, self._holder(at_ends, self._own(cell, at_ends))):
            races[m] = self._race(m, kernels)
        return _shown(kernels, races)

    def _race(self, m: int, kernels: list[Kernel]) -> Race:
        """Spaced, because a model has other kernels between its GEMMs."""
        workload = self._workload_at(m)
        rounds = affordable(ROUNDS, workload)
        return self._tuner.race(workload, kernels, rounds, self._likelier, baseline=True, spacing="always")

    def _spans(self, cell: Cell, showings: list[_Showing]) -> Iterator[Span]:
        own = self._own(cell, showings)
        if not own:
            yield self._span(cell, self._choose(showings, None))
        elif cell.min_m == cell.max_m:
            yield self._span(cell, own)
        else:  # a tuned M keeps its own kernel and its own verdict, whatever happens below it
            below = self._span(cell, self._choose(showings, own))
            yield below.model_copy(update={"max_m": cell.max_m - 1})
            yield self._span(Cell(cell.max_m, cell.max_m), own.at_top)

    def _own(self, cell: Cell, showings: list[_Showing]) -> _Showing | None:
        """Of the kernel that was tuned for the cell's top, if one was."""
        return showings[0] if cell.max_m == self._top_m else None

    def _holder(self, showings: list[_Showing], own: _Showing | None) -> _Showing:
        best = max(
            (showing for showing in showings if showing.kernel.manifest.id in self._verified), key=lambda s: s.merit
        )
        return own if own and not best.displaces(own) else best

    def _choose(self, showings: list[_Showing], own: _Showing | None) -> _Showing:
        """The best verified kernel, unless a spare that displaces it passes certification."""
        holder = self._holder(showings, own)
        for spare in sorted(showings, key=lambda showing: -showing.merit):
            if spare.kernel.manifest.id not in self._verified and spare.displaces(holder):
                with suppress(ChildLost):
                    if filler := self._tuner.adopt(spare.kernel):
                        self._verified[filler.manifest.id] = filler
                        return spare
                self._drop([spare.kernel])
        return holder

    def _span(self, cell: Cell, showing: _Showing) -> Span:
        speedup = showing.worst
        if speedup and (m := self._weak_point(cell, showing)):
            (there,) = _shown([showing.kernel], {m: self._race(m, [showing.kernel])})
            speedup = min(speedup, there.worst or inf)
        return Span(arch=self._arch.name, **cell._asdict(), kernel_id=showing.kernel.manifest.id, speedup=speedup)

    def _weak_point(self, cell: Cell, showing: _Showing) -> int | None:
        """Where a winning kernel starts another wave inside the cell, if it may do clearly worse than it has shown."""
        schedule, (first, last) = showing.kernel.manifest.schedule, cell
        times, (low_us, high_us) = showing.times_us, (showing.baselines_us[0], showing.baselines_us[-1])
        if not (low_us and high_us) or showing.merit < 1:
            return None
        scale = times[-1] / self._estimate_us(schedule, last)

        def expected(m: int) -> float:
            baseline_us = low_us + (high_us - low_us) * (m - first) / (last - first)
            return baseline_us / min(times[-1], scale * self._estimate_us(schedule, m))

        step = Plan(self._workload_at(last), self._arch, schedule).main.least_rows * schedule.cluster_m
        starts = range((first - 1) // step * step + step + 1, last, step * max(1, (last - first) // step // 32))
        weakest = min(starts, key=expected, default=first)
        return weakest if weakest not in showing.rows and expected(weakest) * CLEARLY < showing.merit else None

    def _drop(self, spares: list[Kernel]) -> None:
        self._dropped.update(spare.manifest.schedule for spare in spares)

    def _estimate_us(self, schedule: Schedule, m: int) -> float:
        return estimate_us(Plan(self._workload_at(m), self._arch, schedule), self._tuner.gpu.multiprocessors)

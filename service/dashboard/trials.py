"""What the trials of one search say about its space."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from math import inf
from operator import attrgetter
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from gemmsmith.intrins.catalogue import MULTIPLY
from gemmsmith.service.dashboard import figures
from gemmsmith.service.dashboard.charts import Axis, Chart, Point, Series
from gemmsmith.service.kernels.results import Result
from gemmsmith.service.schemas import JobTrial
from gemmsmith.tuner.manifest.schedule import Schedule

Key = TypeVar("Key", bound=Hashable)

MAX_POINTS = 4000  # of a chart; a longer search shows a regular sample
LOG_FROM = 3  # the ratio of slowest to fastest above which time gets a logarithmic axis


class Timed(NamedTuple):
    time_us: float
    number: int
    elapsed_s: float
    schedule: Schedule


@dataclass(frozen=True)
class ParameterEffect:
    """One field of the schedule: how much it mattered, and the best that was reached without the best trial's value."""

    name: str
    importance: float
    chosen: object
    alternative: object
    alternative_us: float


class Finalist(NamedTuple):
    final_us: float
    trial: JobTrial  # with no time of its own if it then failed certification


class TrialAnalysis:
    def __init__(
        self, trials: Sequence[JobTrial], winner: Schedule | None = None, final_us: Mapping[int, float] = {}
    ) -> None:
        self._winner = winner
        raced = (Finalist(final_us[trial.number], trial) for trial in trials if trial.number in final_us)
        self.finalists = sorted(raced, key=attrgetter("final_us"))
        self.timed = sorted(Timed(t.time_us, t.number, t.elapsed_s, t.schedule) for t in trials if t.time_us)
        self.failed = len(trials) - len(self.timed)

    @cached_property
    def best(self) -> Timed:
        """The winner's trial, which the final race may have preferred to a faster sample; until then, the fastest."""
        return next((trial for trial in self.timed if trial.schedule == self._winner), self.timed[0])

    @property
    def first_in_final(self) -> Timed:
        """The trial that the search put forward. It is the winner's unless a stored kernel stayed the best."""
        passed = (finalist.trial.number for finalist in self.finalists if finalist.trial.time_us)
        first = next(passed, self.best.number)
        return next(trial for trial in self.timed if trial.number == first)

    def grouped(self, key: Callable[[Schedule], Key]) -> dict[Key, list[Timed]]:
        """The groups, and the trials in each, come fastest first."""
        groups: defaultdict[Key, list[Timed]] = defaultdict(list)
        for trial in self.timed:
            groups[key(trial.schedule)].append(trial)
        return dict(groups)

    def families(self) -> dict[str, list[Timed]]:
        return self.grouped(lambda schedule: MULTIPLY[schedule.intrinsic].family)

    def grid(self, rows: str, columns: str) -> dict[tuple[int, int], list[Timed]]:
        return self.grouped(lambda schedule: (getattr(schedule, rows), getattr(schedule, columns)))

    def choices(self) -> list[ParameterEffect]:
        """Those that varied, the most important first."""
        choices = []
        for field in fields(Schedule):
            if len(groups := self.grouped(attrgetter(field.name))) > 1:
                chosen = getattr(self.best.schedule, field.name)
                alternative = next(value for value in groups if value != chosen)
                importance = explained([np.log([trial.time_us for trial in group]) for group in groups.values()])
                choices.append(
                    ParameterEffect(field.name, importance, chosen, alternative, groups[alternative][0].time_us)
                )
        return sorted(choices, key=lambda choice: -choice.importance)

    def history(self, raced: Result | None) -> Chart:
        in_order, records, best = sorted(self.timed, key=attrgetter("elapsed_s")), [], inf
        for trial in in_order:
            if trial.time_us < best:
                best = trial.time_us
                records.append(_point(trial))
        stride = len(self.timed) // MAX_POINTS + 1
        series = [
            Series(label=family, style="points", points=[_point(trial) for trial in trials[::stride]])
            for family, trials in self.families().items()
        ]
        records.append(Point(in_order[-1].elapsed_s, best))
        series.append(Series(label="best so far", style="steps", tone="ink", points=records))
        summary = f"{figures.counted(len(self.timed), 'timed trial')}; the best took {figures.microseconds(best)}."
        if raced and raced.baseline_us:
            label = f"{raced.baseline}, {figures.microseconds(raced.baseline_us)}"
            series.append(
                Series(label=label, style="rule", tone="loss", points=[Point(in_order[0].elapsed_s, raced.baseline_us)])
            )
        return Chart(
            summary=summary,
            x=Axis(label="Time since the search began (s)"),
            y=Axis(label="Kernel time (µs)", log=10 if self.timed[-1].time_us > LOG_FROM * best else None),
            series=series,
        )


def explained(groups: Sequence[ArrayLike]) -> float:
    """The share of variance that lies between the groups: epsilon squared, which discounts what chance would give."""
    values = np.concatenate(groups)
    if len(values) == len(groups) or not np.ptp(values):
        return 0
    within = sum(np.size(group) * np.var(np.asarray(group)) for group in groups) / (len(values) - len(groups))
    return max(0, float(1 - within / values.var(ddof=1)))


def _point(trial: Timed) -> Point:
    note = f"Trial {trial.number}: {figures.microseconds(trial.time_us)}\n{trial.schedule.describe()}"
    return Point(trial.elapsed_s, trial.time_us, note)

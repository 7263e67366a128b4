"""Optuna's sampler for schedules. It proposes only legal ones, and none twice at one M."""

from collections.abc import Collection, Mapping
from dataclasses import asdict
from math import inf, log, log2
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState
from threadpoolctl import ThreadpoolController

from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.search.surrogate import Points, Surrogate
from gemmsmith.tuner.space.legal import Space

OPTIMISM = 1.0  # standard deviations
THRIFT = 0.01  # in log time: the head start of a schedule that is already compiled
NEARBY = 1.1  # octaves of M, from which timings are heeded; the next M either way always is
CLOSE = 1.08  # times the best at one M: it might win at those nearby
PROMISING = 1.3  # times the best: a variant of it might win

_one_thread = ThreadpoolController().wrap(limits=1)  # BLAS's others would spin on the cores that are compiling


class Sampler(optuna.samplers.BaseSampler):
    """Proposes wherever the surrogate is most hopeful. A trial's M is one of its user attributes."""

    def __init__(
        self,
        spaces: Mapping[int, Space],
        distributions: dict[str, BaseDistribution],
        banned: Collection[Schedule],
        seed: int,
    ) -> None:
        self._spaces, self._distributions, self._banned = spaces, distributions, banned
        self._random = np.random.default_rng(seed)
        self._schedules: dict[int, Schedule] = {}  # of each trial, by its number
        self._fitted: tuple[object, _Fit] | None = None

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._distributions

    @_one_thread  # type: ignore[untyped-decorator]
    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        m, trials = trial.user_attrs["m"], study.get_trials(deepcopy=False)[: trial.number]
        for earlier in trials:
            if earlier.number not in self._schedules:
                self._schedules[earlier.number] = Schedule(**earlier.params)
        timed = [trial for trial in trials if trial.state == TrialState.COMPLETE]
        if not self._fitted or self._fitted[0] != (m, len(timed), len(self._banned), len(self._spaces[m])):
            fit = self._fit(m, timed)
            self._fitted = (m, len(timed), len(self._banned), len(self._spaces[m])), fit
        fit = self._fitted[1]
        for earlier in trials:
            fit.note(self._schedules[earlier.number], here=earlier.user_attrs["m"] == m, state=earlier.state)
        return asdict(fit.most_hopeful(self._random))

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise AssertionError("the choices of a schedule are only legal together")

    def _fit(self, m: int, trials: list[FrozenTrial]) -> "_Fit":
        times: dict[int, dict[Schedule, float]] = {}
        for trial in trials:
            times.setdefault(trial.user_attrs["m"], {})[self._schedules[trial.number]] = trial.values[0]
        next_to = max((time for time in times if time < m), default=m), min((n for n in times if n > m), default=m)
        times = {
            tuned_m: timed for tuned_m, timed in times.items() if tuned_m in next_to or abs(log2(tuned_m / m)) <= NEARBY
        }

        space = self._spaces[m]
        for other, timed in times.items():
            best = min(timed.values())
            for schedule, time in timed.items():
                if time <= best * (PROMISING if other == m else CLOSE) and space.add(schedule):
                    space.open(schedule)

        favourites = {tuned_m: min(self._spaces[tuned_m].values()) for tuned_m in (m, *times)}

        def points(pairs: list[tuple[Schedule, int]]) -> Points:
            lags = [log(self._spaces[at][schedule] / favourites[at]) for schedule, at in pairs]
            return Points.of([schedule for schedule, _ in pairs], [at for _, at in pairs], lags)

        allowed = [schedule for schedule in space if schedule not in self._banned]
        known = [(schedule, at) for at, timed in times.items() for schedule in timed]
        logs = np.log([times[at][schedule] / favourites[at] for schedule, at in known])
        return _Fit(
            allowed, Surrogate(points([(schedule, m) for schedule in allowed]), points(known) if known else None, logs)
        )


class _Fit:
    """What is believed of one M's schedules, until another timing comes in."""

    def __init__(self, schedules: list[Schedule], surrogate: Surrogate) -> None:
        self._schedules, self._surrogate = schedules, surrogate
        self._places = {schedule: place for place, schedule in enumerate(schedules)}
        self._handicaps = np.zeros(len(schedules))

    def note(self, schedule: Schedule, *, here: bool, state: TrialState) -> None:
        """That it has been proposed, at this M or another."""
        if (place := self._places.get(schedule)) is None or self._handicaps[place] == inf:
            return
        self._handicaps[place] = inf if here else -THRIFT
        if here and state == TrialState.RUNNING:
            self._surrogate.expect(place)

    def most_hopeful(self, random: np.random.Generator) -> Schedule:
        jitter = random.normal(0, 0.002, len(self._schedules))  # the model rates many variants the same
        return self._schedules[int((self._surrogate.lower_bounds(OPTIMISM) + self._handicaps + jitter).argmin())]

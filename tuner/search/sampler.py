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

OPTIMISM = 1.0  # standard deviations below the mean, for the lower confidence bound
COMPILED_BONUS = 0.025  # in log time: the head start of a schedule that is already compiled
NEARBY = 1.1  # in log2 of M: timings this near are used, as are those of the next M up and down
CLOSE = 1.08  # times the best at one M: it might win at those nearby
PROMISING = 1.3  # times the best: a variant of it might win

_one_thread = ThreadpoolController().wrap(limits=1)  # BLAS's others would spin on the cores that are compiling


class Sampler(optuna.samplers.BaseSampler):
    """Proposes the schedule whose time has the lowest confidence bound. A trial's M is one of its user attributes."""

    def __init__(
        self,
        spaces: Mapping[int, Space],
        distributions: dict[str, BaseDistribution],
        banned: Collection[Schedule],
        seed: int,
    ) -> None:
        self._spaces, self._distributions, self._banned = spaces, distributions, banned
        self._random = np.random.default_rng(seed)
        self._schedules: list[Schedule] = []  # of each trial, by its number
        self._fitted: tuple[object, _Fit] | None = None

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._distributions

    @_one_thread  # type: ignore[untyped-decorator]
    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        m, trials = trial.user_attrs["m"], study.get_trials(deepcopy=False)[: trial.number]
        self._schedules += [Schedule(**earlier.params) for earlier in trials[len(self._schedules) :]]
        timed = [trial for trial in trials if trial.state == TrialState.COMPLETE]
        if not self._fitted or self._fitted[0] != (m, len(timed), len(self._banned), len(self._spaces[m])):
            fit = self._fit(m, timed)
            self._fitted = (m, len(timed), len(self._banned), len(self._spaces[m])), fit
        fit = self._fitted[1]
        for earlier in trials[fit.noted :]:
            fit.note(self._schedules[earlier.number], here=earlier.user_attrs["m"] == m, state=earlier.state)
        fit.noted = len(trials)
        return asdict(fit.most_promising(self._random))

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise AssertionError("the choices of a schedule are only legal together")

    def _fit(self, m: int, trials: list[FrozenTrial]) -> "_Fit":
        times: dict[int, dict[Schedule, float]] = {}
        for trial in trials:
            times.setdefault(trial.user_attrs["m"], {})[self._schedules[trial.number]] = trial.values[0]
        next_to = max((at for at in times if at < m), default=m), min((at for at in times if at > m), default=m)
        times = {at: timed for at, timed in times.items() if at in next_to or abs(log2(at / m)) <= NEARBY}

        space = self._spaces[m]
        for other, timed in times.items():
            best = min(timed.values())
            for schedule, time in timed.items():
                if time <= best * (PROMISING if other == m else CLOSE) and space.add(schedule):
                    space.open(schedule)

        best_estimates = {at: min(self._spaces[at].values()) for at in (m, *times)}

        def points(pairs: list[tuple[Schedule, int]]) -> Points:
            lags = [log(self._spaces[at][schedule] / best_estimates[at]) for schedule, at in pairs]
            return Points.of([schedule for schedule, _ in pairs], [at for _, at in pairs], lags)

        allowed = [schedule for schedule in space if schedule not in self._banned]
        known = [(schedule, at) for at, timed in times.items() for schedule in timed]
        logs = np.log([times[at][schedule] / best_estimates[at] for schedule, at in known])
        return _Fit(
            allowed, Surrogate(points([(schedule, m) for schedule in allowed]), points(known) if known else None, logs)
        )


class _Fit:
    """The surrogate of one M's schedules. It is fitted again when another timing comes in."""

    def __init__(self, schedules: list[Schedule], surrogate: Surrogate) -> None:
        self._schedules, self._surrogate = schedules, surrogate
        self._indices = {schedule: index for index, schedule in enumerate(schedules)}
        self._penalties = np.zeros(len(schedules))
        self.noted = 0  # of the study's trials

    def note(self, schedule: Schedule, *, here: bool, state: TrialState) -> None:
        """Records that it has been proposed: at this M, which rules it out, or at another, which compiled it."""
        if (index := self._indices.get(schedule)) is None or self._penalties[index] == inf:
            return
        self._penalties[index] = inf if here else -COMPILED_BONUS
        if here and state == TrialState.RUNNING:
            self._surrogate.expect(index)

    def most_promising(self, random: np.random.Generator) -> Schedule:
        jitter = random.normal(0, 0.002, len(self._schedules))  # the model rates many variants the same
        return self._schedules[int((self._surrogate.lower_bounds(OPTIMISM) + self._penalties + jitter).argmin())]

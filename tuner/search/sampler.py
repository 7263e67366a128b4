"""The Optuna study of one workload. It proposes only legal schedules, and none twice."""

from collections.abc import Sequence
from dataclasses import asdict, fields
from math import inf
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.search.surrogate import Surrogate
from gemmsmith.tuner.space.legal import Space

optuna.logging.set_verbosity(optuna.logging.ERROR)

OPTIMISM = 1.0  # standard deviations
TPE_EVERY = 10  # proposals: a second opinion that owes nothing to the cost model
TPE_AFTER = 16


def distributions(space: Space) -> dict[str, BaseDistribution]:
    choices = {field.name: sorted({getattr(each, field.name) for each in space}) for field in fields(Schedule)}
    return {name: CategoricalDistribution(values) for name, values in choices.items()}


class Search(optuna.samplers.BaseSampler):
    """First the model's guess and the winners of nearby workloads; then wherever the surrogate is most hopeful."""

    def __init__(self, space: Space, seeds: Sequence[Schedule] = (), seed: int = 0) -> None:
        self._schedules, self._surrogate = list(space), Surrogate(space)
        self._index = {schedule: index for index, schedule in enumerate(space)}
        self._distributions = distributions(space)
        self._opening = [0, *(int(self._surrogate.distances(each).argmin()) for each in seeds)]
        self._tpe = optuna.samplers.TPESampler(seed=seed, multivariate=True)
        self._random = np.random.default_rng(seed)
        self._untried = np.ones(len(space), bool)
        self._measured = 0
        self._pending: dict[int, optuna.Trial] = {}
        self._study = optuna.create_study(sampler=self)

    def ask(self) -> Schedule | None:
        """None once every schedule has been proposed."""
        if not self._untried.any():
            return None
        trial = self._study.ask(self._distributions)
        index = self._index[Schedule(**trial.params)]
        self._untried[index], self._pending[index] = False, trial
        self._surrogate.expect(index)
        return self._schedules[index]

    def tell(self, schedule: Schedule, time_us: float | None) -> None:
        """Records a time, or None for a failure. The schedule may come from an earlier run of the same job."""
        if (index := self._index.get(schedule)) is None:
            return
        state = TrialState.FAIL if time_us is None else TrialState.COMPLETE
        if trial := self._pending.pop(index, None):
            self._study.tell(trial, time_us, state)
        else:
            earlier = optuna.trial.create_trial(
                params=asdict(schedule), distributions=self._distributions, value=time_us, state=state
            )
            self._study.add_trial(earlier)
            self._surrogate.expect(index)
        self._untried[index] = False
        if time_us is not None:
            self._measured += 1
            self._surrogate.learn(index, time_us)

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {name: each for name, each in self._distributions.items() if not each.single()}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        if opening := [index for index in self._opening if self._untried[index]]:
            return asdict(self._schedules[opening[0]])
        if self._measured >= TPE_AFTER and trial.number % TPE_EVERY == 0:
            wish = asdict(self._schedules[0]) | self._tpe.sample_relative(study, trial, search_space)
            scores = self._surrogate.distances(Schedule(**wish))  # most wishes are illegal: take the nearest
        else:
            scores = self._surrogate.lower_bounds(OPTIMISM)
        scores += self._random.normal(0, 0.002, len(scores))  # the model rates many variants the same
        return asdict(self._schedules[int(np.where(self._untried, scores, inf).argmin())])

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise AssertionError("the choices of a schedule are only legal together")

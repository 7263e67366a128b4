"""The Optuna study of one function. Its parameters are the fields of a schedule, and a trial times one at one M."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields
from typing import Self, get_args

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState

from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.search.sampler import Sampler
from gemmsmith.tuner.space.legal import Space
from gemmsmith.tuner.workload.operand import MAX_SIZE

optuna.logging.set_verbosity(optuna.logging.ERROR)


class Study:
    """`spaces` has one for each M, and is asked for it only when that M is."""

    def __init__(
        self, spaces: Mapping[int, Space], intrinsics: Iterable[str], banned: Iterable[Schedule] = (), seed: int = 0
    ) -> None:
        self._spaces, self._banned = spaces, set(banned)
        self._distributions = _distributions(intrinsics)
        self._study = optuna.create_study(sampler=Sampler(spaces, self._distributions, self._banned, seed))
        self._asked: defaultdict[int, set[Schedule]] = defaultdict(set)
        self._running: dict[tuple[int, Schedule], optuna.Trial] = {}

    def is_open(self, m: int, schedule: Schedule) -> bool:
        """Whether it is legal at that M, not banned, and not yet proposed there."""
        return schedule not in self._banned and schedule not in self._asked[m] and self._spaces[m].add(schedule)

    def ask(self, m: int, wanted: Schedule | None = None) -> Schedule | None:
        """The sampler's choice, unless an open one is `wanted`. None once every schedule has been proposed."""
        if not wanted and self._is_exhausted(m):
            self._spaces[m].open_all()
            if self._is_exhausted(m):
                return None
        self._study.enqueue_trial(asdict(wanted) if wanted else {}, user_attrs={"m": m})
        trial = self._study.ask(self._distributions)
        schedule = Schedule(**trial.params)
        self._asked[m].add(schedule)
        self._running[m, schedule] = trial
        return schedule

    def tell(self, m: int, schedule: Schedule, time_us: float | None) -> None:
        """None is a failure, which bans the schedule at every M."""
        self._study.tell(self._running.pop((m, schedule)), time_us, TrialState.COMPLETE if time_us else TrialState.FAIL)
        if not time_us:
            self._banned.add(schedule)

    def _is_exhausted(self, m: int) -> bool:
        return all(schedule in self._asked[m] or schedule in self._banned for schedule in self._spaces[m])


class _Shared:
    """Optuna copies every distribution with each trial that ends, although none ever changes."""

    def __deepcopy__(self, memo: object) -> Self:
        return self


class _Integers(_Shared, IntDistribution):
    pass


class _Choices(_Shared, CategoricalDistribution):
    pass


def _distributions(intrinsics: Iterable[str]) -> dict[str, BaseDistribution]:
    """Wide enough for any space, since a study's cannot change."""
    choices = {str: sorted(intrinsics), bool: (False, True)}
    return {
        field.name: _Integers(0, MAX_SIZE)
        if field.type is int
        else _Choices(choices.get(field.type) or get_args(field.type))  # type: ignore[arg-type]
        for field in fields(Schedule)
    }

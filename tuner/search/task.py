"""What is asked of the tuner for one M, and what comes of it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.measure.trial import Trial
from gemmsmith.tuner.workload.fields import Workload

DEFAULT_TRIALS = 80
TRIALS_BESIDE_ANOTHER = 30  # for an M within a factor of two of another, from whose trials it learns
FEWEST_TRIALS = 20  # before such an M's search may end early
LEVEL_TRIALS, LEVEL = 6, 1.03  # once so many are within so many times the best, more trials gain little


@dataclass(frozen=True)
class Budget:
    """The search stops at whichever comes first. With neither, it takes DEFAULT_TRIALS."""

    trials: int | None = None
    seconds: float | None = None
    until_converged: bool = False  # it may stop sooner: see `has_converged`

    @property
    def trial_limit(self) -> int | None:
        return self.trials or (None if self.seconds else DEFAULT_TRIALS)

    def at(self, m: int, among: Iterable[int]) -> "Budget":
        """For one of a function's values of M."""
        beside = any(other != m and max(m, other) <= 2 * min(m, other) for other in among)
        return Budget(TRIALS_BESIDE_ANOTHER, until_converged=True) if beside and self == Budget() else self

    def trials_in_all(self, every_m: Sequence[int]) -> int | None:
        return self.trial_limit and sum(self.at(m, every_m).trial_limit or 0 for m in every_m)


@dataclass(frozen=True)
class Task:
    """One M to tune."""

    workload: Workload
    intrinsics: Sequence[str] = ()
    budget: Budget = Budget()
    history: Sequence[Trial] = ()  # of an interrupted run of this task
    seeds: Sequence[Schedule] = ()  # that won on nearby workloads
    banned: Sequence[Schedule] = ()  # of kernels that were revoked
    on_trials: Callable[[Sequence[Trial]], None] = lambda trials: None
    on_finals: Callable[[dict[int, float]], None] = lambda times_us: None  # the final race's, by trial number


@dataclass(frozen=True)
class Searched:
    """The trials at one M, before a winner is chosen among them."""

    task: Task
    trials: list[Trial]
    seconds: float  # its share of the function's search

    def without(self, failed: Collection[Schedule]) -> "Searched":
        """A kernel serves every M, so one that failed at any may not win here."""
        trials = [
            replace(trial, outcome="wrong", time_us=None, detail="it failed at another M")
            if trial.time_us and trial.schedule in failed
            else trial
            for trial in self.trials
        ]
        return replace(self, trials=trials)


@dataclass(frozen=True)
class Result:
    kernel: Kernel  # verified, with its figures
    previous_best: Kernel | None  # with figures from the same race; None if there was none, or it won again
    is_better: bool  # than that, by more than noise; or there is no other


def has_converged(times_us: Sequence[float]) -> bool:
    """Many schedules tie where the GPU's own limits decide the time. A best that stands alone suggests a better one."""
    return sum(time_us <= LEVEL * min(times_us) for time_us in times_us) >= LEVEL_TRIALS


def fastest_first(trials: Iterable[Trial]) -> list[Trial]:
    """Those with a time."""
    return sorted((trial for trial in trials if trial.time_us), key=lambda trial: trial.time_us or 0)

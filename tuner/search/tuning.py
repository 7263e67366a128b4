"""Tunes one workload on one GPU: search, finals, certification, and a fresh race for the figures."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, Self

from gemmsmith.intrins.arch import parse_arch
from gemmsmith.tuner.codegen.build import build
from gemmsmith.tuner.codegen.compiler import CompileError
from gemmsmith.tuner.codegen.target import Target
from gemmsmith.tuner.errors import Cancelled, GemmsmithError, GpuError
from gemmsmith.tuner.manifest.format import CERTIFICATION, Measurement
from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.measure.sandbox import ChildLost, Sandbox
from gemmsmith.tuner.measure.trial import Race, Rig, Trial, Verdict
from gemmsmith.tuner.runtime.driver import Gpu
from gemmsmith.tuner.search.sampler import Search
from gemmsmith.tuner.space.legal import Space, build_space
from gemmsmith.tuner.workload.fields import Workload

DEFAULT_TRIALS = 80
FINALISTS = 10
CLOSE = 1.08  # times the best: near enough to win once the GPU is warm, and its power limit sets the clock
FINAL_ROUNDS = 11
RACE_ROUNDS = 31
SLOW = 1.25  # times the best so far: not worth timing well
DISPLACES = 0.99  # a challenger must beat the holder by more than a race's noise


@dataclass(frozen=True)
class Budget:
    """The search stops at whichever comes first. With neither, it takes DEFAULT_TRIALS."""

    trials: int | None = None
    seconds: float | None = None

    @property
    def trial_limit(self) -> int | None:
        return self.trials or (None if self.seconds else DEFAULT_TRIALS)


@dataclass(frozen=True)
class Task:
    workload: Workload
    intrinsics: Sequence[str] = ()
    budget: Budget = Budget()
    history: Sequence[Trial] = ()  # of an interrupted run of this task
    seeds: Sequence[Schedule] = ()  # that won on nearby workloads
    banned: Sequence[Schedule] = ()  # of kernels that were revoked
    holder: Kernel | None = None  # the best so far, which the winner must race
    on_trial: Callable[[Trial], None] = lambda trial: None
    cancelled: Callable[[], bool] = lambda: False
    on_finals: Callable[[dict[int, float]], None] = lambda times_us: None  # by the number of each finalist


@dataclass(frozen=True)
class Result:
    kernel: Kernel  # verified, with its figures
    holder: Kernel | None  # with figures from the same race
    displaces: bool  # true too when there was no holder


def real_rig(index: int) -> Rig:
    try:
        from gemmsmith.tuner.measure.rig import CudaRig
    except ImportError as error:
        raise GemmsmithError(f"measuring needs {error.name}; install gemmsmith's `gpu` extra") from error
    return CudaRig(index)


class Tuner:
    """Owns a GPU's child process until `close`. Runs one call at a time."""

    def __init__(self, gpu: Gpu, make_rig: Callable[[], Rig] | None = None, time_limit_s: float = 10) -> None:
        """A candidate is given up after `time_limit_s`, plus a generous multiple of its estimate."""
        self.gpu = gpu
        self._target = Target(parse_arch(gpu.arch), gpu.multiprocessors)
        self._sandbox = Sandbox(make_rig or partial(real_rig, gpu.index))
        self._time_limit_s = time_limit_s
        self._cores = len(os.sched_getaffinity(0))
        self._compilers = ThreadPoolExecutor(self._cores, "nvrtc")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._sandbox.close()
        self._compilers.shutdown(cancel_futures=True)

    def space(self, task: Task) -> Space:
        space = build_space(task.workload, self._target, task.intrinsics)
        if not (allowed := {schedule: time for schedule, time in space.items() if schedule not in task.banned}):
            raise GemmsmithError("every kernel that could serve this job has been revoked; pin other intrinsics")
        return allowed

    def tune(self, task: Task) -> Result:
        """Raises Cancelled, or a GemmsmithError if no kernel could be verified."""
        began = time.monotonic() - max((trial.elapsed_s for trial in task.history), default=0)
        with self.working(task.cancelled):
            trials = self.search(task, began)
            winner, checks = self._choose(task, trials)
            rivals = (
                [winner, task.holder] if task.holder and task.holder.manifest.id != winner.manifest.id else [winner]
            )
            race = self.race(task.workload, rivals, baseline=True)
            measurement = self._measurement(race, checks, len(trials), began)
        kernel = self._measured(winner, race.times_us[0], race, measurement)
        if not task.holder or len(rivals) == 1:
            return Result(kernel, None, displaces=True)
        earlier = task.holder.manifest.measurement or measurement
        again = earlier.model_copy(update=measurement.model_dump(include={"baseline", "driver", "contended"}))
        holder = self._measured(task.holder, race.times_us[1], race, again)
        return Result(kernel, holder, displaces=race.times_us[0] < DISPLACES * race.times_us[1])

    def race(self, workload: Workload, kernels: Sequence[Kernel], rounds: int = RACE_ROUNDS, **options: Any) -> Race:
        """Takes the options of `Rig.race`."""
        self._sandbox.prepare(workload)
        race: Race = self._sandbox.call("race", kernels, rounds, **options)
        return race

    def certify(self, kernel: Kernel, cancelled: Callable[[], bool] = lambda: False) -> Verdict:
        """Today's certification of a stored kernel. Raises ChildLost if the GPU's process crashed or hung."""
        with self.working(cancelled):
            return self._certify(kernel)

    def _certify(self, kernel: Kernel) -> Verdict:
        self._sandbox.prepare(kernel.manifest.workload)
        verdict: Verdict = self._sandbox.call("certify", kernel)
        return verdict

    def compiled(self, workload: Workload, schedules: Sequence[Schedule]) -> list[Kernel]:
        """Those that compile. It is quick for any that this process has compiled for another M."""
        futures = [self._compilers.submit(build, workload, self._target.arch, each) for each in schedules]
        return [future.result() for future in futures if not isinstance(future.exception(), CompileError)]

    def adopt(self, kernel: Kernel) -> Kernel | None:
        """Verifies and times a kernel that no search chose, and so has no trials. None if it is wrong."""
        began, workload = time.monotonic(), kernel.manifest.workload
        self._sandbox.prepare(workload)
        if self._sandbox.call("attempt", kernel, None).fault or (verdict := self._certify(kernel)).fault:
            return None
        race = self.race(workload, [kernel], baseline=True)
        return self._measured(kernel, race.times_us[0], race, self._measurement(race, verdict.checks, 0, began))

    @contextmanager
    def working(self, cancelled: Callable[[], bool]) -> Iterator[None]:
        """Lets `cancelled` interrupt the GPU, and gives its memory back afterwards."""
        self._sandbox.cancelled = cancelled
        try:
            yield
        finally:
            self._sandbox.cancelled = lambda: False
            self._sandbox.release()

    def search(self, task: Task, began: float) -> list[Trial]:
        """Every core compiles ahead, while the GPU measures whatever is ready."""
        self._sandbox.start()
        space = self.space(task)
        trials = [trial for trial in task.history if trial.schedule in space]  # an older release may have tried others
        search, limit = Search(space, task.seeds), task.budget.trial_limit or len(space)
        numbers = count(len(task.history))
        for trial in trials:
            search.tell(trial.schedule, trial.time_us)
        compiling: dict[Future[Kernel], Schedule] = {}
        try:
            while not (self._out_of_time(task, began) and _finished(trials)):
                while len(compiling) <= self._cores and len(trials) + len(compiling) < limit and (new := search.ask()):
                    compiling[self._compilers.submit(build, task.workload, self._target.arch, new)] = new
                if not compiling:
                    break
                self._sandbox.prepare(task.workload)
                ready = wait(compiling, 0.1, FIRST_COMPLETED).done
                if task.cancelled():
                    raise Cancelled("the job was cancelled")
                if future := next((each for each in compiling if each in ready), None):
                    schedule = compiling.pop(future)
                    trial = self._attempt(Trial(next(numbers), schedule, "ok"), future, space[schedule], trials)
                    trials.append(replace(trial, elapsed_s=round(time.monotonic() - began, 3)))
                    search.tell(schedule, trial.time_us)
                    task.on_trial(trials[-1])
        finally:
            for future in compiling:
                future.cancel()
        return trials

    @staticmethod
    def _out_of_time(task: Task, began: float) -> bool:
        return task.budget.seconds is not None and time.monotonic() - began > task.budget.seconds

    def _attempt(self, trial: Trial, compiled: Future[Kernel], estimate_us: float, trials: list[Trial]) -> Trial:
        slow_us = next((SLOW * best.time_us for best in _finished(trials) if best.time_us), None)
        try:
            limit_s = self._time_limit_s + 500 * estimate_us / 1e6
            verdict: Verdict = self._sandbox.call("attempt", compiled.result(), slow_us, limit_s=limit_s)
        except CompileError as error:
            return replace(trial, outcome="compile_error", detail=str(error)[:1000])
        except ChildLost as error:
            return replace(trial, outcome=error.outcome, detail=str(error))
        return (
            replace(trial, outcome="wrong", detail=verdict.fault)
            if verdict.fault
            else replace(trial, time_us=verdict.time_us)
        )

    def _choose(self, task: Task, trials: list[Trial]) -> tuple[Kernel, tuple[str, ...]]:
        """The fastest finalist that passes certification. A search's own samples are too noisy to decide."""
        faults = [trial.detail for trial in trials if trial.detail]
        for trial, kernel in self._ranked(task, _finished(trials)):
            try:
                verdict = self._certify(kernel)
            except ChildLost as error:
                verdict = Verdict(str(error))
            if not verdict.fault:
                return kernel, verdict.checks
            faults.append(verdict.fault)
            task.on_trial(replace(trial, outcome="wrong", time_us=None, detail=verdict.fault))
        raise GpuError(f"none of {len(trials)} candidates could be verified; the last fault: {faults[-1]}")

    def _ranked(self, task: Task, left: list[Trial]) -> Iterator[tuple[Trial, Kernel]]:
        """The finalists, in the order of their race. If none will do, those of the candidates that are left."""
        workload = task.workload
        while best := _finalists(left):
            kernels = list(self._compilers.map(lambda each: build(workload, self._target.arch, each.schedule), best))
            times = tuple(trial.time_us or 0 for trial in best)
            if len(kernels) > 1:
                with suppress(ChildLost):  # certification will find which finalist it was
                    times = self.race(workload, kernels, FINAL_ROUNDS).times_us
                    task.on_finals({trial.number: time_us for trial, time_us in zip(best, times, strict=True)})
            for place in sorted(range(len(best)), key=times.__getitem__):
                yield best[place], kernels[place]
            left = [trial for trial in left if trial not in best]

    def _measurement(self, race: Race, checks: tuple[str, ...], trials: int, began: float) -> Measurement:
        return Measurement(
            baseline=race.baseline,
            checks=checks,
            driver=self._sandbox.call("driver"),
            trials=trials,
            tuning_seconds=round(time.monotonic() - began, 2),
            contended=race.contended,
            routing=race.routing,
            certification=CERTIFICATION,
        )

    def _measured(self, kernel: Kernel, time_us: float, race: Race, measurement: Measurement) -> Kernel:
        return kernel.labelled(
            status="verified",
            gpu=self.gpu.name,
            time_us=round(time_us, 3),
            baseline_us=race.baseline_us and round(race.baseline_us, 3),
            speedup=race.baseline_us and round(race.baseline_us / time_us, 4),
            measurement=measurement,
        )


def _finished(trials: list[Trial]) -> list[Trial]:
    """Those with a time, fastest first."""
    return sorted((trial for trial in trials if trial.time_us), key=lambda trial: trial.time_us or 0)


def tiling(s: Schedule) -> tuple[int, ...]:
    """Schedules that share it divide the work alike, so their times move together."""
    return s.block_m, s.block_n, s.cluster_m, s.cluster_n, s.split_k, s.pingpong


def _finalists(fastest_first: list[Trial]) -> list[Trial]:
    """The top three, and then the best of each other tiling that is close."""
    by_tiling: dict[object, Trial] = {}
    for trial in fastest_first:
        if (trial.time_us or 0) <= CLOSE * (fastest_first[0].time_us or 0):
            by_tiling.setdefault(tiling(trial.schedule), trial)
    return list(dict.fromkeys([*fastest_first[:3], *by_tiling.values()]))[:FINALISTS]

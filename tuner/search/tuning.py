"""Tunes on one GPU, from a function's search to its verified kernels.

A race times several kernels in turn, for some rounds. After the search, each M has a final race of its fastest few
candidates. The first of those to pass certification wins, and races the baseline for the figures in its manifest.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

from gemmsmith.intrins.arch import parse_arch
from gemmsmith.tuner.codegen.compiler import CompileError
from gemmsmith.tuner.codegen.target import Target
from gemmsmith.tuner.errors import GemmsmithError, GpuError
from gemmsmith.tuner.manifest.format import CERTIFICATION, Measurement
from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.measure.pace import affordable
from gemmsmith.tuner.measure.sandbox import ChildLost, Sandbox
from gemmsmith.tuner.measure.trial import BenchmarkRunner, Outcome, Race, Trial, Verdict
from gemmsmith.tuner.measure.unfused import has_epilogue, plain_twin
from gemmsmith.tuner.runtime.driver import Gpu
from gemmsmith.tuner.search.batches import BatchedSearch
from gemmsmith.tuner.search.compile_cache import CompileCache
from gemmsmith.tuner.search.task import Result, Searched, Task, fastest_first
from gemmsmith.tuner.workload.fields import Workload

TRIALS_FOR_A_FINALIST = 8
CLOSE = 1.08  # times the best: near enough to win once the GPU is warm, and its power limit sets the clock
FINAL_ROUNDS = 11
RACE_ROUNDS = 31
CLEAR_WIN = 0.99  # times another kernel's time: faster than it by more than a race's noise
TRUST_S = 10  # for so long after other processes were seen to leave the GPU idle, races do not wait to check again


def real_runner(index: int) -> BenchmarkRunner:
    try:
        from gemmsmith.tuner.measure.runner import CudaRunner
    except ImportError as error:
        raise GemmsmithError(f"measuring needs {error.name}; install gemmsmith's `gpu` extra") from error
    return CudaRunner(index)


class Tuner:
    """Owns a GPU's child process until `close`. Runs one call at a time."""

    def __init__(
        self, gpu: Gpu, make_runner: Callable[[], BenchmarkRunner] | None = None, time_limit_s: float = 10
    ) -> None:
        """A candidate is given up after `time_limit_s`, plus a generous multiple of its estimate."""
        self.gpu, self._time_limit_s = gpu, time_limit_s
        self._arch = parse_arch(gpu.arch)
        self._compile_cache = CompileCache(Target(self._arch, gpu.multiprocessors))
        self._sandbox = Sandbox(make_runner or partial(real_runner, gpu.index))
        self._trusted_until = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._sandbox.close()
        self._compile_cache.close()

    @contextmanager
    def working(self, cancelled: Callable[[], bool] = lambda: False) -> Iterator[None]:
        """Lets `cancelled` interrupt whatever is inside with Cancelled, and gives the GPU's memory back afterwards."""
        self._sandbox.cancelled, self._trusted_until = cancelled, 0
        try:
            yield
        finally:
            self._sandbox.cancelled = lambda: False
            try:
                self._sandbox.release()
            finally:
                self._sandbox.catch_up()

    def defer(self, work: Callable[[], object]) -> None:
        """Runs it as soon as the GPU is busy again, or else when `working` ends."""
        self._sandbox.defer(work)

    def tune(
        self, task: Task, previous_best: Kernel | None = None, cancelled: Callable[[], bool] = lambda: False
    ) -> Result:
        """A function of one M, from start to end."""
        with self.working(cancelled):
            return self.conclude(self.search([task])[0], previous_best)

    def search(self, tasks: Sequence[Task]) -> list[Searched]:
        """Takes values of M of one function."""
        found = BatchedSearch(tasks, self._compile_cache, self._sandbox, self._time_limit_s).run()
        # Starts to compile the plain twins that the baselines will need. In a range, an elastic candidate may be needed
        # as a filler, and its twin would be too slow to compile then.
        for searched in found:
            timed = fastest_first(searched.trials)
            elastic = [trial for trial in timed if trial.schedule.elastic and len(found) > 1]
            for trial in (*_finalists(timed, len(searched.trials)), *elastic):
                if twin := self._twin(searched.task.workload, trial.schedule):
                    self._compile_cache.compile(*twin)
        return found

    def anticipate(self, workloads: Sequence[Workload], intrinsics: Sequence[str]) -> None:
        """Gives idle cores a start on a function that may be searched next."""
        self._compile_cache.anticipate(workloads, intrinsics)
        self._sandbox.anticipate(workloads[0])

    def conclude(self, searched: Searched, previous_best: Kernel | None = None) -> Result:
        """Chooses the winner, and races it against `previous_best`. Raises GemmsmithError if none can be verified."""
        began, workload = time.monotonic() - searched.seconds, searched.task.workload
        winner, checks = self._choose(searched)
        if previous_best and previous_best.manifest.id == winner.manifest.id:
            previous_best = None
        rivals = [winner, previous_best] if previous_best else [winner]
        race = self._race_for_figures(workload, rivals)
        measurement = self._measurement(race, checks, len(searched.trials), began)
        kernel = self._measured(winner, race.times_us[0], race, measurement)
        if not previous_best:
            return Result(kernel, None, is_better=True)
        ours, theirs = self.race(workload, rivals, affordable(RACE_ROUNDS, workload), spacing="alternately").times_us
        earlier = previous_best.manifest.measurement or measurement
        again = earlier.model_copy(update=measurement.model_dump(include={"baseline", "driver", "contended"}))
        return Result(kernel, self._measured(previous_best, race.times_us[1], race, again), ours < CLEAR_WIN * theirs)

    def race(
        self,
        workload: Workload,
        kernels: Sequence[Kernel],
        rounds: int = RACE_ROUNDS,
        twin_of: Kernel | None = None,
        **options: Any,
    ) -> Race:
        """Takes the options of `BenchmarkRunner.race`. By default, a race with a baseline and no spacing is patient.

        A baseline may run a kernel's plain twin: the same schedule without the epilogue. That is the first kernel's
        twin, or that of `twin_of`, which saves compiling another.
        """
        self._sandbox.check()
        if options.get("baseline"):
            options.setdefault("patient", "spacing" not in options)
            if twin := self._twin(workload, (twin_of or kernels[0]).manifest.schedule):
                options["plain"] = self._compile_cache.kernel(*twin).without_source
        self._sandbox.prepare(workload)
        sent = [kernel.without_source for kernel in kernels]
        race: Race = self._sandbox.call("race", sent, rounds, meanwhile=self._sandbox.catch_up, **options)
        return race

    def certify(self, kernel: Kernel, cancelled: Callable[[], bool] = lambda: False) -> Verdict:
        """Certifies a stored kernel again. Raises ChildLost if the GPU's process crashed or hung."""
        with self.working(cancelled):
            return self._certify(kernel)

    def compiled(self, workload: Workload, schedules: Sequence[Schedule]) -> list[Kernel]:
        """Those that compile. It is quick for any that this process has compiled for another M."""
        for schedule in schedules:
            self._compile_cache.compile(workload, schedule)
        kernels = []
        for schedule in schedules:
            with suppress(CompileError):
                kernels.append(self._compile_cache.kernel(workload, schedule))
        return kernels

    def adopt(self, kernel: Kernel) -> Kernel | None:
        """Verifies and times a kernel that no search chose, and so has no trials. None if it is wrong."""
        began = time.monotonic()
        if (verdict := self._certify(kernel)).fault:
            return None
        race = self._race_for_figures(kernel.manifest.workload, [kernel])
        return self._measured(kernel, race.times_us[0], race, self._measurement(race, verdict.checks, 0, began))

    def _certify(self, kernel: Kernel) -> Verdict:
        self._sandbox.prepare(kernel.manifest.workload)
        verdict: Verdict = self._sandbox.call("certify", kernel.without_source, meanwhile=self._sandbox.catch_up)
        return verdict

    def _twin(self, workload: Workload, schedule: Schedule) -> tuple[Workload, Schedule] | None:
        """None for a bias alone, which cuBLASLt nearly always has. If not, the baseline compiles its own."""
        return plain_twin(workload, self._arch, schedule) if has_epilogue(workload.replace(bias=False)) else None

    def _race_for_figures(self, workload: Workload, kernels: list[Kernel]) -> Race:
        patient = time.monotonic() > self._trusted_until
        race = self.race(workload, kernels, affordable(RACE_ROUNDS, workload), baseline=True, patient=patient)
        if patient or race.contended:
            self._trusted_until = 0 if race.contended else time.monotonic() + TRUST_S
        return race

    def _choose(self, searched: Searched) -> tuple[Kernel, tuple[str, ...]]:
        """The fastest finalist that passes certification. A search's own samples are too noisy to decide."""
        trials = searched.trials
        faults = [trial.detail for trial in trials if trial.detail]
        for trial, kernel in self._ranked(searched):
            outcome: Outcome = "wrong"
            try:
                verdict = self._certify(kernel)
            except ChildLost as error:
                verdict, outcome = Verdict(str(error)), error.outcome
            if not verdict.fault:
                return kernel, verdict.checks
            faults.append(verdict.fault)
            searched.task.on_trials([replace(trial, outcome=outcome, time_us=None, detail=verdict.fault)])
        raise GpuError(f"none of {len(trials)} candidates could be verified; the last fault: {faults[-1]}")

    def _ranked(self, searched: Searched) -> Iterator[tuple[Trial, Kernel]]:
        """The finalists, in the order of their race. If none will do, those of the candidates that are left."""
        task, workload, left = searched.task, searched.task.workload, fastest_first(searched.trials)
        while finalists := {trial.schedule: trial for trial in _finalists(left, len(searched.trials))}:
            kernels = self.compiled(workload, list(finalists))
            best = [finalists[kernel.manifest.schedule] for kernel in kernels]
            times = tuple(trial.time_us or 0 for trial in best)
            if len(kernels) > 1:
                with suppress(ChildLost):  # certification will find which finalist it was
                    rounds = affordable(FINAL_ROUNDS, workload)
                    times = self.race(workload, kernels, rounds, spacing="alternately", watched=False).times_us
                    finals = {trial.number: time_us for trial, time_us in zip(best, times, strict=True)}
                    self.defer(partial(task.on_finals, finals))
            for index in sorted(range(len(best)), key=times.__getitem__):
                yield best[index], kernels[index]
            left = [trial for trial in left if trial.schedule not in finalists]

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


def _finalists(ranked: list[Trial], trials: int) -> list[Trial]:
    """Those for the final race: the top three, and the best of each other tiling that is close. Ten at most."""
    by_tiling: dict[object, Trial] = {}
    for trial in ranked:
        if (trial.time_us or 0) <= CLOSE * (ranked[0].time_us or 0):
            by_tiling.setdefault(trial.schedule.tiling, trial)
    return list(dict.fromkeys([*ranked[:3], *by_tiling.values()]))[: min(10, 3 + trials // TRIALS_FOR_A_FINALIST)]

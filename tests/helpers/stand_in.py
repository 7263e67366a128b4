"""A stand-in for a GPU, which runs nothing: its times are the cost model's. For tests only.

As a script it is `gemmsmith worker` on a host with one such GPU: stand_in.py NAME INDEX RUNNER_OPTIONS_AS_JSON.
"""

import json
import os
import signal
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.measure.trial import Race, Verdict
from gemmsmith.tuner.runtime.driver import Gpu
from gemmsmith.tuner.space.cost import estimate_us


def stand_in_gpu(name="Stand-in H100", index=0):
    return Gpu(index, f"stand-in-{name.replace(' ', '-')}-{index}", name, "sm_90", 132)


@dataclass
class StandInRunner:
    """Pass `functools.partial(StandInRunner, ...)` to a Tuner."""

    seconds_a_trial: float = 0
    speedup: float = 1.1
    loses_at: tuple = ()  # values of M at which the baseline beats every kernel
    crashes: tuple = ()  # schedules
    hangs: tuple = ()
    wrong: tuple = ()
    wrong_at_odd_m: tuple = ()
    wrong_when_certified_at_m: tuple = ()  # pairs of a schedule and an M, as for a fault that seldom shows
    contended: bool = False
    kills_worker_at_m: int = 0
    hangs_at_m: int = 0
    dies_in_races: bool = False

    def driver(self):
        return "stand-in"

    def anticipate(self, workload):
        pass

    def prepare(self, workload):
        if workload.m == self.kills_worker_at_m:
            os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(3600 if workload.m == self.hangs_at_m else 0)
        self.workload = workload

    def release(self):
        del self.workload

    def time_us(self, kernel):
        return estimate_us(Plan(self.workload, ARCHS[kernel.manifest.arch], kernel.manifest.schedule), 132)

    def time_batch(self, kernels, unchecked):
        return [self.attempt(kernel) for kernel in kernels]

    def attempt(self, kernel):
        schedule = kernel.manifest.schedule
        if schedule in self.crashes:
            os._exit(1)
        time.sleep(60 if schedule in self.hangs else self.seconds_a_trial)
        return Verdict("wrong on purpose") if schedule in self.wrong else Verdict(None, time_us=self.time_us(kernel))

    def certify(self, kernel):
        schedule = kernel.manifest.schedule
        wrong = schedule in self.wrong_at_odd_m or (schedule, self.workload.m) in self.wrong_when_certified_at_m
        return Verdict("wrong at M = 1" if wrong else None, ("stand-in",))

    def race(self, kernels, rounds, *, baseline=False, spacing="never", **_):
        if self.dies_in_races:
            os._exit(1)
        times = tuple(map(self.time_us, kernels))
        baseline_us = (min(times) if spacing == "always" else times[0]) * (
            0.8 if self.workload.m in self.loses_at else self.speedup
        )
        return Race(times, *((baseline_us, "cuBLASLt") if baseline else ()), contended=self.contended)


def stand_in_tuner(gpu, **runner_options):
    from gemmsmith.tuner.search.tuning import Tuner  # not at the top, as the runner's own process has no use for Optuna

    return Tuner(gpu, partial(StandInRunner, **runner_options))


def tuner_after_a_kill(marker, gpu):
    """The first process to ask is killed."""
    if not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return stand_in_tuner(gpu)


def no_tuner(gpu):
    raise RuntimeError("no room")


def _work(name, index, runner_options):
    from gemmsmith.service.cli.serve import awaited, become_a_service
    from gemmsmith.service.store.settings import Settings
    from gemmsmith.service.workers.processes import local_workers

    drain = become_a_service()
    database = awaited(Settings.of(Path(os.environ["GEMMSMITH_DATA_DIR"]), os.environ["GEMMSMITH_DATABASE_URL"]))
    make_tuner = partial(stand_in_tuner, **json.loads(runner_options))
    with local_workers(database, [stand_in_gpu(name, int(index))], make_tuner, drain):
        while True:
            signal.pause()


if __name__ == "__main__":
    _work(*sys.argv[1:])

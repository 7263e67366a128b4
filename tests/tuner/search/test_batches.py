"""When a range's search stops, and what it does while the GPU is busy. Nothing is compiled, and times are invented."""

from concurrent.futures import Future
from copy import copy
from functools import cache
from itertools import count
from types import SimpleNamespace

import pytest
from cases import parse

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.codegen.target import Target
from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.measure.sandbox import Sandbox
from gemmsmith.tuner.measure.trial import Verdict
from gemmsmith.tuner.search.batches import MOST_BATCHES_AHEAD, BatchedSearch
from gemmsmith.tuner.search.task import Budget, Task
from gemmsmith.tuner.space.legal import build_space

WORKLOAD, TARGET = parse("16x512x512")[0], Target.typical(ARCHS["sm_90"])
EVERY_M = range(9, 17)
LEVEL = (9, 12, 16)  # at which all schedules tie

space = cache(lambda: build_space(WORKLOAD, TARGET, ["wgmma_m64n16*"]))


def search(budget, on_trials=lambda trials, busy: None):
    """The number of trials at each M, and how many candidates were proposed while the GPU was idle."""
    done, slower, state = Future(), count(1), SimpleNamespace(m=0, busy=False, proposed_while_idle=0)
    done.set_result(None)

    def start_compiling(workload, schedule):
        state.proposed_while_idle += not state.busy
        return done

    def call(method, kernels, unchecked, limit_s, meanwhile):
        state.busy = True
        meanwhile()
        state.busy = False
        return [Verdict(None, time_us=time_us(state.m, kernel.manifest.schedule)) for kernel in kernels]

    time_us = cache(lambda m, schedule: 1 if m in LEVEL else 1.01 ** next(slower))
    sandbox = Sandbox(None)
    sandbox.start, sandbox.prepare, sandbox.call = list, lambda w: setattr(state, "m", w.m), call
    compile_cache = SimpleNamespace(
        cores=16,
        target=TARGET,
        anticipate=lambda *_, compiling: None,
        space=lambda *_: copy(space()),
        compile=start_compiling,
        kernel=lambda _, schedule: Kernel(SimpleNamespace(schedule=schedule), b"", ""),
    )

    def report(trials):
        on_trials(trials, state.busy)

    tasks = [Task(WORKLOAD.replace(m=m), budget=budget.at(m, EVERY_M), on_trials=report) for m in EVERY_M]
    found = BatchedSearch(tasks, compile_cache, sandbox, 1).run()
    return {searched.task.workload.m: len(searched.trials) for searched in found}, state.proposed_while_idle


@pytest.mark.parametrize(("budget", "where_level"), [(Budget(), 20), (Budget(trials=30), 30)])
def test_only_the_default_budget_ends_early_and_only_where_trials_tie(budget, where_level):
    trials, proposed_while_idle = search(budget)
    assert trials == {m: where_level if m in LEVEL else 30 for m in EVERY_M}
    assert proposed_while_idle == 10 * MOST_BATCHES_AHEAD  # those before the first batch is timed


def test_every_trial_is_reported_and_all_but_the_last_batch_while_the_gpu_is_busy():
    reports = []
    search(Budget(trials=3), lambda trials, busy: reports.append((len(trials), busy)))
    assert reports == [(3, True)] * (len(EVERY_M) - 1) + [(3, False)]

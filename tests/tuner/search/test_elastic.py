"""How the search treats elastic kernels. Nothing is compiled, and times are the cost model's."""

from concurrent.futures import Future
from types import SimpleNamespace

from cases import parse
from mock_gpu import invented
from stand_in import StandInRunner

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.codegen.target import Target
from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.measure.sandbox import Sandbox
from gemmsmith.tuner.search.batches import BatchedSearch
from gemmsmith.tuner.search.task import Budget, Task
from gemmsmith.tuner.space.legal import build_space

WORKLOAD, TARGET = parse("6144x4096x4096")[0], Target.typical(ARCHS["sm_90"])


def kernel(workload, schedule):
    made = invented(0, id=f"{workload.m} {schedule}", workload=workload, schedule=schedule)
    return Kernel(made.manifest, made.cubin, "")


def search(task, compiling, on_batch):
    """`compiling` gives the future of a schedule that is slow to compile, and None for the rest."""
    runner, done = StandInRunner(), Future()
    done.set_result(None)

    def call(method, kernels, unchecked, limit_s, meanwhile):
        meanwhile()
        on_batch(kernels)
        return [runner.attempt(kernel) for kernel in kernels]

    sandbox = Sandbox(None)
    sandbox.start, sandbox.prepare, sandbox.call = list, runner.prepare, call
    compile_cache = SimpleNamespace(
        cores=16,
        target=TARGET,
        space=lambda workload, intrinsics: build_space(workload, TARGET),
        compile=lambda workload, schedule: compiling(schedule) or done,
        kernel=kernel,
    )
    (found,) = BatchedSearch([task], compile_cache, sandbox, 1).run()
    return found


def test_no_batch_waits_for_an_elastic_kernel_and_none_is_lost():
    batches, slow = [], Future()

    def on_batch(kernels):
        batches.append([kernel.manifest.schedule.elastic for kernel in kernels])
        if len(batches) == 2:
            slow.set_result(None)

    found = search(Task(WORKLOAD, budget=Budget(20)), lambda schedule: slow if schedule.elastic else None, on_batch)
    assert [any(batch) for batch in batches] == [False, False, True]
    assert len({trial.schedule for trial in found.trials}) == 20


def test_a_search_that_is_out_of_time_still_waits_for_its_draft(monkeypatch):
    workload, batches, slow = WORKLOAD.replace(m=3200), [], Future()
    draft = next(iter(build_space(workload, TARGET)))

    def compiling(schedule):
        return slow if schedule == draft else Future() if schedule.elastic else None

    def wait(futures, timeout):
        if slow in futures:
            slow.set_result(None)
        return SimpleNamespace(not_done=[])

    monkeypatch.setattr("gemmsmith.tuner.search.batches.time", SimpleNamespace(monotonic=lambda: 60 * len(batches)))
    monkeypatch.setattr("gemmsmith.tuner.search.batches.wait", wait)
    found = search(Task(workload, budget=Budget(seconds=2)), compiling, batches.append)
    assert [trial.schedule for trial in found.trials if trial.schedule.elastic] == [draft]

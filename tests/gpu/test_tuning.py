"""The tuner on a real GPU, with candidates that misbehave."""

from dataclasses import replace
from statistics import median

import pytest
from cases import parse

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.service.cli.tune import _row
from gemmsmith.tuner.codegen.compiler import compile_source
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.runtime.driver import gpu
from gemmsmith.tuner.search import compile_cache
from gemmsmith.tuner.search.task import Budget, Task
from gemmsmith.tuner.search.tuning import Tuner, real_runner
from gemmsmith.tuner.space.draft import draft

pytestmark = pytest.mark.gpu

ENTRY = "gemm(const __grid_constant__ Call call) {"
SABOTAGE = {  # what is run first, and the outcome
    "if (call.m) return;": "wrong",
    "call.d[call.m * N] = {};": "wrong",
    "if (call.m) *reinterpret_cast<int *>(call.m * 4) = 0;": "crashed",
    "for (const i64 start = clock64(); clock64() - start < 20'000'000'000;) {}": "timeout",
}


@pytest.fixture(scope="module")
def tuner():
    with Tuner(gpu(0), time_limit_s=2) as tuner:
        yield tuner


def test_a_bad_candidate_costs_one_trial(tuner, monkeypatch):
    pending, trials, real_build = [None, *SABOTAGE, None], [], compile_cache.build
    sabotaged = {}

    def build(workload, arch, schedule, *compiling):
        kernel = real_build(workload, arch, schedule, *compiling)
        if schedule not in sabotaged:
            sabotaged[schedule] = pending.pop(0)
        source = kernel.source.replace(ENTRY, ENTRY + (sabotaged[schedule] or ""))
        return replace(kernel, cubin=compile_source(source, arch).cubin)

    monkeypatch.setattr(compile_cache, "build", build)
    result = tuner.tune(Task(*parse("128x128x128 pin=mma"), Budget(trials=6), on_trials=trials.extend))
    assert len(trials) == 6
    assert [trial.outcome for trial in trials] == [SABOTAGE.get(sabotaged[trial.schedule], "ok") for trial in trials]
    assert sabotaged[result.kernel.manifest.schedule] is None


def test_a_right_kernel_is_not_blamed_for_weights_that_another_has_overwritten():
    runner, workload = real_runner(0), parse("128x128x128")[0]
    kernel = draft(workload, ARCHS[gpu(0).arch])
    runner.prepare(workload)
    assert runner.certify(kernel).fault is None
    assert not runner._inputs.damaged()
    runner.harness.set_bytes(runner._prepared.cases[1].inputs.buffers["b"].address, 0x55, 16)
    assert runner._prepared.cases[1].fault(runner._modules.launchers([kernel])[0])
    assert runner.certify(kernel).fault is None
    runner.release()


def test_a_stored_speedup_reproduces(tuner):
    workload = parse("512x4096x4096 dtype=bf16")[0]
    kernel = tuner.tune(Task(workload, budget=Budget(trials=8))).kernel
    races = [tuner.race(workload, [kernel] * 4, baseline=True) for _ in range(3)]
    assert median(race.times_us[0] / race.times_us[-1] for race in races) == pytest.approx(1, abs=0.02)
    assert median(race.baseline_us / race.times_us[0] for race in races) == pytest.approx(
        kernel.manifest.speedup, rel=0.05
    )


def test_a_sparse_kernel_that_loses_says_so(tuner):
    manifest = tuner.tune(Task(*parse("1024x1024x8192 sparse=b dtype=s4"), Budget(trials=2))).kernel.manifest
    assert manifest.measurement.baseline == "dense s8 cuBLASLt"
    assert manifest.speedup == pytest.approx(manifest.baseline_us / manifest.time_us, rel=0.01)
    assert manifest.speedup < 1  # Hopper only emulates 4-bit mma.sp
    assert "cuBLASLt is faster" in " ".join(_row("f", manifest))


def test_a_workload_too_large_for_the_gpu_gives_both_sizes(tuner):
    with pytest.raises(GemmsmithError, match=r"takes [\d.]+ GiB, but .* has [\d.]+ GiB free"):
        tuner.tune(Task(parse("1000000x1000000x64")[0], budget=Budget(trials=1)))

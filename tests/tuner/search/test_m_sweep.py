"""Where the sweep races, and what its spans claim. Nothing is compiled, and kernels take the cost model's time."""

from dataclasses import replace

import pytest
from cases import parse
from mock_gpu import invented
from stand_in import stand_in_gpu

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.measure.sandbox import ChildLost
from gemmsmith.tuner.measure.trial import Race
from gemmsmith.tuner.search.m_sweep import MSweep
from gemmsmith.tuner.space.cost import estimate_us

WORKLOAD, GPU = parse("6144x4096x4096")[0], stand_in_gpu()
LOW, HIGH = 4096, 6144
RIGID = Schedule("wgmma_m64n128k16_f16_f16_f32", 128, 256, 64, 128, 128, 4, 8, 8, 8, swap=True, store="tma", blocks=132)
ELASTIC = replace(RIGID, elastic=True)


def kernel(m, schedule, **figures):
    made = invented(0, id=f"{m} {schedule}", workload=WORKLOAD.replace(m=m), schedule=schedule, **figures)
    return Kernel(made.manifest, made.cubin, "")


def time_us(m, schedule):
    return estimate_us(Plan(WORKLOAD.replace(m=m), ARCHS[GPU.arch], schedule), GPU.multiprocessors)


class SmoothBaseline:
    """A tuner whose baseline has no steps. `speedup` is that of RIGID over it at HIGH, and None for no baseline."""

    gpu = GPU

    def __init__(self, speedup):
        self.speedup, self.raced = speedup, []

    def baseline_us(self, m):
        return self.speedup and self.speedup * time_us(HIGH, RIGID) * m / HIGH

    def race(self, workload, kernels, *_, **__):
        self.raced.append(m := workload.m)
        return Race(tuple(time_us(m, kernel.manifest.schedule) for kernel in kernels), self.baseline_us(m))

    def compiled(self, workload, schedules):
        return [kernel(workload.m, schedule) for schedule in schedules]

    def adopt(self, candidate):
        return candidate

    def sweep(self, candidates=(), **figures):
        low, high = kernel(LOW, RIGID), kernel(HIGH, RIGID, **figures)
        return MSweep(self, [low.manifest.workload, WORKLOAD]).tuned_interval(low, high, candidates)

    def worst(self, schedule):
        return min(self.baseline_us(m) / time_us(m, schedule) for m in range(LOW + 1, HIGH, 64))


@pytest.mark.parametrize("speedup", [0.5, 0.995, 1.06, 1.3])
def test_a_span_claims_its_kernels_worst_whether_it_wins_or_loses_at_the_ends(speedup):
    tuner = SmoothBaseline(speedup)
    assert tuner.sweep().spans[0].speedup == pytest.approx(tuner.worst(RIGID), abs=1e-4)
    assert tuner.raced[0] == HIGH and len(tuner.raced) == len(set(tuner.raced)) <= 3


@pytest.mark.parametrize("speedup", [0.5, 1.06])
def test_a_kernel_that_is_good_only_at_the_ends_of_an_interval_gives_it_up(speedup):
    tuner = SmoothBaseline(speedup)
    swept = tuner.sweep([ELASTIC])
    assert [filler.manifest.schedule for filler in swept.fillers] == [ELASTIC]
    assert swept.spans[0].speedup == pytest.approx(tuner.worst(ELASTIC), rel=0.02)
    assert swept.spans[0].speedup > 1.03 * tuner.worst(RIGID)


@pytest.mark.parametrize("crashes", [False, True])
def test_the_tuned_kernel_keeps_its_interval_and_its_worst_if_a_candidate_fails_certification(crashes):
    class Failing(SmoothBaseline):
        def adopt(self, candidate):
            if crashes:
                raise ChildLost("crashed", "on purpose")

    assert Failing(1.06).sweep([ELASTIC]) == SmoothBaseline(1.06).sweep()


@pytest.mark.parametrize(
    ("own", "gpu", "claimed"), [(0.99, GPU.name, 0.99), (1.2, GPU.name, 1.1), (0.99, "Another GPU", 1.1)]
)
def test_a_span_at_a_tuned_m_claims_no_more_than_the_kernels_own_race_on_that_gpu(own, gpu, claimed):
    assert SmoothBaseline(1.1).sweep(speedup=own, gpu=gpu).spans[-1].speedup == claimed


def test_a_race_that_flatters_every_kernel_does_not_unseat_the_tuned_one():
    tuner, high = SmoothBaseline(1.3), kernel(HIGH, RIGID, speedup=0.99, gpu=GPU.name)
    swept = MSweep(tuner, [WORKLOAD]).tuned_interval(kernel(LOW, RIGID), high)
    assert [(span.kernel_id, span.speedup) for span in swept.spans] == [(high.manifest.id, 0.99)]


def test_a_fillers_span_claims_no_more_than_its_own_race():
    class Sobering(SmoothBaseline):
        def adopt(self, candidate):
            return kernel(HIGH, candidate.manifest.schedule, speedup=0.9, gpu=GPU.name)

    assert [span.speedup for span in Sobering(1.06).sweep([ELASTIC]).spans] == [0.9, 1.06]


def test_with_no_baseline_an_interval_is_raced_at_its_ends_and_claims_nothing():
    tuner = SmoothBaseline(None)
    assert [span.speedup for span in tuner.sweep().spans] == [None]
    assert tuner.raced == [HIGH, LOW + 1]

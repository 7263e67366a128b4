import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from cases import (
    CASES,
    ELASTIC_CASES,
    ONE_F64_FRAGMENT,
    TMA_MMA_CASES,
    TWO_BATCH_CASES,
    WHOLE_TILE_CASES,
    failing_in_company,
    parse,
    varied_schedules,
)

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.codegen.build import build
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.runtime.driver import gpu
from gemmsmith.tuner.space.draft import draft

pytestmark = pytest.mark.gpu

SCHEDULES = int(os.environ.get("SCHEDULES", 4))  # of each case


@pytest.mark.parametrize("case", CASES, ids=str)
def test_varied_schedules_are_right(case, certified):
    workload, arch = parse(case)[0], gpu(0).arch
    try:
        schedules = varied_schedules(case, SCHEDULES, arch)
    except InvalidInput as error:
        assert arch != "sm_90"
        pytest.skip(str(error))
    assert_right(workload, arch, schedules, certified)


@pytest.mark.parametrize("case", ELASTIC_CASES, ids=str)
def test_elastic_schedules_are_right(case, certified):
    assert_right_with_wgmma(case, certified, lambda gemm: gemm.schedule.elastic)


@pytest.mark.parametrize("case", WHOLE_TILE_CASES, ids=str)
def test_schedules_that_stage_a_whole_tile_are_right(case, certified):
    assert_right_with_wgmma(case, certified, lambda gemm: gemm.staging.holds_whole_tile(gemm.schedule.stages))


@pytest.mark.parametrize("case", TWO_BATCH_CASES, ids=str)
def test_the_largest_tiles_of_fp8_are_right(case, certified):
    assert_right_with_wgmma(case, certified, lambda gemm: gemm.two_batches)


@pytest.mark.parametrize("case", TMA_MMA_CASES, ids=str)
def test_schedules_in_which_tma_feeds_mma_are_right(case, certified):
    if ARCHS[arch := gpu(0).arch].number < 90:
        pytest.skip("needs TMA")
    schedules = varied_schedules(case, SCHEDULES, arch, only=lambda schedule: schedule.tma_producer)
    assert_right(parse(case)[0], arch, schedules, certified)


def assert_right_with_wgmma(case, certified, is_wanted):
    if (arch := gpu(0).arch) != "sm_90":
        pytest.skip("needs wgmma")
    workload = parse(case)[0]

    def only(schedule):
        return schedule.family.startswith("wgmma") and is_wanted(Plan(workload, ARCHS[arch], schedule).main)

    assert_right(workload, arch, varied_schedules(case, SCHEDULES, only=only), certified)


def assert_right(workload, arch, schedules, certified):
    assert schedules
    faults = []
    with ThreadPoolExecutor() as pool:
        for kernel in pool.map(partial(build, workload, ARCHS[arch]), schedules):
            if fault := certified(kernel).fault:
                faults.append(f"{fault}: {kernel.manifest.schedule}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("limit", ["", "lda=64"])  # which leaves only other streams to fill the GPU
def test_certification_rejects_a_kernel_that_is_wrong_only_on_a_full_gpu(limit, certified):
    kernel = draft(parse(f"{ONE_F64_FRAGMENT} {limit}")[0], ARCHS[gpu(0).arch])
    assert "outputs are wrong" in certified(failing_in_company(kernel)).fault
    assert certified(kernel).fault is None

"""Random workloads, each with its draft and a random schedule. SWEEP=first:last picks the seeds."""

import os

import pytest
from random_epilogues import random_epilogue_workload
from sweep import random_schedule, random_workload

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.codegen.build import build
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.runtime.driver import gpu
from gemmsmith.tuner.space.draft import draft

pytestmark = pytest.mark.gpu
SEEDS = range(*map(int, os.environ.get("SWEEP", "0:400").split(":")))


def check(workload, seed, certified):
    arch = ARCHS[gpu(0).arch]
    try:
        guess = draft(workload, arch)
    except InvalidInput as error:
        assert arch.number != 90
        pytest.skip(str(error))
    for kernel in (guess, build(workload, arch, random_schedule(workload, arch, seed))):
        assert certified(kernel).fault is None, f"{workload.fields()} {kernel.manifest.schedule}"


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_workload_is_right_far_from_its_tuned_m(seed, certified):
    check(random_workload(seed), seed, certified)


@pytest.mark.parametrize("seed", SEEDS[::2])  # these take longer to compile
def test_a_random_epilogue_is_right_far_from_its_tuned_m(seed, certified):
    check(random_epilogue_workload(seed), seed, certified)

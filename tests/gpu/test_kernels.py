import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from cases import CASES, parse, varied_schedules

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.build import build
from gemmsmith.tuner.driver import gpu
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.sandbox import Sandbox
from gemmsmith.tuner.tuning import real_rig

pytestmark = pytest.mark.gpu

SCHEDULES = int(os.environ.get("SCHEDULES", 4))  # of each case


@pytest.fixture(scope="module")
def sandbox():
    sandbox = Sandbox(partial(real_rig, 0))
    sandbox.start()
    yield sandbox
    sandbox.close()


@pytest.mark.parametrize("case", CASES)
def test_varied_schedules_are_right(case, sandbox):
    workload, arch = parse(case)[0], gpu(0).arch
    try:
        schedules = varied_schedules(case, SCHEDULES, arch)
    except InvalidInput as error:
        assert arch != "sm_90"
        pytest.skip(str(error))
    faults = []
    with ThreadPoolExecutor() as pool:
        for kernel in pool.map(partial(build, workload, ARCHS[arch]), schedules):
            print(kernel.manifest.schedule)
            sandbox.prepare(workload)
            verdict = sandbox.call("attempt", kernel, None, limit_s=10)
            if fault := verdict.fault or sandbox.call("certify", kernel, limit_s=10).fault:
                faults.append(f"{fault}: {kernel.manifest.schedule}")
    assert not faults, "\n".join(faults)

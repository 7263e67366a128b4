"""A race beside a second process. It needs a GPU that nothing else is using."""

import subprocess
import sys
import time

import pytest

from gemmsmith.intrins.arch import parse_arch
from gemmsmith.tuner.runtime.driver import gpu
from gemmsmith.tuner.search.tuning import Tuner
from gemmsmith.tuner.space.draft import draft
from gemmsmith.tuner.workload.fields import Workload

NEIGHBOUR = """
import cupy
x = cupy.zeros(1 << 26)
x += 1
cupy.cuda.Device().synchronize()
print("idle", flush=True)
input()
print("busy", flush=True)
while True:
    x += 1
    cupy.cuda.Device().synchronize()
"""


def seen_by_nvml():
    """For a failure's message, since the verdict depends on what this driver and container report."""
    return subprocess.getoutput("nvidia-smi -q -d UTILIZATION,PIDS")


@pytest.mark.gpu
def test_a_busy_second_process_contends_and_an_idle_one_does_not():
    workload = Workload.parse({"m": 512, "n": 1024, "k": 1024})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], **pipes) as neighbour, Tuner(gpu(0)) as tuner:
        try:
            kernel = draft(workload, parse_arch(tuner.gpu.arch))
            assert neighbour.stdout.readline() == "idle\n"
            with tuner.working(lambda: False):
                tuner.race(workload, [kernel], baseline=True)  # tunes the baseline, which later races keep
                time.sleep(2)  # a sample covers up to a second, and the next race's must not have the neighbour's start
                idle = tuner.race(workload, [kernel], baseline=True).contended, seen_by_nvml()
                print(file=neighbour.stdin, flush=True)
                assert neighbour.stdout.readline() == "busy\n"
                busy = tuner.race(workload, [kernel], baseline=True).contended, seen_by_nvml()
        finally:
            neighbour.kill()
    assert (idle[0], busy[0]) == (False, True), f"{idle[1]}\n{busy[1]}"

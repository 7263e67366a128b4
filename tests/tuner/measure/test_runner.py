"""What `CudaRunner` makes of its timings and of NVML's answers, with stand-ins for both."""

from types import SimpleNamespace

import pynvml
import pytest
from cases import parse

from gemmsmith.tuner.measure import runner


def prepared_runner(monkeypatch, processes, times_us):
    """`processes` has the count of busy ones on each device that NVML knows. A kernel is a key of `times_us`."""

    def handle(uuid):
        if uuid not in processes:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return uuid

    def busy(device, *_):
        return [SimpleNamespace(pid=pid, smUtil=9) for pid in range(processes[device])]

    def race(harness, replays, rounds, **_):
        raced.append(list(replays.values()))
        return {key: times_us[kernel] for key, kernel in replays.items()}

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", handle)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", busy)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetProcessUtilization", busy)
    monkeypatch.setattr(runner, "Harness", lambda index: SimpleNamespace(gpu=SimpleNamespace(uuid="1234")))
    monkeypatch.setattr(runner, "race", race)
    made, raced = runner.CudaRunner(0), []
    made._modules.launchers, made._replay, made._small_kernel_us = list, lambda kernel, *_: kernel, 0
    made._prepared = runner._Prepared(made.harness, parse("16x64x64")[0], made._inputs)
    made._prepared.cases = [SimpleNamespace(fault={"wrong": "a wrong sum"}.get)]
    return made, raced


@pytest.mark.parametrize("device", ["GPU-1234", "MIG-1234"])
@pytest.mark.parametrize("shared", [False, True])
def test_a_race_is_contended_only_if_its_own_gpu_or_mig_instance_is_shared(monkeypatch, device, shared):
    made, _ = prepared_runner(monkeypatch, {"GPU-other": 2, device: 1 + shared}, {"ours": 5.0})
    race = made.race(["ours"], 3)
    assert (race.times_us, race.contended) == ((5.0,), shared)
    assert not made.race(["ours"], 3, watched=False).contended


def test_a_batch_never_times_a_wrong_kernel_and_times_a_slow_one_only_once(monkeypatch):
    times_us = {"slow": 20.0, "wrong": 1.0, "fast": 10.0, "close": 12.0}
    made, raced = prepared_runner(monkeypatch, {"GPU-1234": 1}, times_us)
    verdicts = made.time_batch(list(times_us), unchecked=range(4))
    assert [verdict.time_us for verdict in verdicts] == [20.0, None, 10.0, 12.0]
    assert [verdict.fault for verdict in verdicts] == [None, "a wrong sum", None, None]
    assert raced == [["slow", "fast", "close"], ["fast", "close"]]

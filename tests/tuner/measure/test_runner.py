"""The real BenchmarkRunner's start, with stand-ins for the GPU and NVML."""

from types import SimpleNamespace

import pynvml
import pytest

from gemmsmith.tuner.measure import runner


@pytest.mark.parametrize("known", ["GPU-1234", "MIG-1234"])
def test_nvml_finds_a_whole_gpu_or_a_mig_instance(monkeypatch, known):
    def handle(uuid):
        if uuid != known:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return uuid

    monkeypatch.setattr(runner, "Harness", lambda index: SimpleNamespace(gpu=SimpleNamespace(uuid="1234")))
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", handle)
    assert runner.CudaRunner(0)._nvml == known

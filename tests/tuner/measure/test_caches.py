"""What the GPU's process keeps from one M to the next, with a mock driver and a harness that only records."""

from dataclasses import replace
from itertools import count
from types import SimpleNamespace
from weakref import WeakSet

import cupy
import pynvml
import pytest
from cases import W4A8, parse
from mock_gpu import SM_90, MockGpu, invented

from gemmsmith import GemmsmithError
from gemmsmith.tuner.measure import module_cache, runner
from gemmsmith.tuner.measure.case import Case, settings_for
from gemmsmith.tuner.measure.input_cache import InputCache
from gemmsmith.tuner.measure.trial import Verdict
from gemmsmith.tuner.runtime.launcher import Launcher

SHARING = [
    "dtype=bf16 gate=halves activation=silu widths=128,128",
    "dtype=s8 a_layout=col b_layout=row add_c=true",
    "dtype=e4m3 scale=block",
    "sparse=a",
    f"{W4A8} b_dtype=u4 group_size=64 zero_point=true",
    "b_dtype=u4 group_size=64 act_order=true",
]


class Memory:
    def __init__(self, address):
        self.ptr = address


class RecordingHarness:
    def __init__(self):
        self.gpu = SimpleNamespace(index=SM_90, uuid="1234", name="a GPU")
        self.fills, self.multiplied_rows, self.free = [], [], 1 << 40
        self.allocated, self._addresses = WeakSet(), count(1 << 32, 1 << 32)

    def __getattr__(self, name):
        return lambda *_: None

    def allocate(self, size):
        self.allocated.add(memory := Memory(next(self._addresses)))
        return memory

    def over(self, kernel, matrix, *words):
        self.fills += [(matrix.dtype, *words)] * (kernel == "fill")

    def multiply(self, product, a, b, batch, m, n, k):
        self.multiplied_rows.append(m)

    def free_bytes(self):
        return self.free


@pytest.fixture
def harness(monkeypatch):
    made = RecordingHarness()
    monkeypatch.setattr(cupy.cuda, "alloc", made.allocate)
    return made


@pytest.fixture
def cuda_runner(monkeypatch, harness):
    monkeypatch.setattr(pynvml, "nvmlInit", list)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", str)
    monkeypatch.setattr(runner, "Harness", lambda index: harness)
    monkeypatch.setattr(cupy, "get_default_memory_pool", lambda: SimpleNamespace(free_bytes=int, free_all_blocks=int))
    monkeypatch.setattr(cupy.cuda, "Device", lambda: SimpleNamespace(mem_info=(1, 1)))
    return runner.CudaRunner(0)


def cases_at(harness, m, fields, cache=None):
    workload = parse(f"{m}x128x256 {fields}")[0]
    return [Case(harness, workload, setting, cache) for setting in settings_for(workload)]


@pytest.mark.parametrize("fields", SHARING)
def test_inputs_are_drawn_alike_at_every_m_and_only_the_weights_are_left_out_once_cached(harness, fields):
    def fills(m, cache=None):
        harness.fills = []
        cases_at(harness, m, fields, cache)
        return harness.fills

    cache = InputCache(harness)
    fresh, cached = fills(64, cache), fills(200, cache)
    assert fills(200) == fills(8) == fresh
    assert (len(cached), set(cached) <= set(fresh)) == (len(fresh) - 2, True)


@pytest.mark.parametrize("fields", SHARING)
def test_a_product_serves_every_smaller_m_of_its_own_setting(harness, fields):
    cache = InputCache(harness)
    found = [cases_at(harness, m, fields, cache) for m in (64, 8, 64, 200, 72)]
    assert harness.multiplied_rows == [64, 64, 200, 200]
    products = [[case._reference.finishing.product for case in cases] for cases in found]
    assert products[0] == products[1] == products[2] != products[3] == products[4]
    assert len({product for pair in products for product in pair}) == 4
    assert found[1][0]._reference.finishing.rows == 8


@pytest.mark.parametrize("fields", ["batch=2", "groups=4", "groups=4 top_k=2"])
def test_a_batch_or_groups_share_weights_but_no_product(harness, fields):
    cache = InputCache(harness)
    large, small = (cases_at(harness, m, fields, cache)[0] for m in (64, 8))
    assert large.inputs.buffers["b"] is small.inputs.buffers["b"]
    assert large._reference.finishing.product is not small._reference.finishing.product


def test_another_function_shares_nothing(harness):
    cache = InputCache(harness)
    one, other = (cases_at(harness, 8, fields, cache)[0] for fields in ("dtype=bf16", "dtype=f16"))
    assert one.inputs.buffers["b"] is not other.inputs.buffers["b"]
    assert harness.multiplied_rows == [8] * 4


@pytest.mark.parametrize("event", ["none", "another function", "too little memory", "release"])
def test_cached_inputs_are_given_up(harness, cuda_runner, event):
    workload = parse("64x128x256")[0]
    cuda_runner.prepare(workload)
    assert cuda_runner._prepared.cases
    if event == "release":
        cuda_runner.release()
    elif event == "too little memory":
        harness.free = 0
        with pytest.raises(GemmsmithError, match="tune a smaller M"):
            cuda_runner.prepare(workload)
    else:
        cuda_runner.prepare(workload.replace(n=64) if event == "another function" else workload.replace(m=8))
    assert len(harness.allocated) == (4 if event == "none" else 0)  # two settings' weights and products


@pytest.mark.parametrize(("overwritten", "fault"), [(True, None), (False, "wrong")])
def test_a_fault_stands_unless_its_inputs_were_overwritten(monkeypatch, harness, cuda_runner, overwritten, fault):
    workload = parse("64x128x256")[0]
    cuda_runner.prepare(workload)
    weights = cuda_runner._prepared.cases[0].inputs.buffers["b"]
    cuda_runner.prepare(workload.replace(m=8))
    harness.checksum = lambda buffer: "another" if overwritten and buffer is weights else None

    def certify(harness, launcher, cases):
        return Verdict("wrong" if cases[0].inputs.buffers["b"] is weights else None)

    monkeypatch.setattr(runner, "certify", certify)
    cuda_runner._modules.launchers = list
    assert cuda_runner.certify(SimpleNamespace(manifest=SimpleNamespace(workload=workload))).fault == fault


def test_a_cubin_is_loaded_once_and_the_least_recent_is_unloaded_once_the_gpu_is_idle(monkeypatch, mock, tmp_path):
    events = []
    monkeypatch.setattr(module_cache, "MOST_MODULES", 2)
    monkeypatch.setattr(Launcher, "unload", lambda launcher: events.append(int(launcher.manifest.id, 16)))
    harness = SimpleNamespace(gpu=SimpleNamespace(index=SM_90), synchronise=lambda: events.append("idle"))
    first, second, third = map(invented, (1, 2, 3))
    with MockGpu(mock, tmp_path).in_python() as gpu:
        cache, relabelled = module_cache.ModuleCache(harness), first.labelled(max_m=7)
        cache.launchers([first, second])
        assert cache.launchers([relabelled])[0].manifest is relabelled.manifest
        assert (gpu.variable("loads").value, events) == (2, [])
        cache.launchers([third])
        assert events == ["idle", 2]
        cache.launchers([first, second, third, replace(first, cubin=b"other bytes")])
        assert (gpu.variable("loads").value, events) == (5, ["idle", 2])  # all four are in use
        cache.clear()
        assert events[2:] == ["idle", 1, 2, 3, 1]

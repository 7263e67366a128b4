"""Traces of PyTorch's profiler."""

import gzip
import json

import pytest

from gemmsmith import InvalidInput
from gemmsmith.models.rows import Options
from gemmsmith.service.imports import profiler
from gemmsmith.service.imports.files import read_file
from gemmsmith.tuner.workload.fields import Workload

MNK = {"m": 16, "n": 48, "k": 32}


def event(name, ts, dur, dims=None, **args):
    inputs = {"Input Dims": dims, "Input type": ["c10::Half"] * len(dims)} if dims else {}
    return {"ph": "X", "cat": "cpu_op", "name": name, "pid": 1, "tid": 1, "ts": ts, "dur": dur, "args": inputs | args}


def mm(ts, dur, n, m=16):
    return event("aten::mm", ts, dur, [[m, 32], [32, n]], **{"External id": ts})


def trace(*events):
    return json.dumps({"schemaVersion": 1, "traceEvents": events}, indent=1).encode()


def widths(data):
    return [spec.workloads[0].n for spec in read_file(data, Options()).specs]


def test_what_pytorch_records_is_what_it_ran(tmp_path):
    torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
    a, w, bias, c = torch.ones(16, 32), torch.ones(48, 32), torch.ones(48), torch.ones(16, 48)
    fp8, batched = torch.float8_e4m3fn, a.repeat(3, 1, 1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        torch.nn.functional.linear(a, w, bias)
        torch.addmm(c, a, w.T)
        torch.addmm(c.double(), a.double(), w.T.double(), beta=0)
        torch._addmm_activation(bias, a, w.T, use_gelu=True)
        torch.ones(16, 40)[:, :32] @ w.T.contiguous()
        a.T.contiguous().T @ w.T
        torch.bmm(batched, w.T.expand(3, 32, 48))
        torch._int_mm(a.to(torch.int8), w.to(torch.int8).T)
        torch._scaled_mm(a.to(fp8), w.to(fp8).T, torch.ones(()), torch.ones(()), out_dtype=torch.float16)
        with torch.autocast("cpu"):
            torch.mm(a, w.T)
    profile.export_chrome_trace(str(path := tmp_path / "trace.json.gz"))
    imported = read_file(path.read_bytes(), Options())
    expected = [
        {"bias": True},
        {"add_c": True},
        {"dtype": "f64"},
        {"bias": True, "activation": "gelu_tanh"},
        {"lda": 40, "b_layout": "row"},
        {"a_layout": "col"},
        {"batch": 3, "stride_b": 0},
        {"dtype": "s8"},
        {"dtype": "e4m3", "scale": "tensor", "out_dtype": "f16"},
        {"dtype": "bf16"},
    ]
    assert (imported.format, imported.left_out, imported.notes) == ("profiler", [], [])
    found = {workload for spec in imported.specs for workload in spec.workloads}
    assert found == {Workload.parse(MNK | {"dtype": "f32"} | fields) for fields in expected}


def test_functions_are_ordered_by_their_time_on_the_gpu_or_else_on_the_host():
    calls = mm(0, 5, n=1), mm(10, 4, n=2), mm(20, 4, n=2, m=8), mm(30, 1, n=3)
    kernels = [event("gemm", 99, dur, **{"External id": ts}) | {"cat": "kernel"} for ts, dur in ((0, 7), (30, 9))]
    assert widths(trace(*calls)) == widths(gzip.compress(trace(*calls))) == [2, 1, 3]
    assert widths(trace(*calls, *kernels)) == [3, 1, 2]


def test_without_strides_only_a_linear_layer_has_a_transposed_weight():
    imported = read_file(trace(event("aten::linear", 0, 9), mm(1, 7, n=48), mm(10, 1, n=48)), Options())
    assert [spec.workloads[0].b_layout for spec in imported.specs] == ["col", "row"]
    assert "has no strides" in imported.notes[0]


def test_events_across_windows_keep_their_lines(monkeypatch):
    monkeypatch.setattr(profiler, "_WINDOW", 500)
    data = trace(*(mm(10 * n, 1, n) for n in range(1, 30)), event("aten::_grouped_mm", 999, 1, [[1]]))
    (row,) = read_file(data, Options()).left_out
    assert widths(data) == list(range(1, 30))
    assert b"_grouped_mm" in data.split(b"\n")[row.line + 2] and row.reason == "aten::_grouped_mm: is not supported"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (trace(event("aten::mm", 0, 1)), "record_shapes=True"),
        (trace(event("aten::relu", 0, 1)), "has no aten::mm"),
        (trace(mm(0, 1, 8))[:-30], "cut short"),
        (trace(mm(0, 1, 8))[:-4], "cut short"),
        (trace(mm(0, None, 8)), "no valid ts, dur"),
    ],
    ids=range(5),
)
def test_a_trace_that_cannot_be_read_says_why(data, message):
    with pytest.raises(InvalidInput, match=message):
        read_file(data, Options())

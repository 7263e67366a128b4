"""benchmarks/quantised_models.py, with a tiny model on the CPU, in one process."""

# ruff: noqa: F811 (tests take the fixtures that are imported)

import importlib
import time
from concurrent.futures import Executor, Future
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
pytest.importorskip("transformers", reason="needs transformers, an optional extra")

from compiled_graphs import Backend, function_of  # noqa: E402
from quantised_fixtures import gpu  # noqa: E402, F401
from quantised_gpu import packing_kernel_for  # noqa: E402

TINY = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}


class SameProcess(Executor):
    def submit(self, function, *arguments):
        (future := Future()).set_result(function(*arguments))
        return future


def seconds(call, repeats):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def test_what_is_tuned_ahead_serves_every_fusion(gpu, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    benchmark, real = importlib.import_module("quantised_models"), torch.compile
    backend = Backend(gpu, kernel_for=packing_kernel_for).install(monkeypatch, tmp_path)

    def function(spec):
        return function_of(spec, packing_kernel_for)

    on_cpu = {"DEVICE": "cpu", "ROUNDS": 1, "captured": lambda step: step, "seconds": seconds, "machine": lambda: "CPU"}
    for name, value in on_cpu.items():
        monkeypatch.setattr(benchmark.models, name, value)
    monkeypatch.setattr(benchmark, "CONFIG", benchmark.CONFIG | TINY | {"num_key_value_heads": 1})
    monkeypatch.setattr(benchmark, "ProcessPoolExecutor", lambda *_: SameProcess())
    monkeypatch.setattr(benchmark, "drafted", function)
    monkeypatch.setattr("gemmsmith.load", lambda _: {spec.name: function(spec) for spec in backend.tuned[0]})
    monkeypatch.setattr(
        torch, "compile", lambda step, **given: step if given["backend"] == "inductor" else real(step, **given)
    )
    torch.compiler.reset()

    assert benchmark.main(["--layers", "1", "--only", "fp8:decode=1x1"])
    printed = capsys.readouterr().out
    assert "fp8 decode 1 × 1: " in printed and "Not fused" not in printed
    (specs,) = backend.tuned
    assert {w.m for spec in specs for w in spec.workloads} == {1}
    assert any(w.epilogue and w.b_dtype == "e4m3" for w in gpu.launches)

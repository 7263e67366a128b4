"""benchmarks/ranges.py, with a stand-in for the GPU."""

import importlib
from contextlib import nullcontext
from pathlib import Path

import pytest
from commands import command as command
from in_process import on_sqlite
from stand_in import stand_in_gpu

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def benchmark(command, monkeypatch, tmp_path):
    """Its jobs run in the test's process."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    module = importlib.import_module("ranges")
    monkeypatch.setattr(module, "gpu", lambda index: stand_in_gpu())
    (tmp_path / "small.csv").write_text("name,m,n,k,dtype\nsmall,1..16,64,256,s8\n")
    return module


@on_sqlite
def test_it_finds_a_loss_that_the_spans_missed(api, benchmark, monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "Tuner", lambda gpu: nullcontext(api.tuners.of(loses_at=(12,))))
    benchmark.main(["small.csv", "--trials", "1"])
    summary = capsys.readouterr().out.split("all: ")[1]
    assert "of 16 races" in summary
    assert "worst speedup: 0.800, for small at M = 12; 1 below 0.97" in summary
    assert "greatest excess: +37.5%, for small at M = 12; 1 above 3%" in summary


@on_sqlite
def test_a_range_ties_with_the_kernel_that_it_has_for_an_m(api, benchmark, monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "Tuner", lambda gpu: nullcontext(api.tuners.of()))
    monkeypatch.setattr(benchmark, "PROBES", (8, 16))
    benchmark.main(["small.csv", "--trials", "1", "--against", "tuned"])
    assert "small 1.000 1.000\n" in capsys.readouterr().out

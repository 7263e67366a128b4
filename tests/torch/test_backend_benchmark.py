"""benchmarks/compiled_models.py, with tiny models on the CPU."""

# ruff: noqa: F811 (tests take the fixtures that are imported)

import importlib
import json
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
pytest.importorskip("transformers", reason="needs transformers, an optional extra")

from compiled_graphs import backend  # noqa: E402, F401
from tiny_models import CONFIGS, SIZES  # noqa: E402

from gemmsmith.tuner.workload.spec import Spec  # noqa: E402

SMALL = {name: size for name, size in SIZES.items() if name != "num_hidden_layers"} | CONFIGS["llama"]
TINY = {
    "qwen3": SMALL | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "diffusion": {"width": 64, "head_dim": 16},
}


@pytest.mark.parametrize(("name", "case"), [("qwen3", "decode=3x1"), ("diffusion", "denoise=1x6")])
def test_the_workloads_written_ahead_are_those_that_a_run_asks_for(backend, tmp_path, monkeypatch, name, case):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    benchmark = importlib.import_module("compiled_models")
    monkeypatch.setitem(benchmark.CONFIGS, name, benchmark.CONFIGS[name] | TINY[name])
    for attribute, value in {
        "DEVICE": "cpu",
        "captured": lambda step: step,
        "race": lambda calls: [1] * len(calls),
    }.items():
        monkeypatch.setattr(benchmark.models, attribute, value)
    real, arguments = torch.compile, [name, "--only", case, "--layers", "1"]
    monkeypatch.setattr(
        torch, "compile", lambda step, **given: step if given["backend"] == "inductor" else real(step, **given)
    )
    monkeypatch.setattr(benchmark.models, "machine", lambda: "the CPU")

    file = tmp_path / "layers.json"
    assert benchmark.main([*arguments, "--workloads", str(file)])
    assert benchmark.main(arguments)
    written = {Spec.parse(json.loads(line)) for line in file.read_text().splitlines()}
    assert written == {spec for specs in backend.tuned for spec in specs}

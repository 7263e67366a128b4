"""benchmarks/compiled_models.py, with tiny models on the CPU."""

import importlib
from pathlib import Path

import pytest
from c_api import build_mock_driver

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
pytest.importorskip("transformers", reason="needs transformers, an optional extra")

from compiled_graphs import Backend  # noqa: E402
from computing_gpu import ComputingGpu  # noqa: E402
from tiny_models import CONFIGS, SIZES  # noqa: E402

SMALL = {name: size for name, size in SIZES.items() if name != "num_hidden_layers"} | CONFIGS["llama"]
TINY = {
    "llama": SMALL,
    "qwen3": SMALL | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "qwen3-small": SMALL,
    "diffusion": {"width": 64, "head_dim": 16},
    "vit": {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "image_size": 32},
    "whisper": {"d_model": 48, "encoder_ffn_dim": 64, "encoder_attention_heads": 2, "max_source_positions": 5},
}


@pytest.fixture
def benchmark(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    module = importlib.import_module("compiled_models")
    monkeypatch.setattr(module, "CONFIGS", {name: module.CONFIGS[name] | TINY[name] for name in TINY})
    for name, value in {"DEVICE": "cpu", "captured": lambda step: step() is None or step, "RACE_S": 0}.items():
        monkeypatch.setattr(module.models, name, value)
    monkeypatch.setattr(module.models, "seconds", lambda call, repeats: 1)
    with ComputingGpu(build_mock_driver(tmp_path_factory.mktemp("mock") / "mock.so"), tmp_path).in_pytorch() as gpu:
        yield module, Backend(gpu).install(monkeypatch, tmp_path)

"""Whole models under the backend of torch.compile."""

import copy
from collections import Counter
from functools import partial

import pytest
from c_api import build_mock_driver

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
transformers = pytest.importorskip("transformers", reason="needs transformers, an optional extra")

from compiled_graphs import Backend  # noqa: E402
from computing_gpu import ComputingGpu  # noqa: E402
from tiny_models import distance, logits, tiny  # noqa: E402


@pytest.fixture(scope="module")
def mock(tmp_path_factory):
    return build_mock_driver(tmp_path_factory.mktemp("mock") / "mock.so")


@pytest.fixture
def backend(mock, tmp_path, monkeypatch):
    torch.compiler.reset()
    with ComputingGpu(mock, tmp_path).in_pytorch() as gpu, torch.no_grad():
        yield Backend(gpu).install(monkeypatch, tmp_path)


def model_of(family, dtype=torch.bfloat16, **changes):
    model = tiny(family, dtype, **changes)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.add_(torch.randn_like(parameter) / 4)
    return model


def check(backend, model, compiled, **shape):
    """It is no further from the model in f32 than the stock model is, give or take chance."""
    found, launches = backend.launches(partial(logits, compiled, **shape))
    expected = logits(copy.deepcopy(model).float(), **shape)
    assert distance(found, expected) < 1.5 * distance(logits(model, **shape), expected)
    return launches


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "qwen2",
        "qwen3",
        "gemma2",
        "olmo2",
        "phi3",
        "gpt2",
        "gpt_neox",
        "opt",
        "bert",
        "modernbert",
        "t5",
        "bart",
    ],
)
def test_all(backend, family):
    model = model_of(family)
    launches = check(backend, model, backend.compile(model))
    for w, c in Counter(launches).items():
        print(c, w.n, w.k, w.widths, w.gate, w.bias, w.activation, w.epilogue)
    print(len(backend.raced), Counter(backend.kinds)["mm"], Counter(backend.kinds)["addmm"])

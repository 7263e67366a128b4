"""A tuned model that a release saved whole opens, gives its results, and can be tuned again."""

import io

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
pytest.importorskip("transformers", reason="needs transformers, an optional extra")

from computing_gpu import bundle_for  # noqa: E402
from quantised_gpu import function_for, quantised_gpu  # noqa: E402
from tiny_models import distance  # noqa: E402

from gemmsmith.torch import swap  # noqa: E402
from gemmsmith.torch.placement import wanted  # noqa: E402


def off(model, x, expected):
    with torch.no_grad():
        result = model(x)
    return distance(getattr(result, "logits", result), expected)


def test_saved_models_still_open(release, mock, tmp_path):
    saved = torch.load(io.BytesIO(release.bytes("models.pt")), weights_only=False)
    assert {name: off(*case) < 0.005 for name, case in saved.items()} == dict.fromkeys(saved, True)
    (tmp_path / "gpu").mkdir()
    with quantised_gpu(mock, tmp_path / "gpu") as gpu:
        for name, (model, x, expected) in saved.items():
            functions = {site.workload.default_name: function_for(site.workload) for site in wanted(model)}
            swap(model, functions if name == "quantised" else bundle_for(model))
            gpu.launches.clear()
            assert off(model, x, expected) < 0.005
            assert gpu.launches, name

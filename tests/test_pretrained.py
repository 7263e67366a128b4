"""`from_pretrained` on tiny checkpoints, with kernels that are computed on the CPU from their launches' arguments."""

import pytest
from c_api import build_mock_driver

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
pytest.importorskip("transformers", reason="needs transformers, an optional extra")

from quantised_checkpoints import CASES, check_logits, check_weights, write  # noqa: E402
from quantised_gpu import quantised_gpu  # noqa: E402

from gemmsmith.torch import from_pretrained  # noqa: E402


@pytest.fixture(scope="module")
def mock(tmp_path_factory):
    return build_mock_driver(tmp_path_factory.mktemp("mock") / "mock.so")


@pytest.fixture
def gpu(mock, tmp_path_factory):
    with quantised_gpu(mock, tmp_path_factory.mktemp("gpu")) as gpu:
        yield gpu


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_gives_the_logits_of_its_dequantised_model(gpu, tmp_path, name):
    stock = write(CASES[name], tmp_path)
    model = from_pretrained(tmp_path, m=8)
    check_logits(model, stock, CASES[name])
    assert any(w.b_dtype != w.given_a_dtype for w in gpu.launches)
    check_weights(model, stock)

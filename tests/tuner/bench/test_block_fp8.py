import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
from cases import parse

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
pytest.importorskip("transformers", reason="needs transformers, an optional extra")

from computing_gpu import kernel_for  # noqa: E402
from quantised_fixtures import gpu  # noqa: E402, F401

from gemmsmith.tuner.bench.block_fp8 import block_fp8_peers, is_block_fp8  # noqa: E402

BLOCK_FP8 = "5x256x384 a_dtype=e4m3 b_dtype=e4m3 scale=block"


def multiply(a, b, d):
    """It takes only the layouts that DeepGEMM reads as they are."""
    (a, a_scale), (b, b_scale) = a, b
    assert a_scale.stride() == (1, 8) and all(tensor.is_contiguous() for tensor in (a, b, b_scale, d))
    weights = b.float() * b_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    d.copy_(a.float() * a_scale.repeat_interleave(128, 1) @ weights.T)


def one_row_wrong(a, b, d):
    multiply(a, b, d)
    d[-1] *= 1.05


@pytest.fixture
def rivals(gpu, monkeypatch):  # noqa: F811
    def found(function):
        library = SimpleNamespace(__spec__=ModuleSpec("deep_gemm", None), set_pdl=bool, fp8_gemm_nt=function)
        monkeypatch.setitem(sys.modules, "deep_gemm", library)
        return {name: rest for name, *rest in block_fp8_peers(kernel_for(parse(BLOCK_FP8)[0]), "cpu")}

    return found


@pytest.mark.filterwarnings("ignore:torch._scaled_mm")
def test_deep_gemm_races_only_if_it_agrees_with_our_kernel(rivals):
    function, operands = rivals(multiply)["DeepGEMM"]
    assert torch.equal(function(*(operand.clone() for operand in operands)), function(*operands))
    with pytest.warns(match="DeepGEMM is not timed"):
        assert "DeepGEMM" not in rivals(one_row_wrong)
    with pytest.warns(match="DeepGEMM cannot run"):
        assert "DeepGEMM" not in rivals(None)


def test_a_rival_is_not_timed_on_less_work_than_ours():
    assert is_block_fp8(parse(BLOCK_FP8)[0])
    for more in ("bias=true", "a_from=bf16", "gate=halves activation=silu", "out_dtype=f32", "lda=512"):
        assert not is_block_fp8(parse(f"{BLOCK_FP8} {more}")[0])

"""Models from `from_pretrained` under the backend of torch.compile."""

# ruff: noqa: F811 (tests take the fixtures that are imported)

from functools import partial

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
pytest.importorskip("transformers", reason="needs transformers, an optional extra")

from compiled_graphs import Backend  # noqa: E402
from quantised_checkpoints import CASES, check_logits  # noqa: E402
from quantised_fixtures import gpu, originals, written  # noqa: E402, F401
from quantised_gpu import packing_kernel_for  # noqa: E402
from tiny_models import logits  # noqa: E402

from gemmsmith.torch import from_pretrained  # noqa: E402


@pytest.fixture
def compiled(gpu, written, tmp_path, tmp_path_factory):
    """Gives the workloads of a case's quantised layers in one pass, whose logits are those of its dequantised model."""

    def run(name, **settings):
        stock, model = written(name), from_pretrained(tmp_path, m=8)
        torch.compiler.reset()
        with pytest.MonkeyPatch.context() as patch, torch.no_grad():
            backend = Backend(gpu, kernel_for=packing_kernel_for, **settings)
            fast = backend.install(patch, tmp_path_factory.mktemp("store")).compile(model)
            check_logits(fast, stock, CASES[name])
            return backend.launches(partial(logits, fast))[1][:-1]

    return run


def test_in_block_fp8_each_gemm_quantises_for_the_next(compiled, capsys):
    qkv, o, gate_up, down = compiled("fp8_block")
    assert [w.a_from for w in (qkv, o, gate_up, down)] == ["bf16", "bf16", "none", "none"]
    assert "rotate_half" in qkv.epilogue and "row_sum" in down.epilogue
    assert gate_up.epilogue == (
        "d: e4m3; t1 = silu(gate * x0[m]) * (up * x0[m]); t2 = max(block_max(abs(t1), 128), 1e-20) / 448; "
        "d[m, n] = t1 / t2; y1[m, n // 128] = t2"
    )
    assert "Not fused" not in capsys.readouterr().out


def test_a_gemm_quantises_its_own_input_if_the_one_before_loses_by_that(compiled):
    launches = compiled("fp8_block", speedup=lambda w, subgraphs: 0.9 if w.d_dtype == "e4m3" else 1.1)
    assert [w.a_from for w in launches] == ["bf16", "bf16", "none", "bf16"]
    assert launches[2].epilogue == "d[m, n] = silu(gate * x0[m]) * (up * x0[m])"


@pytest.mark.parametrize("name", ["w4a16", "fp8_tensor"])
def test_quantised_weights_take_an_epilogue_as_they_are(compiled, capsys, name):
    qkv, o, *_ = compiled(name)
    assert "Not fused" not in capsys.readouterr().out
    assert "rotate_half" in qkv.epilogue and "acc + x0[m, n]" in o.epilogue

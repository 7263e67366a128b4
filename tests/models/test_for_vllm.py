"""`--for vllm` with no vLLM. tests/vllm checks that these are the functions that the plug-in asks for."""

import json

import pytest
from model_configs import GPTQ, LLAMA, MOE, derived, imported, shapes

from gemmsmith.models.rows import Options
from gemmsmith.service.imports.files import read_file
from gemmsmith.tuner.errors import InvalidInput


def test_a_rank_has_its_share_of_a_padded_head_and_no_router():
    assert (
        shapes(derived(LLAMA, engine="vllm", tp=2))
        == "qkv 512 512, out 512 256, gate_up 384 512, down 512 384, head 512 512"
    )
    assert "router" in derived(MOE, engine="vllm")
    layers = derived(MOE, engine="vllm", tp=2, ep=2)
    assert "router" not in layers
    assert (layers["experts"]["groups"], layers["experts"]["n"]) == (3, 256)


def test_a_model_on_one_rank_also_has_its_layers_with_their_norms():
    def fused(config, **options):
        found = imported(config, engine="vllm", **options)
        assert not any(found.counts.get(spec.name) for spec in found.specs if spec.name.startswith("fused_"))
        return {spec.name: spec.workloads[0].epilogue for spec in found.specs if spec.workloads[0].epilogue}

    epilogues = fused(LLAMA | {"rms_norm_eps": 0.25, "dtype": "bfloat16"})
    assert list(epilogues) == ["fused_qkv", "fused_out", "fused_gate_up", "fused_down"]
    assert "/ 512 + 0.25" in epilogues["fused_out"]
    for options in ({"tp": 2}, {"dtype": "f16"}, {"batch_invariant": "true"}):
        assert fused(LLAMA, **options) == {}
    assert fused(MOE) == fused(LLAMA | {"quantization_config": GPTQ}) == {}


def test_m_is_the_plug_ins_by_default():
    specs = read_file(json.dumps(LLAMA).encode(), Options(engine="vllm")).specs
    assert {(spec.workloads[0].m, spec.workloads[-1].m) for spec in specs} == {(8, 8192)}


def test_what_the_plug_in_leaves_is_left_out():
    found = imported(MOE | {"quantization_config": GPTQ | {"desc_act": True}}, engine="vllm")
    assert [spec.workloads[0].b_dtype for spec in found.specs] == ["s4", "s4", "bf16", "bf16"]
    assert "experts is 4-bit GPTQ with act-order, which the plug-in leaves to vLLM" in found.reasons[0]


@pytest.mark.parametrize("given", [{"dtype": "f32"}, {"group_size": "64"}, {"ep": 2}])
def test_an_option_that_vllm_has_no_use_for_is_refused(given):
    with pytest.raises(InvalidInput, match=f"^{next(iter(given))}: "):
        imported(LLAMA, engine="vllm", **given)

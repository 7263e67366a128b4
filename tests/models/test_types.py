"""A checkpoint's types, layer by layer, and its experts."""

import json

import pytest
from model_configs import BLOCK_FP8, GPTQ, LLAMA, MOE, derived, imported, options, types

from gemmsmith import InvalidInput
from gemmsmith.service.imports.files import read_path
from gemmsmith.tuner.workload.fields import Workload

BF16 = {"dtype": "bf16"}
FP8 = {"a_dtype": "e4m3", "b_dtype": "e4m3", "a_from": "bf16", "out_dtype": "bf16"}
U4 = {"a_dtype": "bf16", "b_dtype": "u4", "group_size": 128, "zero_point": True}
FP4 = {"a_dtype": "bf16", "b_dtype": "e2m1"}
MXFP8 = {"a_dtype": "bf16", "b_dtype": "e4m3", "group_size": 32, "scale_dtype": "e8m0"}
AS_U4 = {"b_dtype": "u4", "group_size": "128", "zero_point": "True"}


def compressed(weights, activations=None, **rest):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]} | rest


def quantised(settings, base=MOE):
    return base | {"quantization_config": settings}


INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64, "actorder": None}
CHANNEL = {"num_bits": 8, "type": "float", "strategy": "channel"}
TOKEN = CHANNEL | {"strategy": "token"}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (BLOCK_FP8, FP8 | {"scale": "block"}),
        ({"quant_method": "fp8", "activation_scheme": "static"}, FP8 | {"scale": "tensor"}),
        ({"quant_method": "fbgemm_fp8", "modules_to_not_convert": None}, FP8 | {"scale": "row"}),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, FP4 | {"group_size": 16, "scale_dtype": "e4m3"}),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, MXFP8),
        ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, MXFP8),
        ({"quant_method": "awq", "bits": 4, "group_size": 256}, U4),
        (GPTQ, U4),
        (GPTQ | {"desc_act": True}, U4 | {"act_order": True}),
        (GPTQ | {"desc_act": True, "static_groups": True}, U4),
        (GPTQ | {"desc_act": True, "group_size": -1, "bits": 8}, U4 | {"b_dtype": "u8", "group_size": 512}),
        (compressed(INT4), {"a_dtype": "bf16", "b_dtype": "s4", "group_size": 64}),
        (
            compressed(INT4 | {"actorder": "group"}),
            {"a_dtype": "bf16", "b_dtype": "s4", "group_size": 64, "act_order": True},
        ),
        (compressed(INT4, TOKEN), FP8 | {"b_dtype": "s4", "group_size": 64, "scale": "row"}),
        (compressed(CHANNEL, TOKEN), FP8 | {"scale": "row"}),
        (compressed(CHANNEL), {"a_dtype": "bf16", "b_dtype": "e4m3", "scale": "row"}),
        (
            compressed(CHANNEL | {"type": "int"}, TOKEN | {"type": "int"}),
            FP8 | {"a_dtype": "s8", "b_dtype": "s8", "scale": "row"},
        ),
    ],
)
def test_a_format_goes_to_all_but_the_head_and_the_router(settings, expected):
    layers = derived(quantised(settings))
    assert types(layers["q"]) == types(layers["expert_up"]) == expected
    assert types(layers["head"]) == types(layers["router"]) == BF16


@pytest.mark.parametrize(
    ("settings", "title"),
    [
        (BLOCK_FP8, "FP8 with a scale for each block"),
        (BLOCK_FP8 | {"weight_block_size": [64, 64]}, "each block of 64 × 64"),
        (GPTQ | {"desc_act": True}, "4-bit GPTQ with act-order"),
        (GPTQ | {"bits": 3}, "3-bit GPTQ"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, "bitsandbytes nf4"),
    ],
)
def test_a_layer_is_imported_as_it_is_or_left_out_by_name(settings, title):
    config = quantised(settings)
    found = imported(config)
    try:
        expected = Workload.parse(derived(config)["q"] | {"m": 1})
    except InvalidInput:
        assert "q" not in [spec.name for spec in found.specs]
        reason = found.left_out[0].reason
        assert reason.startswith("q (n=512, k=512) is ") and f"{title}, which this gemmsmith has no kernel" in reason
    else:
        assert found.specs[0].workloads == (expected,)
    for other in ({"dtype": "e4m3", "scale": "row"}, AS_U4):
        with pytest.raises(InvalidInput, match=f"{title}, which a kernel of the types in the options cannot run"):
            imported(config, **other)
    widened = imported(config, dtype="bf16")
    assert widened.specs == imported(MOE).specs and title in widened.notes[-1]


def test_an_unknown_method_is_never_taken_for_16_bits():
    config = quantised({"quant_method": "novel"})
    assert [spec.name for spec in imported(config).specs] == ["router", "head"]
    assert "it is not checked" in imported(config, **AS_U4).notes[-1]


def test_types_in_the_options_go_only_to_the_quantised_layers():
    config = quantised(GPTQ | {"modules_to_not_convert": ["o_proj"]})
    found = {
        spec.name: spec.workloads[0] for spec in imported(config, dtype="f16", b_dtype="s4", group_size="64").specs
    }
    assert [name for name, workload in found.items() if workload.b_dtype == "f16"] == ["out", "router", "head"]
    assert (found["q"].a_dtype, found["q"].b_dtype, found["q"].zero_point) == ("f16", "s4", False)
    assert "u4 also goes to router, head" in imported(MOE, **AS_U4).notes[-1]


@pytest.mark.parametrize(
    ("changes", "plain"),
    [
        ({"modules_to_not_convert": ["mlp.gate", "up"]}, "head"),
        ({"modules_to_not_convert": ["model.layers.*.self_attn"]}, "q k v out head"),
        ({"modules_to_not_convert": ["model.layers.1.mlp.down_proj"]}, "down_2 head"),
        ({"ignore": [r"re:.*\.(k|v)_proj$"]}, "k v head"),
        ({"dynamic": {r"-:.*\.mlp\..*": {}}}, "gate up down head"),
        ({"modules_in_block_to_quantize": [["self_attn.q_proj"], ["mlp.up_proj"]]}, "k v out gate down head"),
        ({"lm_head": True}, ""),
    ],
)
def test_lists_of_modules_match_whole_parts_of_a_path(changes, plain):
    layers = derived(quantised(GPTQ | changes, LLAMA))
    assert [name for name, layer in layers.items() if types(layer) == BF16] == plain.split()


def test_layers_of_different_types_are_not_joined():
    assert [*derived(quantised(GPTQ | {"ignore": ["k_proj"]}, LLAMA), fuse=True)][:5] == [
        "q",
        "k",
        "v",
        "out",
        "gate_up",
    ]


def test_a_pattern_that_would_backtrack_for_ever_does_not():
    assert types(derived(quantised(GPTQ | {"ignore": ["re:((.*)*)*x$"]}))["q"]) == U4


def test_the_quantisers_file_beside_a_config_is_read(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    for path in (tmp_path, tmp_path / "config.json"):
        found = [
            (workload.b_dtype, workload.scale)
            for spec in read_path(path, options()).specs
            for workload in spec.workloads
        ]
        assert found == [("e4m3", "tensor")] * 7 + [("bf16", "none")]
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "FP8"}}}
    assert [name for name, fields in derived(LLAMA, {"quantization": mixed}).items() if "scale" in fields] == ["head"]
    assert derived(LLAMA, {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}) == derived(LLAMA)


def test_a_share_that_cuts_a_group_or_a_block_is_never_silent():
    wide = LLAMA | {"intermediate_size": 10944}
    with pytest.raises(InvalidInput, match=r"down is 5472 wide, which cuts a group of 128.*--group-size 32"):
        imported(quantised(GPTQ, wide), tp=2)
    assert derived(quantised(GPTQ, wide), tp=2, group_size="32")["down"]["k"] == 5472
    assert derived(quantised(GPTQ | {"group_size": -1}, wide), tp=2)["down"]["group_size"] == 5472
    assert "cuts a group of 128" in imported(wide, tp=2, **AS_U4).notes[-1]
    with pytest.raises(InvalidInput, match="out has act-order"):
        imported(quantised(GPTQ | {"desc_act": True}), tp=2)
    with pytest.raises(InvalidInput, match="experts is 64 wide, which cuts a block of 128"):
        imported(quantised(BLOCK_FP8), tp=4)


def test_the_caller_may_quantise_a_itself():
    for dtype in ("bfloat16", "float32"):
        assert imported(quantised(BLOCK_FP8) | {"dtype": dtype}).specs[0].workloads[0].a_from == "bf16"
    q = imported(quantised(BLOCK_FP8), a_from="none").specs[0].workloads[0]
    assert (q.a_dtype, q.a_from, q.scale) == ("e4m3", "none", "block")


def test_each_function_has_its_calls_in_one_pass():
    counts = imported(quantised(GPTQ | {"ignore": ["layers.1.mlp.down_proj"]}, LLAMA), fuse=True).counts
    assert counts == {"qkv": 3, "out": 3, "gate_up": 3, "down": 2, "down_2": 1, "head": 1}
    assert "expert_up" not in imported(MOE).counts and imported(MOE, experts=True).counts["experts"] == 3


def test_experts_are_one_workload_on_request():
    whole = BF16 | {"n": 256, "k": 512, "groups": 6, "top_k": 2, "gate": "halves", "activation": "silu"}
    assert "experts" not in derived(MOE) and "--experts" in imported(MOE).notes[0]
    assert derived(MOE, experts=True)["experts"] == whole
    assert derived(MOE, experts=True, tp=2)["experts"] == whole | {"n": 128}
    assert derived(MOE, ep=3, tp=2)["experts"] == whole | {"groups": 2}
    assert [spec.name for spec in imported(MOE, ep=1).specs] == ["q", "k", "v", "out", "router", "experts", "head"]
    with pytest.raises(InvalidInput, match="ep: 4 does not divide the model's 6 experts"):
        imported(MOE, ep=4)


def test_nvfp4_experts_have_a_global_scale_each():
    config = quantised({"quant_method": "modelopt", "quant_algo": "NVFP4"})
    assert [name for name, layer in derived(config, experts=True).items() if "scale" in layer] == ["experts"]
    assert {spec.workloads[0].scale for spec in imported(config, experts=True).specs} == {"none", "tensor"}


def test_an_exemption_that_names_no_layer_is_mentioned():
    harmless = ["lm_head", "model.layers.0.input_layernorm", "mtp*", "*.o_proj", "model.layers.1.mlp.experts.5.up_proj"]
    assert imported(quantised(GPTQ | {"ignore": harmless}), experts=True).notes == []
    (note,) = imported(quantised(GPTQ | {"ignore": [*harmless, "qkv_proj", "re:.*attn.wo"]}), experts=True).notes
    assert note.startswith("the config exempts 'qkv_proj', 're:.*attn.wo', but no layer has such a name")

"""Checkpoints, from their headers."""

import json

import pytest
from model_configs import GPTQ, LLAMA, MOE, derived, imported, options, shapes, types

from gemmsmith import InvalidInput
from gemmsmith.models.sources.safetensors import Tensor
from gemmsmith.service.imports.files import read_file, read_path

UP = "model.layers.0.mlp.up_proj"


def header(tensors):
    entries = {
        name: {"dtype": dtype, "shape": shape, "data_offsets": [0, 0]} for name, (dtype, *shape) in tensors.items()
    }
    text = json.dumps(entries | {"__metadata__": {"format": "pt"}}).encode()
    return len(text).to_bytes(8, "little") + text


def layers(tensors, config=None, **given):
    parsed = {name: Tensor(dtype=dtype, shape=shape) for name, (dtype, *shape) in tensors.items()}
    return derived(config or {}, tensors=parsed, **given)


def moe():
    weights = {"self_attn.q_proj": (512, 512), "self_attn.o_proj": (512, 512), "mlp.gate": (6, 512), "norm": (512,)}
    weights |= {"self_attn.k_proj": (256, 512), "self_attn.v_proj": (256, 512)}
    for name, shape in (("gate", (256, 512)), ("up", (256, 512)), ("down", (512, 256))):
        weights |= {f"mlp.experts.{index}.{name}_proj": shape for index in range(6)}
    tensors = {f"model.layers.0.{path}.weight": ("BF16", *shape) for path, shape in weights.items()}
    return tensors | {"model.embed_tokens.weight": ("BF16", 1001, 512)}


def test_shards_give_what_the_config_does_with_the_tied_head(tmp_path):
    tensors = list(moe().items())
    shards = {f"model-0000{index + 1}-of-00002.safetensors": dict(tensors[index::2]) for index in range(2)}
    for name, shard in shards.items():
        (tmp_path / name).write_bytes(header(shard))
    index = {"weight_map": {tensor: name for name, shard in shards.items() for tensor in shard}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "config.json").write_text(json.dumps(MOE))
    for given in ({}, {"fuse": True, "tp": 4}, {"ep": 2}):
        assert read_path(tmp_path, options(**given)).specs == imported(MOE, **given).specs
    assert "one shard" in read_path(tmp_path / name, options()).notes[-1]
    (tmp_path / name).unlink()
    with pytest.raises(InvalidInput, match=f"has no '{name}'"):
        read_path(tmp_path, options())


def test_a_file_alone_says_what_only_a_config_tells():
    found = read_file(header(moe()), options(experts=True))
    assert (found.format, [spec.name for spec in found.specs]) == ("safetensors", ["q", "k", "v", "out", "router"])
    assert "how many experts a token goes to" in found.left_out[0].reason and "a head that shares" in found.notes[0]
    with pytest.raises(InvalidInput, match="number of attention heads"):
        read_file(header(moe()), options(tp=2))


FP8 = {"a_dtype": "e4m3", "b_dtype": "e4m3", "a_from": "bf16", "out_dtype": "bf16"}
U4 = {"a_dtype": "bf16", "b_dtype": "u4", "group_size": 64, "zero_point": True}
FP4 = {"a_dtype": "bf16", "b_dtype": "e2m1"}
WEIGHT = ("F8_E4M3", 768, 512)


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({"weight": ("F32", 768, 512)}, {"dtype": "f32"}),
        ({"weight": WEIGHT, "weight_scale": ("F32",)}, FP8 | {"scale": "tensor"}),
        ({"weight": WEIGHT, "weight_scale": ("F32", 768, 1)}, FP8 | {"scale": "row"}),
        ({"weight": WEIGHT, "weight_scale_inv": ("F32", 6, 4)}, FP8 | {"scale": "block"}),
        ({"qweight": ("I32", 64, 768), "scales": ("F16", 8, 768), "qzeros": ("I32", 8, 96)}, U4),
        ({"qweight": ("I32", 512, 96), "scales": ("F16", 8, 768), "qzeros": ("I32", 8, 96)}, U4),
        (
            {"weight": ("U8", 768, 256), "weight_scale": ("F8_E4M3", 768, 32)},
            FP4 | {"group_size": 16, "scale_dtype": "e4m3"},
        ),
        (
            {"weight_packed": ("U8", 768, 256), "weight_scale": ("U8", 768, 16)},
            FP4 | {"group_size": 32, "scale_dtype": "e8m0"},
        ),
    ],
)
def test_the_tensors_tell_the_true_shape_and_format(own, expected):
    found = layers({f"{UP}.{name}": header for name, header in own.items()} | {"norm.weight": ("BF16", 512)})
    assert (shapes(found), types(found["up"])) == ("up 768 512", expected)


def test_the_config_adds_act_order_but_does_not_quantise_a_plain_tensor():
    own = {"qweight": ("I32", 64, 768), "scales": ("F16", 4, 768), "qzeros": ("I32", 4, 96), "g_idx": ("I32", 512)}
    tensors = {f"{UP}.{name}": header for name, header in own.items()} | {"model.layers.0.q_proj.weight": ("F16", 8, 8)}
    found = layers(tensors, LLAMA | {"quantization_config": GPTQ | {"desc_act": True}})
    assert found["up"]["act_order"] and types(found["q"]) == {"dtype": "f16"}
    assert "act-order" in read_file(header(tensors), options()).notes[0]


def test_gpt_oss_has_interleaved_mxfp4_experts():
    own = {"gate_up_proj_blocks": ("U8", 6, 512, 16, 16), "down_proj_blocks": ("U8", 6, 512, 8, 16)}
    tensors = {f"model.layers.0.mlp.experts.{name}": header for name, header in own.items()}
    tensors["model.layers.0.mlp.experts.down_proj_bias"] = ("BF16", 6, 512)
    assert shapes(layers(tensors)) == "expert_gate_up 512 512, expert_down 512 256"
    assert layers(tensors, {"model_type": "gpt_oss", "num_experts_per_tok": 4}, experts=True)["experts"] == FP4 | {
        **{"n": 256, "k": 512, "bias": True, "group_size": 32, "scale_dtype": "e8m0"},
        **{"groups": 6, "top_k": 4, "gate": "interleaved", "activation": "swiglu_oai"},
    }


def test_the_config_tells_how_many_gemms_lie_side_by_side():
    tensors = {"layers.0.attn.wo_a.weight": ("BF16", 1536, 256), f"{UP}.weight": ("BF16", 8, 8)}
    found = layers(tensors, {"o_groups": 4})["attn_wo_a"]
    assert (found["batch"], found["n"], found["k"], found["lda"]) == (4, 384, 256, 1024)
    assert "are missing: 'layers.*.attn.wo_a'" in read_file(header(tensors), options()).notes[0]


def test_conv1d_is_told_from_a_linear_layer_of_the_same_name():
    for shape, layout in (((96, 384), "row"), ((384, 96), None)):
        found = layers({"h.0.mlp.c_fc.weight": ("F32", *shape), "wpe.weight": ("F32", 64, 96)})
        assert (shapes(found), found["up"].get("b_layout")) == ("up 384 96", layout)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (header(moe())[:600], "ends within its header"),
        (header({"w.weight": ("F16", -1, 8)}), "damaged safetensors header at 'w.weight'"),
        (b"\xff\xff\xff\xff\0\0\0\0{", "more than the limit"),
        (header({f"{UP}.weight": ("U8", 4096, 1)}), "not read.*up_proj"),
    ],
    ids=range(4),
)
def test_a_header_that_cannot_be_read_says_why(data, message):
    with pytest.raises(InvalidInput, match=message):
        read_file(data, options())

"""Models that transformers builds. They are built in this process, since another would import PyTorch again."""

import io
import os
import resource
import subprocess
import sys

import pytest
from model_configs import BLOCK_FP8, LLAMA, MOE, derived, imported, shapes, types

from gemmsmith import InvalidInput
from gemmsmith.models import description
from gemmsmith.models.sources import builder_process, families
from gemmsmith.models.sources.config import Config
from gemmsmith.models.sources.families import FAMILIES

SMALL = MOE | {"num_hidden_layers": 2, "head_dim": 128, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
EVERY = SMALL | {"n_embd": 512, "n_head": 4, "n_layer": 2, "d_model": 512, "d_kv": 128, "num_heads": 4, "d_ff": 768}
EVERY |= {"num_layers": 2, "shared_expert_intermediate_size": 384, "mlp_only_layers": [0], "num_local_experts": 6}
EVERY |= dict.fromkeys(("attention_bias", "mlp_bias", "add_cross_attention", "is_decoder"), True)


@pytest.fixture
def builder():
    yield pytest.importorskip("gemmsmith.models.sources.builder", reason="needs the extra `models`")
    builder_process._ask.cache_clear()


@pytest.fixture
def transformers(builder, monkeypatch):
    monkeypatch.setattr(builder_process, "run", builder.describe)


@pytest.mark.parametrize(
    "changes",
    [
        *({"model_type": family} for family in FAMILIES),
        {"model_type": "t5", "is_gated_act": True},
        {"model_type": "t5", "architectures": ["T5EncoderModel"], "is_decoder": False},
        {"model_type": "qwen3", "architectures": ["Qwen3Model"]},
    ],
    ids=lambda changes: " ".join(map(str, changes.values())),
)
def test_a_family_is_what_transformers_builds(transformers, monkeypatch, changes):
    config = EVERY | changes
    own, model = derived(config, fuse=True, experts=True), builder_process.build(Config(config))
    monkeypatch.setattr(description, "FAMILIES", {})
    monkeypatch.setattr(builder_process, "build", lambda _: model)
    assert list(derived(config, fuse=True, experts=True).items()) == list(own.items())
    built = {path for layer in model.layers for path in (layer.path, *model.aliases.get(layer.path, ()))}
    if "architectures" not in changes:  # a bare model's paths lack their first part
        paths = {layer.path for layer in FAMILIES[config["model_type"]](Config(config)) if layer.groups == 1}
        assert paths <= built


def test_a_model_that_predicts_no_tokens_has_no_head():
    for family, name in (("bert", "BertModel"), ("llama", "LlamaForSequenceClassification"), ("t5", "T5EncoderModel")):
        assert [*derived(EVERY | {"model_type": family, "architectures": [name]})][-1] == "down"
    for name in ("GPT2LMHeadModel", "GPT2DoubleHeadsModel"):
        assert "head" in derived(EVERY | {"model_type": "gpt2", "architectures": [name]})


def test_listing_a_models_workloads_runs_none_of_its_code():
    torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
    from gemmsmith.torch import workloads

    normed, experts = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(8, 8)), torch.nn.Module()
    normed.parametrizations.weight.register_forward_hook(lambda *_: pytest.fail("a weight was computed"))
    experts.up_proj, experts.down_proj = (torch.nn.Parameter(torch.ones(2, 8, 8)) for _ in range(2))
    experts.act_fn = lambda _: pytest.fail("an activation was tried")
    model = torch.nn.Sequential(normed, experts, torch.nn.LazyLinear(8), torch.nn.Linear(8, 16))
    assert [(row["n"], row["k"]) for row in workloads(model, m=1)] == [(16, 8)]


def test_latent_attention_and_shared_experts_are_divided_as_engines_do(transformers):
    config = LLAMA | {"model_type": "deepseek_v3", "num_key_value_heads": 4, "first_k_dense_replace": 1}
    config |= {"q_lora_rank": 96, "kv_lora_rank": 32, "n_routed_experts": 16, "moe_intermediate_size": 256}
    layers = derived(config | {"quantization_config": BLOCK_FP8}, tp=2, ep=2, fuse=True)
    assert shapes(layers) == (
        "q_a 96 512, q_b 384 96, kv_a 96 512, kv_b 512 32, out 512 256, gate_up 768 512, down 512 384, "
        "router 16 512, experts 256 512, shared_gate_up 256 512, shared_down 512 128, head 501 512"
    )
    assert (layers["experts"]["groups"], layers["experts"]["top_k"]) == (8, 8)
    assert [name for name, layer in layers.items() if layer.get("scale") != "block"] == ["router", "head"]


def test_the_experts_own_activation_is_found_by_trying_it(transformers):
    config = SMALL | {"model_type": "gpt_oss", "num_local_experts": 6}
    whole = {"n": 768, "k": 512, "bias": True, "b_layout": "row", "groups": 6, "top_k": 2, "dtype": "bf16"}
    assert derived(config, experts=True)["experts"] == whole | {"gate": "interleaved", "activation": "swiglu_oai"}
    layers = derived(config | {"quantization_config": {"quant_method": "mxfp4"}})
    assert [name for name, layer in layers.items() if "group_size" in layer] == ["expert_gate_up", "expert_down"]
    (row,) = imported(MOE | {"model_type": "glm4_moe", "hidden_act": "prelu"}, experts=True).left_out
    assert "has an activation that this gemmsmith has no kernel for" in row.reason


def test_a_multimodal_model_names_its_towers_and_knows_its_checkpoints_paths(transformers):
    vision = {"model_type": "siglip_vision_model", "num_hidden_layers": 1, "vision_use_head": False}
    settings = {"quant_method": "fp8", "modules_to_not_convert": ["vision_tower", "language_model.model.*.mlp"]}
    config = {"model_type": "llava", "text_config": LLAMA, "vision_config": vision, "quantization_config": settings}
    plain = [name for name, layer in derived(config, fuse=True).items() if types(layer) == {"dtype": "bf16"}]
    assert plain == ["gate_up", "down", "head", "vision_qkv", "vision_out", "vision_up", "vision_down"]
    assert "--tp leaves them whole: vision_k" in imported(config, tp=2).notes[-1]


@pytest.mark.parametrize("changes", [{}, {"expert_dtype": "fp4"}])
def test_it_is_mentioned_when_unusual_layers_are_assumed_to_be_quantised(transformers, changes):
    config = LLAMA | changes | {"model_type": "mamba", "num_hidden_layers": 1, "quantization_config": BLOCK_FP8}
    assert "assumed that these are quantised: mixer_in_proj, x_proj" in imported(config).notes[0]
    listing = BLOCK_FP8 | {"modules_to_not_convert": ["x_proj"]}
    assert imported(config | {"quantization_config": listing}).notes == []


def test_a_joined_module_has_the_format_of_its_parts(transformers):
    text = {"num_hidden_layers": 1, "moe_layer_freq": [0], "hidden_size": 256, "dense_intermediate_size": 384}
    config = {"model_type": "minimax_m3_vl", "text_config": text, "vision_config": {"num_hidden_layers": 1}}

    def with_fp8(*parts):
        layers = {f"language_model.model.layers.0.mlp.{part}_proj": {"quant_algo": "FP8"} for part in parts}
        return config | {"quantization_config": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}

    layers = derived(with_fp8("gate", "up"))
    assert shapes({name: layer for name, layer in layers.items() if "scale" in layer}) == "gate_up 768 256"
    (row,) = imported(with_fp8("up")).left_out
    assert "gate_up (n=768, k=256) is joined from parts that are unquantised and FP8" in row.reason


def test_deepseek_v4_has_gemms_side_by_side_and_compressors_in_16_bits(transformers):
    config = {"model_type": "deepseek_v4", "num_hidden_layers": 1, "compress_ratios": [128], "dtype": "bfloat16"}
    config |= {"num_attention_heads": 8, "head_dim": 128, "o_groups": 4, "o_lora_rank": 384, "n_routed_experts": 8}
    apart = {"n": 384, "k": 256, "lda": 1024, "ldd": 1536}
    assert derived(config)["o_a_proj"] == apart | {"dtype": "bf16", "batch": 4, "stride_a": 256, "stride_d": 384}

    found = imported(config := config | {"quantization_config": BLOCK_FP8})
    functions = {spec.name: spec.workloads[0] for spec in found.specs}
    assert (apart | {"scale": "block"}).items() <= functions["o_a_proj"].fields().items()
    assert (functions["o_a_proj"].batch, found.counts["o_a_proj"]) == (1, 4)
    assert functions["compressor_kv_proj"].b_dtype == functions["compressor_gate_proj"].b_dtype == "bf16"
    assert "o_a_proj" not in derived(config, engine="vllm")


def test_spaces_around_a_configs_words_change_nothing(monkeypatch):
    monkeypatch.setattr(builder_process, "find_spec", lambda _: None)
    typed = {"model_type": " Qwen3_moe ", "hidden_act": "silu ", "quantization_config": {"quant_method": " fp8"}}
    clean = MOE | {"quantization_config": {"quant_method": "fp8"}}
    assert imported(MOE | typed, experts=True) == imported(clean, experts=True)


def test_an_unknown_model_type_is_read_as_the_architecture_that_it_names(transformers):
    found = imported(LLAMA | {"model_type": "home_made", "architectures": ["LlamaForCausalLM"]})
    assert found.specs == imported(LLAMA).specs
    assert "assumed to have the layers of transformers' LlamaForCausalLM" in found.notes[0]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "home_made"}, "'home_made' is unknown to transformers.*give the checkpoint's folder"),
        ({"model_type": "vit", "hidden_size": "wide"}, "cannot build this vit config .*hidden_size"),
        ({"model_type": "llava", "text_config": {"num_hidden_layers": 10**9}}, "more than the limit of 1,000"),
        ({"model_type": "swin", "depths": [2, 10**9, 2, 2]}, "depths is 1000000000, more than the limit of 1,000"),
    ],
)
def test_a_config_that_cannot_be_built_says_why(transformers, config, message):
    with pytest.raises(InvalidInput, match=message):
        imported(config)


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setattr(builder_process, "find_spec", lambda _: None)
    monkeypatch.setattr(families, "MAX_BLOCKS", 10)
    assert len(imported(LLAMA | {"num_hidden_layers": 10**9}).specs) == 8
    with pytest.raises(InvalidInput, match=r"install gemmsmith\[models\]"):
        imported({"model_type": "vit"})


def test_the_builder_is_capped_gets_no_code_to_load_and_is_asked_once_for_each_config(builder, monkeypatch, capsys):
    asked, caps = [], {}

    def in_this_process(command, input, env, **_):
        asked.append(env["HF_HUB_OFFLINE"])
        monkeypatch.setattr(sys, "stdin", io.BytesIO(input))
        builder.serve(builder.describe, builder_process.ANSWER)
        return subprocess.CompletedProcess(command, 0, capsys.readouterr().out.encode())

    monkeypatch.setattr(subprocess, "run", in_this_process)
    monkeypatch.setattr(resource, "setrlimit", lambda kind, limits: caps.update({kind: limits[0]}))
    config = {"model_type": "vit", "num_hidden_layers": 1, "auto_map": {"AutoModel": "modeling_own.Model"}}
    config |= {"attn_implementation": "someone/kernel", "architectures": ["ViTForImageClassification"]}
    for fuse, attention in ((True, "qkv 2304 768"), (False, "q 768 768, k 768 768, v 768 768")):
        others = "out 768 768, up 3072 768, down 768 3072, classifier 2 768"
        assert shapes(derived(config, fuse=fuse)) == f"{attention}, {others}"
        with pytest.raises(InvalidInput, match="'home_made' is unknown to transformers"):
            imported({"model_type": "home_made"}, fuse=fuse)
    assert asked == ["1", "1"]
    assert caps == {resource.RLIMIT_DATA: 4 << 30, resource.RLIMIT_CPU: 100}


def test_the_builders_process_runs_no_code_of_the_repository_and_is_stopped_in_time(tmp_path, monkeypatch):
    for folder in ("repository", "installation"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "torch.py").write_text(f"raise SystemExit('the {folder} was run')")
    monkeypatch.chdir(tmp_path / "repository")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "installation"), prepend=os.pathsep)
    with pytest.raises(InvalidInput, match=r"stopped with code 1.*the installation was run"):
        builder_process.run({})
    monkeypatch.setattr(builder_process, "MAX_SECONDS", 0.001)
    with pytest.raises(InvalidInput, match=r"more than the limit of 0\.001 s"):
        builder_process.run({})

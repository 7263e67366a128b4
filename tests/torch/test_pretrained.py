"""`from_pretrained` on tiny checkpoints, with kernels that are computed on the CPU from their launches' arguments."""

# ruff: noqa: F811 (tests take the fixtures that are imported)

import copy
import json
import pickle
import re
import weakref
from dataclasses import replace

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
transformers = pytest.importorskip("transformers", reason="needs transformers, an optional extra")

import quantised_checkpoints as checkpoints  # noqa: E402
from quantised_checkpoints import CASES, check_logits, check_weights, edit_config, edit_tensors, write  # noqa: E402
from quantised_fixtures import DOWN, EXPERT, NARROW, gpu, having, originals, written  # noqa: E402, F401
from quantised_gpu import function_for  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from tiny_models import CONFIGS, distance, logits, tiny  # noqa: E402

from gemmsmith import GemmsmithError, InvalidInput  # noqa: E402
from gemmsmith.torch import from_pretrained, swap, tune  # noqa: E402
from gemmsmith.torch.pretrained import loader  # noqa: E402
from gemmsmith.torch.pretrained.matrix import QuantisedMatrix  # noqa: E402


def quantised_launches(gpu):
    return [w for w in gpu.launches if w.b_dtype != w.given_a_dtype]


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_gives_the_logits_of_its_dequantised_model(gpu, written, tmp_path, monkeypatch, name):
    stock = written(name)
    with monkeypatch.context() as patch:
        patch.setattr(QuantisedMatrix, "dequantised", lambda _: pytest.fail("a matrix was dequantised"))
        model = from_pretrained(tmp_path, m=8)
        check_logits(model, stock, CASES[name])
    check_weights(model, stock)
    assert quantised_launches(gpu)
    assert model.num_parameters() == stock.num_parameters()

    held = {key: parameter.dtype for key, parameter in model.named_parameters() if parameter.ndim > 1}
    quantised = {key for key in held if re.fullmatch(CASES[name].layers, key.rpartition(".")[0])}
    assert (quantised, set(held.values())) == (set(), {CASES[name].dtype})


@pytest.mark.parametrize("name", ["experts_fp8_block", "experts_mxfp8", "experts_gpt_oss"])
def test_transformers_reads_the_same_weights_from_a_checkpoint(written, tmp_path, name):
    stock = written(name)
    edit_config(tmp_path, quantization_config=CASES[name].config | {"dequantize": True})
    with pytest.MonkeyPatch.context() as patch:  # which asks for Accelerate, though dequantising needs none
        for quantiser in ("finegrained_fp8.FineGrainedFP8", "mxfp4.Mxfp4"):
            patch.setattr(f"transformers.quantizers.quantizer_{quantiser}HfQuantizer.validate_environment", dict)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=False).state_dict()
    assert max(distance(theirs[key], tensor) for key, tensor in stock.state_dict().items()) < 0.004


def test_a_checkpoint_in_16_bits_is_tuned_as_its_model_is(gpu, tmp_path):
    (stock := tiny("llama", torch.bfloat16)).save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, m=8, attn_implementation="eager")
    with torch.no_grad():
        assert distance(logits(model), logits(stock)) < 0.02
    assert {(w.b_dtype, w.gate) for w in gpu.tuned} == {("bf16", "none"), ("bf16", "halves")}
    assert (type(model), model.config._attn_implementation) == (type(stock), "eager")


def test_layers_that_the_checkpoint_leaves_alone_stay_so(gpu, tmp_path):
    case = replace(CASES["w4a16"], layers=r".*\.(q|o|gate|up)_proj")
    stock, model = write(case, tmp_path), from_pretrained(tmp_path, m=8)
    check_logits(model, stock, case)
    assert sorted((w.b_dtype, w.gate) for w in quantised_launches(gpu)) == [("s4", "halves"), *[("s4", "none")] * 2]
    assert torch.equal(model.get_submodule(DOWN).weight.float(), stock.get_submodule(DOWN).weight)


@pytest.mark.parametrize(
    ("family", "name", "layers", "launches"),
    [
        ("gpt2", "gptq", r".*\.c_\w+", 4),  # whose Conv1D is transposed
        ("falcon", "w4a16", r".*(query_key_value|dense\w*)", 4),  # whose layers are a subclass
        ("phi3", "fp8_block", r".*_proj", 4),  # whose layers are fused already
        ("llama", "mxfp4", r".*_proj|lm_head|.*embed_tokens", 5),
        ("qwen3_moe", "fp8_block", r".*_proj|.*gate", 3),  # whose router multiplies in its own code
    ],
)
def test_other_kinds_of_layer_are_read(gpu, tmp_path, monkeypatch, family, name, layers, launches):
    monkeypatch.setitem(CONFIGS, "falcon", {})
    case = replace(CASES[name], family=family, layers=layers, sizes=NARROW)
    stock = write(case, tmp_path)
    check_logits(from_pretrained(tmp_path, m=8), stock, case)
    assert len(quantised_launches(gpu)) == launches


def test_a_model_whose_layers_multiply_in_their_own_way_is_refused(gpu, tmp_path, monkeypatch):
    monkeypatch.setitem(CONFIGS, "falcon", {})
    write(replace(CASES["w4a16"], family="falcon", layers=r".*dense\w*", sizes=NARROW), tmp_path)
    clamped = "transformers.models.falcon.modeling_falcon.FalconLinear.forward"
    monkeypatch.setattr(clamped, lambda self, x: (x @ self.weight.T).clamp(-8, 8))
    with pytest.raises(InvalidInput, match=r"is a FalconLinear, .* most of the model would have to be dequantised"):
        from_pretrained(tmp_path, m=8)


def test_awq_divides_an_activation_by_its_scales(gpu, tmp_path):
    case = replace(CASES["awq"], family="gpt_neox", layers=r".*dense\w*", sizes=NARROW)
    stock, scales = write(case, tmp_path), checkpoints.steps(128, size=1).half()
    edit_tensors(tmp_path, lambda tensors: tensors.update({"gpt_neox.layers.0.mlp.act.scales": scales}))
    stock.gpt_neox.layers[0].mlp.dense_4h_to_h.weight /= scales
    check_logits(from_pretrained(tmp_path, m=8), stock, case)


@pytest.mark.parametrize("turned", [False, True])
def test_fp8_experts_may_be_stacked_either_way_round(gpu, written, tmp_path, turned):
    def stack(tensors):
        for name, parts in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
            for ending in ("", "_scale_inv"):
                keys = [[f"{path}.{expert}.{part}.weight{ending}" for part in parts] for expert in range(3)]
                stacked = torch.stack([torch.cat([tensors.pop(key) for key in group]) for group in keys])
                tensors[f"{path}.{name}{ending}"] = stacked.mT if turned else stacked

    stock, path = written("experts_fp8_block"), "model.layers.0.mlp.experts"
    edit_tensors(tmp_path, stack)
    source = from_pretrained(tmp_path, m=8).get_submodule(path).source
    for operand, name in (("b", "gate_up_proj"), ("down", "down_proj")):
        assert torch.equal(source.matrix(operand, 2).dequantised(), stock.get_parameter(f"{path}.{name}")[2])


def in_shards(folder):
    tensors, files = load_file(folder / "model.safetensors"), {}
    for index in range(2):  # a layer's tensors are in both
        part = dict(list(tensors.items())[index::2])
        checkpoints.save(part, folder / f"model-{index}.safetensors")
        files |= dict.fromkeys(part, f"model-{index}.safetensors")
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def as_autogptq_saves_it(folder):
    edit_tensors(folder, lambda tensors: tensors.update({f"{DOWN}.bias": torch.zeros(256).half()}))
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-128g.safetensors")
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 128, "desc_act": false, "sym": false}')
    edit_config(folder, quantization_config=None)


def with_look_around(folder):
    groups = {"all": CASES["w4a16"].config["config_groups"]["group_0"] | {"targets": ["re:(?!lm_head).*"]}}
    edit_config(folder, quantization_config=CASES["w4a16"].config | {"config_groups": groups})


@pytest.mark.parametrize(
    ("name", "change"), [("fp8_block", in_shards), ("gptq", as_autogptq_saves_it), ("w4a16", with_look_around)]
)
def test_a_checkpoint_may_be_saved_in_other_ways(gpu, written, tmp_path, name, change):
    stock = written(name)
    change(tmp_path)
    check_logits(from_pretrained(tmp_path, m=8), stock, CASES[name])
    assert len(quantised_launches(gpu)) == 4


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "is bitsandbytes fp4, which no kernel takes"),
        ({"quant_method": "hqq"}, "is quantised by hqq, which no kernel takes"),
        (checkpoints.GPTQ | {"bits": 3}, "is 3-bit GPTQ, which no kernel takes"),
        (checkpoints.GPTQ | {"checkpoint_format": "marlin"}, "is in marlin layout"),
        (checkpoints.GPTQ | {"rotation": "hadamard"}, "rotates activations"),
        (checkpoints.NVFP4 | {"transform_config": {"config_groups": {"u": {"apply": [{}]}}}}, "rotates activations"),
        ({"quant_method": "awq", "version": "gemv"}, "is in AWQ's gemv layout"),
        (checkpoints.BLOCKS | {"weight_block_size": [64, 64]}, "block of 64 × 64, which no kernel takes"),
        (checkpoints.compressed(checkpoints.INT8, **checkpoints.W4), "int4 by group times int8, which no kernel"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "is ModelOpt's NVFP4_AWQ, which no kernel takes"),
    ],
)
def test_a_format_with_no_kernel_is_refused_from_its_config_alone(gpu, tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": config}))
    with pytest.raises(InvalidInput, match=message):
        from_pretrained(tmp_path)


def without(name):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.pop(name))


def declaring(config):
    return lambda folder: edit_config(folder, quantization_config=config)


def cut_short(folder):
    (path := folder / "model.safetensors").write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("gptq", cut_short, "download it again"),
        ("awq", declaring(CASES["awq"].config | {"group_size": 32}), r"scales has shape \(4, 256\), but 4-bit AWQ"),
        ("gptq", having(f"{DOWN}.g_idx", torch.zeros(256).int()), "g_idx that does not divide its 256 inputs"),
        ("gptq", without("model.norm.weight"), "model.norm.weight is missing"),
        ("awq", declaring(checkpoints.GPTQ | {"group_size": 64}), "qweight has shape"),
        ("w4a16", having(f"{DOWN}.weight_zero_point", torch.ones(32, 2).int()), "says that it is symmetric"),
        ("nvfp4", having(f"{DOWN}.pre_quant_scale", torch.ones(256)), "'pre_quant_scale', which is no part of NVFP4"),
        ("fp8_block", without(f"{DOWN}.weight_scale_inv"), "has no scales or weight_scale_inv"),
        ("fp8_block", declaring(None), "is quantised, but no quantization_config says how"),
        ("experts_fp8_block", without(f"{EXPERT}.weight"), "has only 8 of its experts' 9 matrices quantised"),
    ],
)
def test_a_damaged_checkpoint_is_refused_before_anything_is_tuned(gpu, written, tmp_path, name, damage, message):
    written(name)
    damage(tmp_path)
    with pytest.raises(InvalidInput, match=message):
        from_pretrained(tmp_path, m=8)
    assert not gpu.tuned


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"m": "many"}, "m"),
        ({"dtype": torch.float32}, "dtype"),
        ({"device_map": "cpu"}, "device_map"),
        ({"device_map": {"model": 0, "lm_head": 1}}, "device_map"),
        ({"device_map": 0, "device": 1}, "device_map"),
        ({"quantization_config": {}}, "quantization_config"),
        ({"bundle": {}, "trials": 2}, "bundle"),
    ],
)
def test_an_argument_that_cannot_apply_is_named(gpu, written, tmp_path, options, field):
    written("fp8_block")
    with pytest.raises(InvalidInput) as raised:
        from_pretrained(tmp_path, **options)
    assert raised.value.field == field


def test_a_device_map_may_name_one_gpu(monkeypatch):
    monkeypatch.setattr(loader, "_gpu", str)
    monkeypatch.setattr(
        "gemmsmith.torch.pretrained.stock_model.load_model", lambda *given: loads.append(given) or model
    )
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("LOCAL_RANK", "3")
    loads, model = [], torch.nn.Identity()
    for device_map in ("auto", 1, torch.device("cuda:2"), "cuda", {"model": 4, "lm_head": "cuda:4"}):
        from_pretrained("any", bundle={}, device_map=device_map)
    assert [(device, options) for _, _, device, _, options in loads] == [(f"cuda:{index}", {}) for index in range(5)]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(InvalidInput, match="device_map: should name one GPU"):
        from_pretrained("any", bundle={}, device_map="auto")


def test_parameters_are_counted_in_any_part_or_copy_and_keep_no_weights_alive(gpu, written, tmp_path):
    stock, model = written("fp8_block"), from_pretrained(tmp_path, m=8)
    assert model.model.num_parameters(exclude_embeddings=True) == stock.model.num_parameters(exclude_embeddings=True)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other.lm_head.requires_grad_()
        assert other.num_parameters() == stock.num_parameters()
        assert other.num_parameters(only_trainable=True) == stock.lm_head.weight.numel()
    assert model.num_parameters(only_trainable=True) == 0
    weight = weakref.ref(other.lm_head.weight)
    del other
    assert weight() is None


@pytest.mark.parametrize(
    ("name", "shown"), [("gptq", "INT4 in groups of 128†"), ("mxfp4", "MXFP4†"), ("fp8_block", "FP8 by block")]
)
def test_the_report_has_each_format_and_says_if_its_rival_was_in_16_bits(gpu, written, tmp_path, capsys, name, shown):
    written(name)
    outcomes = swap(from_pretrained(tmp_path, m=8), {w.id: function_for(w.replace(m=1)) for w in gpu.tuned})
    report = capsys.readouterr().out
    assert re.search(rf"down_proj +\d+ × \d+ +{shown}  ", report)
    assert ("its 16-bit GEMM" in report) == ("× 16-bit cuBLASLt" in outcomes[0].reason) == shown.endswith("†")


def test_a_bundle_stands_in_for_tuning_if_it_serves_every_quantised_layer(gpu, written, tmp_path):
    written("fp8_block")
    expected, count = logits(from_pretrained(tmp_path, m=8)), len(gpu.tuned)
    bundle = {w.default_name: function_for(w.replace(m=1)) for w in gpu.tuned}
    assert torch.equal(logits(from_pretrained(tmp_path, bundle=bundle)), expected)
    assert len(gpu.tuned) == count
    with pytest.raises(GemmsmithError, match="q_proj is quantised, and has no kernel"):
        from_pretrained(tmp_path, bundle={})


def test_a_quantised_model_survives_what_users_do_to_models(gpu, written, tmp_path):
    stock, model = written("w4a16"), from_pretrained(tmp_path, m=8)
    expected = logits(model)
    assert model.generate(torch.tensor([[3, 4]]), min_new_tokens=2, max_new_tokens=2).shape == (1, 4)
    assert torch.equal(logits(copy.deepcopy(model)), expected)
    check_logits(pickle.loads(pickle.dumps(model)), stock, CASES["w4a16"])
    with torch.autocast("cpu", torch.float16):
        assert model.get_submodule(DOWN)(torch.ones(256)).dtype == torch.float16
    with pytest.raises(GemmsmithError, match="cannot be saved"):
        model.save_pretrained(tmp_path / "again")
    tune(model, m=8)
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("name", ["gptq_act_order", "experts_gpt_oss"])
def test_gradients_flow_through_quantised_layers(gpu, written, tmp_path, name):
    def gradient(model):
        x = torch.linspace(-40, 40, 4 * 256).sin().view(1, 4, 256).to(model.dtype).requires_grad_()
        model(inputs_embeds=x).logits.float().square().sum().backward()
        return x.grad

    stock = written(name)
    assert distance(gradient(from_pretrained(tmp_path, m=8)), gradient(stock)) < CASES[name].rounding

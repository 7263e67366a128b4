"""`from_pretrained` drops nothing that a checkpoint, its model's code or a later edit says: it obeys, or it raises."""

# ruff: noqa: F811 (tests take the fixtures that are imported)

import copy
import io
import json
import pickle
from dataclasses import replace
from functools import partial

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
transformers = pytest.importorskip("transformers", reason="needs transformers, an optional extra")

import quantised_checkpoints as checkpoints  # noqa: E402
import safetensors.torch  # noqa: E402
from quantised_checkpoints import CASES, INVERSE, W4, check_logits, edit_config, edit_tensors, write  # noqa: E402
from quantised_fixtures import DOWN, EXPERT, NARROW, gpu, having, originals, written  # noqa: E402, F401
from tiny_models import CONFIGS, distance, logits, tiny  # noqa: E402
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts  # noqa: E402

from gemmsmith import GemmsmithError, InvalidInput  # noqa: E402
from gemmsmith.torch import from_pretrained, swap, tune  # noqa: E402

pytestmark = pytest.mark.usefixtures("gpu")

BLOCK, EXPERTS, ONES = "model.layers.0", "model.layers.0.mlp.experts", torch.ones(256)


def loaded(folder, **options):
    return from_pretrained(folder, m=8, **options)


@pytest.mark.parametrize(
    "after",
    [
        lambda d: torch.nn.functional.rms_norm(d, d.shape[-1:]),
        lambda d: d * 1.01,
        lambda d: d.clamp(-100, 100),
        lambda d: d + 0.01,
    ],
)
def test_experts_that_do_more_than_a_kernel_are_refused(written, tmp_path, monkeypatch, after):
    written("experts_fp8_block")
    stock = Qwen3MoeExperts.forward.__wrapped__
    monkeypatch.setattr(Qwen3MoeExperts.forward, "__wrapped__", lambda *inputs: after(stock(*inputs)))
    with pytest.raises(InvalidInput, match="Qwen3MoeExperts computes something else than the kernel"):
        loaded(tmp_path, experts_implementation="eager")


@pytest.mark.skipif("muse_spark_text" not in transformers.CONFIG_MAPPING, reason="needs a later transformers")
def test_experts_never_lose_the_norm_that_follows_each(tmp_path):
    sizes = {"num_local_experts": 2, "num_experts_per_tok": 2, "moe_hidden_size": 128, "moe_intermediate_size": 128}
    sizes |= NARROW | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 96}
    config = transformers.AutoConfig.for_model("muse_spark_text", **sizes, mlp_layer_types=["sparse"])
    transformers.AutoModel.from_config(config).bfloat16().save_pretrained(tmp_path, save_original_format=False)

    def quantise(tensors):
        for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            tensors[key] = tensors[key].to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = torch.ones(2, tensors[key].shape[1] // 128, 1)

    edit_tensors(tmp_path, quantise)
    edit_config(tmp_path, quantization_config=checkpoints.BLOCKS)
    with pytest.raises(InvalidInput, match="no kernel can stand in for it: MuseSparkExperts computes something else"):
        loaded(tmp_path)


def test_experts_of_one_kind_are_compared_once(tmp_path, monkeypatch):
    write(replace(CASES["experts_fp8_block"], sizes=NARROW | {"num_hidden_layers": 3}), tmp_path)
    stock, calls = Qwen3MoeExperts.forward.__wrapped__, []
    monkeypatch.setattr(Qwen3MoeExperts.forward, "__wrapped__", lambda *inputs: calls.append(1) or stock(*inputs))
    loaded(tmp_path, experts_implementation="eager")
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("family", "name", "layers", "kind", "forward"),
    [
        ("gpt2", "gptq", r".*\.c_\w+", "pytorch_utils.Conv1D", lambda self, x: 2 * x @ self.weight + self.bias),
        (
            *("falcon", "w4a16", r".*dense\w*", "models.falcon.modeling_falcon.FalconLinear"),
            lambda self, x: (x @ self.weight.T).float(),
        ),
    ],
)
def test_a_linear_layer_is_judged_by_its_result(tmp_path, monkeypatch, family, name, layers, kind, forward):
    monkeypatch.setitem(CONFIGS, "falcon", {})
    write(replace(CASES[name], family=family, layers=layers, sizes=NARROW), tmp_path)
    monkeypatch.setattr(f"transformers.{kind}.forward", forward)
    with pytest.raises(InvalidInput, match=kind.rpartition(".")[2]):
        loaded(tmp_path)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("experts_fp8_block", f"{EXPERTS}.post_expert_norm.weight"),
        ("experts_gpt_oss", f"{EXPERTS}.post_expert_norm.weight"),
        ("experts_fp8_block", f"{EXPERTS}.1.gain"),
        ("experts_fp8_block", f"{EXPERT}.bias"),
        ("gptq", f"{DOWN}.bias"),
        ("gptq", f"{DOWN}.lora_A.weight"),
        ("gptq", f"{BLOCK}.self_attn.q_norm.weight"),
        ("gptq", "model.embed_norm.weight"),
        ("gptq", "model.layers.1.input_layernorm.weight"),
        ("gptq", "lm_head.bias"),
    ],
)
def test_a_tensor_that_nothing_uses_is_refused(gpu, written, tmp_path, name, key):
    written(name)
    having(key, ONES)(tmp_path)
    with pytest.raises(InvalidInput, match=r"has no place in the model|has a bias, but"):
        loaded(tmp_path)
    assert not gpu.tuned


@pytest.mark.parametrize("options", [{}, {"model_class": transformers.AutoModel}])
@pytest.mark.parametrize("key", [f"{BLOCK}.mlp.norm.weight", f"{BLOCK}.self_attn.v_bias", "model.norm.bias"])
def test_so_is_one_in_a_checkpoint_that_is_not_quantised(tmp_path, key, options):
    tiny("llama", torch.bfloat16).save_pretrained(tmp_path)
    having(key, ONES)(tmp_path)
    with pytest.raises(InvalidInput, match="has no place in the model"):
        loaded(tmp_path, **options)


def test_tensors_that_could_not_change_the_result_are_passed_over(written, tmp_path):
    stock = written("fp8_block")
    keys = [f"{BLOCK}.self_attn.{name}" for name in ("k_scale", "v_proj.v_scale", "rotary_emb.inv_freq")]
    keys += ["model.layers.1.enorm.weight", "mtp.fc.weight", "v_head.summary.weight"]
    edit_tensors(tmp_path, lambda tensors: tensors.update({key: ONES.clone() for key in keys}))
    edit_config(tmp_path, num_nextn_predict_layers=1)
    check_logits(loaded(tmp_path), stock, CASES["fp8_block"])
    ids = torch.tensor([[3, 4]])
    assert distance(loaded(tmp_path, model_class=transformers.AutoModel)(ids)[0], stock.model(ids)[0]) < 0.12


def test_a_model_may_leave_out_other_heads_or_be_asked_for_fewer_blocks(tmp_path):
    transformers.BertForPreTraining(tiny("bert").config).bfloat16().save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=["BertForMaskedLM"])  # as the original BERT's has it
    assert len(loaded(tmp_path, num_hidden_layers=1).bert.encoder.layer) == 1
    tiny("bart", torch.bfloat16).save_pretrained(tmp_path)  # whose head has a tensor at the top
    assert type(loaded(tmp_path, model_class=transformers.AutoModel)) is transformers.BartModel


@pytest.mark.parametrize(
    ("per", "family", "beside"), [("tensor", "llama", True), ("block", "llama", False), ("row", "qwen3_moe", False)]
)
def test_gptqmodels_fp8_weights_are_divided_by_their_scales(tmp_path, per, family, beside):
    config = INVERSE | {"weight_scale_method": per, "weight_block_size": [128, 128] if per == "block" else None}
    case = checkpoints.Case(partial(checkpoints.inverse_fp8, per=per), config, family)
    stock = write(case, tmp_path)
    if beside:
        (tmp_path / "quantize_config.json").write_text(json.dumps(config))
        edit_config(tmp_path, quantization_config={"quant_method": "fp8"})
    check_logits(loaded(tmp_path), stock, case)


@pytest.mark.parametrize(
    "groups",
    [
        [("Linear", 4), ("re:.*down_proj", 8)],
        [("re:.*_proj", 4), (DOWN, 8)],
        [("re:.*proj", 4), ("re:.*down_proj", 8)],
        [("Linear", 4), (DOWN, 4), (DOWN, 8)],
    ],
)
def test_a_name_beats_a_pattern_and_a_pattern_a_class(tmp_path, groups):
    schemes = {str(at): {"targets": [to], "weights": W4 | {"num_bits": bits}} for at, (to, bits) in enumerate(groups)}
    case = checkpoints.Case(
        lambda n, k: checkpoints.packed(n, k, bits=8 if k == 128 else 4),
        CASES["w4a16"].config | {"config_groups": schemes},
        sizes={"intermediate_size": 128},
    )
    stock, model = write(case, tmp_path), loaded(tmp_path)
    check_logits(model, stock, case)
    assert model.get_submodule(DOWN).fields["b_dtype"] == "s8"


def test_a_group_may_target_another_class(tmp_path):
    schemes = {
        to: {"targets": [to], "weights": W4 | {"num_bits": bits}} for to, bits in (("Linear", 4), ("Embedding", 8))
    }
    case = checkpoints.Case(
        lambda n, k: checkpoints.packed(n, k, bits=8 if n == 96 else 4),
        CASES["w4a16"].config | {"config_groups": schemes},
        layers=r".*_proj|.*embed_tokens",
        sizes={"vocab_size": 96},
    )
    stock = write(case, tmp_path)
    check_logits(loaded(tmp_path), stock, case)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (checkpoints.BLOCKS | {"scale_bias": 7}, "setting scale_bias = 7"),
        (checkpoints.BLOCKS | {"signed": False}, "setting signed = False"),
        (checkpoints.BLOCKS | {"fmt": "e4m3fnuz"}, "is FP8 in e4m3fnuz"),
        (INVERSE | {"weight_scale_semantics": "log"}, "setting weight_scale_semantics = 'log'"),
        (checkpoints.GPTQ | {"pack_dtype": "int16"}, "setting pack_dtype = 'int16'"),
        (checkpoints.GPTQ | {"adapter": {"rank": 32}}, "setting adapter"),
        (checkpoints.GPTQ | {"dynamic": {".*": {"krot": 8}}}, r"setting dynamic\.\.\*\.krot"),
        (checkpoints.compressed(**W4, sub_block_structure=[1, 16]), "group_0.weights.sub_block_structure"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "is in AWQ's llm-awq layout"),
        ({"quant_method": "awq", "w_bit": 3}, "is 3-bit AWQ"),
    ],
)
def test_a_setting_that_could_change_the_arithmetic_is_refused(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": config}))
    with pytest.raises(InvalidInput, match=message):
        loaded(tmp_path)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("gptq", lambda: transformers.GPTQConfig(4, sym=False, dataset="c4", meta={"quantizer": ["x"]}).to_dict()),
        ("awq", lambda: transformers.AwqConfig(4, 64).to_dict()),
        ("fp8_block", lambda: transformers.FineGrainedFP8Config().to_dict() | {"weight_per_tensor": False}),
        ("experts_gpt_oss", lambda: transformers.Mxfp4Config().to_dict()),
        ("w4a16", lambda: checkpoints.compressed(**W4, observer="mse") | {"quantization_status": "compressed"}),
    ],
)
def test_the_harmless_settings_of_real_checkpoints_are_accepted(written, tmp_path, name, config):
    stock = written(name)
    edit_config(tmp_path, quantization_config=config())
    check_logits(loaded(tmp_path), stock, CASES[name])


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("fp8_weights_only", f"{DOWN}.weight", torch.nan),
        ("experts_fp8_block", f"{EXPERT}.weight", torch.nan),
        ("fp8_block", f"{DOWN}.weight_scale_inv", torch.inf),
        ("fp8_inverse_row", f"{DOWN}.weight_scale_inv", 0),
        ("gptq", f"{DOWN}.scales", torch.nan),
        ("nvfp4", f"{DOWN}.weight_scale", torch.nan),
        ("mxfp4", f"{DOWN}.weight_scale", 255),
    ],
)
def test_a_weight_that_is_not_a_number_is_refused(written, tmp_path, name, key, value):
    written(name)
    edit_tensors(tmp_path, lambda tensors: tensors[key].view(-1)[-1:].fill_(value))
    with pytest.raises(InvalidInput, match=f"^checkpoint: {key.rpartition('.')[0]} has a weight, .* NaN"):
        loaded(tmp_path)


EDITS = [
    "layer.NAME.data += 1",
    "layer.NAME += 1",
    "layer.NAME.data = new",
    "layer.NAME = new",
    "layer.NAME = torch.nn.Parameter(new)",
    "layer.NAME.copy_(new)",
    "layer.NAME[0] = 0",
    "layer.NAME.data[:2].mul_(2)",
    "layer.NAME.detach().view(-1).zero_()",
    "layer.NAME.chunk(2)[1].zero_()",
    "layer.NAME.to(new.dtype).contiguous().zero_()",
    "torch.add(new, 1, out=layer.NAME)",
    "torch.nn.init.normal_(layer.NAME)",
    "torch.nn.init.zeros_(layer.NAME)",
    "torch.nn.functional.relu(layer.NAME, inplace=True)",
    "torch._foreach_add_([layer.NAME], 1)",
    "torch.ops.aten.add_.Tensor(layer.NAME, new)",
    "layer.load_state_dict({'NAME': new}, strict=False)",
]


@pytest.fixture
def biased(written, tmp_path):
    path = f"{BLOCK}.self_attn.q_proj"
    return written("gptq_act_order").get_submodule(path), loaded(tmp_path).get_submodule(path)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_edit_of_a_quantised_weight_or_bias_raises(biased, mode):
    layer = biased[1]
    for name in ("weight", "bias"):
        for edit in EDITS:
            with mode(), pytest.raises(GemmsmithError, match="cannot be changed"):
                exec(edit.replace("NAME", name), {"torch": torch, "layer": layer, "new": getattr(layer, name) * 2})
                pytest.fail(f"{edit} passed")
        with pytest.raises(ValueError, match="read-only"):
            getattr(layer, name).numpy()[0] = 0


@torch.no_grad()
def test_a_quantised_layer_takes_a_strided_or_misaligned_input(biased):
    layer = biased[1]
    numbers = torch.randn(1 + 3 * 256).to(layer.weight.dtype)
    for x in (numbers[1:].view(3, 256), numbers[:-1].view(256, 3).T):
        assert torch.equal(layer(x), layer(x.clone(memory_format=torch.contiguous_format)))


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_a_quantised_weight_may_be_read_and_its_copies_edited(biased):
    stock, layer = biased
    torch.save(layer.weight, file := io.BytesIO())
    copies = [layer.weight.clone(), layer.weight.float(), layer.weight + 0, layer.weight[torch.arange(256)]]
    copies += [copy.deepcopy(layer.weight), pickle.loads(pickle.dumps(layer.weight))]
    copies += [torch.load(io.BytesIO(file.getvalue())), torch.empty(256, 256).copy_(layer.weight)]
    copies += [safetensors.torch.load(safetensors.torch.save({"weight": layer.weight}))["weight"]]
    for tensor in copies:
        assert type(tensor) is torch.Tensor
        assert distance(tensor.mul_(2), 2 * stock.weight) < 1e-3
    assert distance(torch.nn.Parameter(layer.weight.data).detach(), stock.weight) < 1e-3


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_code_may_read_a_quantised_weight_but_not_edit_it(biased, backend):
    stock, layer = biased

    def read(x):
        x = x.to(layer.weight.dtype) if isinstance(layer.weight, torch.Tensor) else x
        return torch.nn.functional.linear(x, layer.weight, layer.bias).relu_() + (x @ layer.weight.data.T[:, :1])

    x = torch.randn(3, 256)
    found = torch.compile(read, fullgraph=True, backend=backend)(x)
    assert type(found) is torch.Tensor
    assert distance(found, stock(x).relu() + x @ stock.weight.T[:, :1]) < 2e-3
    assert torch.equal(torch.compile(lambda weight: weight.T * 2, backend=backend)(layer.weight), layer.weight.T * 2)
    for edit in (lambda: layer.weight.add_(1), lambda: layer.weight[0].zero_(), lambda: layer.bias.data.mul_(2)):
        with pytest.raises(RuntimeError, match="cannot be changed"):  # the compiler's, which quotes ours
            torch.compile(edit, backend=backend)()


def test_a_model_that_reads_its_weights_runs_compiled(tmp_path):
    case = replace(CASES["w4a16"], family="t5", layers=r".*DenseReluDense\.w\w+", sizes={"d_ff": 128})
    block = write(case, tmp_path).encoder.block[0].layer[1]
    ours, x = loaded(tmp_path).encoder.block[0].layer[1], torch.randn(2, 256)
    for run in (ours, torch.compile(ours, fullgraph=True, backend="aot_eager")):
        assert distance(run(x.bfloat16()), block(x)) < case.rounding


def test_the_settings_of_quantised_experts_can_be_read_but_not_changed(written, tmp_path):
    written("experts_gpt_oss")
    experts = copy.deepcopy(loaded(tmp_path)).get_submodule(EXPERTS)
    experts.limit, experts.label = experts.limit, "the user's own"
    for name, value in {"limit": 1.0, "alpha": 1, "num_experts": 2, "_apply_gate": abs, "down_proj_bias": ONES}.items():
        with pytest.raises(GemmsmithError, match=f"the {name} of a quantised layer cannot be changed"):
            setattr(experts, name, value)
    assert experts.limit == 7


def test_a_hook_never_takes_a_batch_invariant_layer_off_its_kernel(gpu, written, tmp_path):
    stock, model = written("fp8_block"), loaded(tmp_path)
    tune(model, m=8, batch_invariant=True)
    expected, block = logits(model), model.get_submodule(BLOCK)
    block.mlp.down_proj.register_forward_hook(lambda *_: None)
    assert torch.equal(logits(model), expected)
    x, launches = torch.ones(2, 256, dtype=model.dtype), len(gpu.launches)
    assert distance(block.self_attn.k_proj(x), stock.get_submodule(BLOCK).self_attn.k_proj(x.float())) < 0.01
    assert len(gpu.launches) == launches + 1, "a fused layer that is called alone should use the fused kernel"
    assert distance(block.mlp.up_proj(x), stock.get_submodule(BLOCK).mlp.up_proj(x.float())) < 0.01
    assert gpu.launches[-1].batch_invariant and gpu.launches[-1].activation == "none"
    block.mlp.up_proj.register_forward_hook(lambda *_: None)
    with pytest.raises(GemmsmithError, match="batch_invariant"):
        logits(model)
    swap(model, {})
    check_logits(model, stock, CASES["fp8_block"])


@pytest.mark.parametrize("name", ["w4a16", "experts_gpt_oss"])
def test_nor_do_gradients(written, tmp_path, name):
    written(name)
    tune(model := loaded(tmp_path), m=8, batch_invariant=True)
    with pytest.raises(GemmsmithError, match="batch_invariant forbids, because a quantised layer"):
        model.get_submodule(BLOCK).mlp(torch.ones(1, 4, 256, dtype=model.dtype, requires_grad=True))

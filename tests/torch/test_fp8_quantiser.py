"""`from_pretrained` quantises a 16-bit checkpoint to the very weights that transformers' own quantiser gives."""

# ruff: noqa: F811 (tests take the fixtures that are imported)

import copy
import weakref
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
transformers = pytest.importorskip("transformers", reason="needs transformers, an optional extra")

from quantised_checkpoints import CASES, EXPERTS, check_logits, check_weights, edit_tensors  # noqa: E402
from quantised_fixtures import DOWN, gpu, having, originals, written  # noqa: E402, F401
from tiny_models import logits, tiny  # noqa: E402
from transformers import FineGrainedFP8Config  # noqa: E402
from transformers.integrations.finegrained_fp8 import Fp8Quantize  # noqa: E402

from gemmsmith import InvalidInput  # noqa: E402
from gemmsmith.torch import from_pretrained  # noqa: E402
from gemmsmith.torch.pretrained import fp8_quantiser  # noqa: E402
from gemmsmith.torch.pretrained.layers import QuantisedExperts, QuantisedLinear  # noqa: E402

pytestmark = pytest.mark.usefixtures("gpu")

SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1, "vocab_size": 128}
ATTENTION, MLP = {"q_proj", "k_proj", "v_proj", "o_proj"}, {"gate_proj", "up_proj", "down_proj"}


def saved(folder, family="llama", **changes):
    (model := tiny(family, torch.bfloat16, **EXPERTS.get(family, {}) | SIZES | changes)).save_pretrained(folder)
    return model.float().requires_grad_(False)


def loaded(folder, **settings):
    return from_pretrained(folder, m=8, quantization_config=FineGrainedFP8Config(**settings))


def quantised(model):
    return [path for path, module in model.named_modules() if isinstance(module, QuantisedLinear | QuantisedExperts)]


def round_as_transformers_does(stock, paths, **settings):
    operation = Fp8Quantize(SimpleNamespace(quantization_config=FineGrainedFP8Config(**settings)))
    for weight in (weight for path in paths for weight in stock.get_submodule(path).parameters(recurse=False)):
        if weight.shape[-2:].numel() >= 128 * 128:
            values, scales = operation.convert({"layer.weight": weight}).values()
            weight.copy_(values.float() * scales.float().repeat_interleave(128, -1).repeat_interleave(128, -2))


@pytest.mark.parametrize(
    ("family", "changes", "settings", "layers"),
    [
        ("qwen2", {}, {}, ATTENTION | MLP),
        ("llama", {"intermediate_size": 192}, {"scale_fmt": "ue8m0"}, ATTENTION),
        (
            "llama",
            {},
            {"modules_to_not_convert": ["k_proj", "model.layers.0.mlp"]},
            {"lm_head", *ATTENTION} - {"k_proj"},
        ),
        ("llama", {"tie_word_embeddings": True}, {"modules_to_not_convert": []}, ATTENTION | MLP),
        ("mixtral", {}, {}, ATTENTION | {"experts"}),  # which are stored one by one
        ("gpt_oss", {}, {}, ATTENTION | {"experts"}),  # which are transposed, and have biases
    ],
)
def test_a_16_bit_checkpoint_is_quantised_as_transformers_does_it(gpu, tmp_path, family, changes, settings, layers):
    stock, model = saved(tmp_path, family, **changes), loaded(tmp_path, **settings)
    assert {path.rpartition(".")[2] for path in quantised(model)} == layers
    round_as_transformers_does(stock, quantised(model), **settings)
    check_weights(model, stock)
    check_logits(model, stock, CASES["fp8_block"])
    assert any(w.b_dtype == "e4m3" and bool(w.top_k) == ("experts" in layers) for w in gpu.launches)
    assert model.num_parameters() == stock.num_parameters()
    assert torch.equal(logits(copy.deepcopy(model)), logits(model))


def test_only_one_layer_is_in_16_bits_at_a_time(tmp_path, monkeypatch):
    def convert(self, tensors, **options):
        assert not any(storage() for storage in storages)
        storages.extend(
            weakref.ref((one[0] if isinstance(one, list) else one).untyped_storage()) for one in tensors.values()
        )
        return original(self, tensors, **options)

    storages, original = [], fp8_quantiser._Conversion.convert
    monkeypatch.setattr(fp8_quantiser._Conversion, "convert", convert)
    saved(tmp_path)
    from_pretrained(tmp_path, m=8, dtype=torch.float16, quantization_config={"quant_method": "fp8"})
    assert len(storages) == 7


def test_a_block_of_zeros_stays_so(tmp_path):
    saved(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors[f"{DOWN}.weight"][:, :128].zero_())
    assert not loaded(tmp_path).get_submodule(DOWN).weight[:, :128].any()


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (torch.full((128, 256), torch.nan), "NaN or infinite"),
        (torch.full((128, 256), torch.inf), "NaN or infinite"),
        (torch.ones(256, 128), r"not of the model's shape, \[128, 256\]"),
    ],
)
def test_a_damaged_weight_is_refused(gpu, tmp_path, weight, message):
    saved(tmp_path)
    having(f"{DOWN}.weight", weight.bfloat16())(tmp_path)
    with pytest.raises(InvalidInput, match=f"down_proj.* {message}"):
        loaded(tmp_path)
    assert not gpu.tuned


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lambda: FineGrainedFP8Config(weight_block_size=(64, 64)), "weight_block_size should be"),
        (lambda: FineGrainedFP8Config(activation_scheme="static"), "activation_scheme should be 'dynamic'"),
        (lambda: FineGrainedFP8Config(dequantize=True), "dequantize should be False"),
        (lambda: FineGrainedFP8Config(modules_to_not_convert="lm_head"), "should be a list"),
        (lambda: FineGrainedFP8Config(modules_to_not_convert=["model", "lm_head"]), "leaves every layer as it is"),
        (lambda: {"quant_method": "fp8", "scale_fmt": "half"}, "scale_fmt"),
        (transformers.Mxfp4Config, "should be transformers' FineGrainedFP8Config, not Mxfp4Config"),
    ],
)
def test_a_config_that_would_not_be_obeyed_is_refused(tmp_path, config, message):
    saved(tmp_path)
    with pytest.raises(InvalidInput, match=f"quantization_config: .*{message}"):
        from_pretrained(tmp_path, m=8, quantization_config=config())


def test_a_checkpoint_is_not_quantised_twice(written, tmp_path):
    written("fp8_block")
    with pytest.raises(InvalidInput, match="the checkpoint's own says how it is quantised"):
        loaded(tmp_path)

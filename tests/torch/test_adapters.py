"""PEFT's adapters on tuned and quantised models, against the same adapters on stock ones."""

# ruff: noqa: F811 (tests take the fixtures that are imported)

import copy
import pickle
from dataclasses import replace

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
peft = pytest.importorskip("peft", reason="needs PEFT")

from computing_gpu import bundle_for  # noqa: E402
from quantised_checkpoints import CASES, check_logits, write  # noqa: E402
from quantised_fixtures import NARROW, gpu, originals, written  # noqa: E402, F401
from quantised_gpu import function_for  # noqa: E402
from tiny_models import distance, gradients, logits, tiny, with_lora  # noqa: E402
from transformers.trainer_utils import validate_quantization_for_training  # noqa: E402

from gemmsmith import GemmsmithError, InvalidInput  # noqa: E402
from gemmsmith.torch import from_pretrained, swap, tune  # noqa: E402
from gemmsmith.torch.pretrained.matrix import QuantisedMatrix  # noqa: E402

pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.filterwarnings("ignore:::peft")]

QV, MLP = ["q_proj", "v_proj"], "model.layers.0.mlp"


def launches(gpu, model, stock, rounding=1e-5):
    gpu.launches.clear()
    with torch.no_grad():
        assert distance(logits(model), logits(stock)) < rounding
    return len(gpu.launches)


def llama():
    return tiny("llama", num_hidden_layers=1)


def swapped(model):
    swap(model, bundle_for(model))
    return model


@pytest.fixture
def never_dequantised(monkeypatch):
    monkeypatch.setattr(QuantisedMatrix, "dequantised", lambda _: pytest.fail("a matrix was dequantised"))


@pytest.mark.parametrize(
    ("name", "targets"),
    [("gptq_act_order", QV), ("fp8_block", "all-linear"), ("nvfp4", "all-linear")],
)
@pytest.mark.usefixtures("never_dequantised")
def test_lora_on_a_quantised_model_stays_on_its_kernels(gpu, written, tmp_path, caplog, name, targets):
    stock, model = with_lora(copy.deepcopy(written(name)), targets), from_pretrained(tmp_path, m=8)
    plain = launches(gpu, model, written(name), CASES[name].rounding)
    model = with_lora(model, targets)
    assert launches(gpu, model, stock, CASES[name].rounding) == plain
    assert distance(logits(written(name)), logits(stock).detach()) > 0.3, "the adapter should matter"
    with model.disable_adapter():
        assert launches(gpu, model, written(name), CASES[name].rounding) == plain
    assert "PyTorch is running" not in caplog.text


@pytest.mark.parametrize(
    ("family", "layers", "sizes"),
    [("llama", r".*_proj", {"mlp_bias": True}), ("phi3", r".*_proj", {}), ("gpt2", r".*\.c_\w+", {})],
)
def test_an_adapter_may_part_any_packed_layer_from_its_activation(gpu, tmp_path, request, family, layers, sizes):
    case = replace(CASES["gptq"], family=family, layers=layers, sizes=NARROW | sizes)
    stock, model = with_lora(write(case, tmp_path)), with_lora(from_pretrained(tmp_path, m=8))
    request.getfixturevalue("never_dequantised")
    functions, count = set(gpu.tuned), launches(gpu, model, stock, case.rounding)
    tune(model, m=8)
    assert (set(gpu.tuned), launches(gpu, model, stock, case.rounding)) == (functions, count)


def test_a_bundle_with_no_function_for_an_adapter_is_slow_but_right(gpu, written, tmp_path, caplog):
    stock = with_lora(copy.deepcopy(written("w4a16")))
    from_pretrained(tmp_path, m=8)
    bundle = {w.id: function_for(w.replace(m=1)) for w in gpu.tuned if w.widths or w.n != 512}
    launches(gpu, with_lora(from_pretrained(tmp_path, bundle=bundle)), stock, CASES["w4a16"].rounding)
    assert "the bundle has no function for that" in caplog.text


def test_a_saved_adapter_loads_either_way_and_is_saved_again(gpu, written, tmp_path):
    stock = with_lora(copy.deepcopy(written("w4a16")))
    stock.save_pretrained(adapter := tmp_path / "adapter")
    (inner := from_pretrained(tmp_path, m=8)).load_adapter(adapter)
    outer = peft.PeftModel.from_pretrained(from_pretrained(tmp_path, m=8), adapter)
    for model in (inner, outer):
        validate_quantization_for_training(model)
        model.save_pretrained(again := tmp_path / type(model).__name__)
        for other in (
            model,
            copy.deepcopy(model),
            peft.PeftModel.from_pretrained(copy.deepcopy(written("w4a16")), again),
        ):
            check_logits(other.requires_grad_(False), stock.requires_grad_(False), CASES["w4a16"])
    check_logits(pickle.loads(pickle.dumps(inner)), stock, CASES["w4a16"])
    with pytest.raises(ValueError, match="not serializable"):
        outer.get_base_model().save_pretrained(tmp_path / "whole")


@pytest.mark.parametrize(
    ("name", "checkpointing"),
    [("gptq_act_order", False), ("gptq_act_order", True), ("fp8_block", False), ("experts_gpt_oss", False)],
)
def test_training_gives_the_stock_gradients_and_keeps_no_weights(gpu, written, tmp_path, caplog, name, checkpointing):
    stock, targets, saved = written(name), QV if "experts" in name else "all-linear", []
    model = with_lora(from_pretrained(tmp_path, m=8), targets).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(tuple(x.shape)) or x, lambda x: x):
        found = gradients(model)
    expected = gradients(with_lora(copy.deepcopy(stock), targets))
    assert distance(found, expected) < CASES[name].rounding
    assert "tune the model again" not in caplog.text
    assert "experts" in name or (256, 256) not in saved
    if name == "gptq_act_order":
        assert len(gpu.launches) == 4 * (1 + checkpointing)


@pytest.mark.parametrize("change", [{"init_lora_weights": "pissa"}, {"bias": "lora_only"}, {}])
def test_what_would_change_a_quantised_layer_raises(gpu, written, tmp_path, change):
    written("gptq_act_order")
    with pytest.raises(GemmsmithError, match="cannot be changed"):
        with_lora(from_pretrained(tmp_path, m=8), QV, **change).merge_and_unload()


def test_an_adapter_for_quantised_experts_is_refused(written, tmp_path):
    with_lora(copy.deepcopy(written("experts_fp8_block"))).save_pretrained(adapter := tmp_path / "adapter")
    for load in (peft.PeftModel.from_pretrained, lambda model, folder: model.load_adapter(folder)):
        with pytest.raises(InvalidInput, match=r"experts.* its layer is quantised"):
            load(from_pretrained(tmp_path, m=8), adapter)
    with_lora(from_pretrained(tmp_path, m=8)).save_pretrained(adapter)  # which leaves the experts out
    from_pretrained(tmp_path, m=8).load_adapter(adapter)


@pytest.mark.parametrize(
    "change",
    [
        {"bias": "all"},
        {"modules_to_save": ["o_proj"]},
        {"modules_to_save": ["mlp"]},
        {"target_parameters": ["o_proj.weight"]},
    ],
)
def test_no_part_of_an_adapter_is_passed_over(written, tmp_path, change):
    with_lora(copy.deepcopy(written("gptq_act_order")), QV, **change).save_pretrained(adapter := tmp_path / "adapter")
    model = from_pretrained(tmp_path, m=8)
    attachers = [peft.PeftModel.from_pretrained, lambda model, folder: model.load_adapter(folder)]
    if "modules_to_save" in change:
        attachers.append(lambda model, _: with_lora(model, QV, **change))
    for attach in attachers:
        with pytest.raises(GemmsmithError, match="quantised"):
            attach(copy.deepcopy(model), adapter)


def test_an_adapter_is_not_taken_for_a_checkpoint(written, tmp_path):
    stock, to_fp8 = with_lora(copy.deepcopy(written("w4a16")), QV), {"quantization_config": {"quant_method": "fp8"}}
    for folder, options in ((tmp_path, {}), (tmp_path / "dequantised", to_fp8), (tmp_path / "adapter", {})):
        stock.save_pretrained(folder)
        with pytest.raises(InvalidInput, match="call load_adapter"):
            from_pretrained(folder, m=8, **options)


def test_any_adapter_can_be_unloaded(gpu, written, tmp_path):
    stock, config = (
        written("gptq_act_order"),
        peft.IA3Config(target_modules=["k_proj", "o_proj"], feedforward_modules=[]),
    )
    model = peft.get_peft_model(from_pretrained(tmp_path, m=8), config).unload()
    assert launches(gpu, model, stock, 0.01) == 4
    attention = model.model.layers[0].self_attn
    for name, value in (("weight", attention.v_proj.weight), ("bias", None)):
        with pytest.raises(GemmsmithError, match="cannot be changed"):
            setattr(attention.k_proj, name, value)


@pytest.mark.parametrize("targets", [QV, ["up_proj"], "all-linear"])
def test_base_layers_stay_fused_under_an_adapter(gpu, caplog, targets):
    stock = with_lora(llama(), targets)
    assert launches(gpu, swapped(copy.deepcopy(stock)), stock) == 5
    late = with_lora(swapped(llama()), targets)
    assert launches(gpu, late, stock) == (5 if targets == QV else 4)  # whose gate and up have their activation
    assert ("tune the model again" in caplog.text) == (targets != QV)
    assert launches(gpu, swapped(late), stock) == 5


def test_merging_disabling_and_switching_give_the_stock_results(gpu):
    stock = with_lora(llama())
    stock.add_adapter("other", peft.LoraConfig(r=4, target_modules=["k_proj", "gate_proj"], init_lora_weights=False))
    models = [swapped(copy.deepcopy(stock.eval())), stock]
    steps = [
        ("set_adapter('other')", 5),
        ("base_model.set_adapter(['default', 'other'])", 5),
        ("merge_adapter()", 5),
        ("unmerge_adapter()", 5),
        ("base_model.disable_adapter_layers()", 5),
        ("base_model.enable_adapter_layers()", 5),
        ("merge_adapter(); model.base_model.disable_adapter_layers()", 4),  # which unmerges at the next call
        ("base_model.enable_adapter_layers()", 5),
        ("base_model.delete_adapter('default')", 5),
        ("merge_and_unload()", 5),
    ]
    for step, count in steps:
        for model in models:
            exec(f"model.{step}", {"model": model})
        assert launches(gpu, *models) == count, step


def test_a_batch_may_mix_adapters(gpu):
    stock, ids = with_lora(llama()), torch.tensor([[3, 4], [5, 6]])
    with torch.no_grad():
        found, expected = (
            model(ids, adapter_names=["__base__", "default"]).logits for model in (swapped(copy.deepcopy(stock)), stock)
        )
    assert distance(found, expected) < 1e-5


@pytest.mark.parametrize(
    "config",
    [
        lambda: peft.LoraConfig(target_modules=QV, use_dora=True, init_lora_weights=False),
        lambda: peft.IA3Config(
            target_modules=["k_proj", "up_proj"], feedforward_modules=["up_proj"], init_ia3_weights=False
        ),
    ],
    ids=["DoRA", "IA3"],
)
def test_other_adapters_call_their_layers_one_by_one(gpu, written, tmp_path, config):
    def attached(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, config()).eval()

    stock = attached(llama())
    assert launches(gpu, swapped(attached(llama())), stock) > 5
    launches(gpu, attached(swapped(llama())), stock)
    assert not any(w.separate_outputs for w in gpu.launches)
    stock = attached(copy.deepcopy(written("gptq_act_order")))
    assert launches(gpu, attached(from_pretrained(tmp_path, m=8)), stock, 0.01) > 5


def test_an_adapter_on_experts_is_multiplied_too(gpu):
    stock, model = (
        with_lora(prepare(tiny("qwen3_moe", torch.float16)), QV, target_parameters=["experts.down_proj"])
        for prepare in (copy.copy, swapped)
    )
    assert launches(gpu, model, stock, 0.005) == 4


def test_an_adapter_that_comes_later_is_not_batch_invariant(gpu, written, tmp_path):
    written("w4a16")
    tune(model := from_pretrained(tmp_path, m=8), m=8, batch_invariant=True)
    with torch.no_grad():
        with pytest.raises(GemmsmithError, match="batch_invariant forbids"):
            logits(model := with_lora(model))
        tune(model, m=8, batch_invariant=True)
        logits(model)


def test_an_adapted_module_compiles_to_one_graph(gpu, written, tmp_path):
    written("w4a16")
    model = with_lora(from_pretrained(tmp_path, m=8), ["up_proj"])
    mlp, x = model.get_base_model().get_submodule(MLP), torch.randn(3, 256, dtype=model.dtype)
    torch.compiler.reset()
    compiled = torch.compile(mlp, fullgraph=True, backend="eager")
    with torch.no_grad():
        assert torch.equal(compiled(x), mlp(x))
        with model.disable_adapter():
            assert torch.equal(compiled(x), mlp(x))
    assert len(gpu.launches) == 8
    found, expected = (torch.autograd.grad(run(x.requires_grad_()).sum(), x)[0] for run in (compiled, mlp))
    assert distance(found, expected) < 0.01

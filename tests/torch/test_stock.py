"""A tuned model is the stock model: what differs is left alone, edits count, and PyTorch takes no call in silence."""

import copy
from contextlib import contextmanager, nullcontext
from types import MethodType, SimpleNamespace

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
transformers = pytest.importorskip("transformers", reason="needs transformers, an optional extra")

from computing_gpu import ComputingGpu, function_for  # noqa: E402
from tiny_models import distance, logits, tiny  # noqa: E402
from torch import nn  # noqa: E402
from transformers.integrations import moe  # noqa: E402

from gemmsmith import GemmsmithError, InvalidInput  # noqa: E402
from gemmsmith.torch import swap, tune, workloads  # noqa: E402
from gemmsmith.torch.fusion import comparison as fusion_comparison  # noqa: E402
from gemmsmith.torch.layers import comparison  # noqa: E402
from gemmsmith.torch.placement import wanted  # noqa: E402

ROUNDING = 4e-3  # of a small model in f16


@pytest.fixture(autouse=True)
def gpu(mock, tmp_path, monkeypatch):
    def obtain(specs, *_, **__):
        return {spec.name: function_for(spec.workloads[0], [(1, 16, 1.2), (17, 64, 0.5)]) for spec in specs}, {}

    monkeypatch.setattr("gemmsmith.torch.tuning_client.obtain", obtain)
    torch.compiler.reset()
    with ComputingGpu(mock, tmp_path).in_pytorch() as gpu, torch.no_grad():
        yield gpu


def experts_of(model):
    return model.model.layers[0].mlp.experts


def reason_for_experts(report):
    (outcome,) = (outcome for outcome in report.outcomes if outcome.layer.endswith("experts"))
    return None if outcome.swapped else outcome.reason


def mlp(dtype=torch.float32, activation=nn.GELU):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), activation(), nn.Linear(32, 16)).to(dtype)


def compiled(model):
    return torch.compile(model, backend="eager", fullgraph=True)


@contextmanager
def tf32():
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def test_experts_with_a_norm_after_each_are_left_alone():
    if "muse_spark" not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a transformers that has MuseSpark")
    from transformers.models.muse_spark.modeling_muse_spark import MuseSparkExperts, MuseSparkTextConfig

    config = MuseSparkTextConfig(num_local_experts=4, moe_hidden_size=64, moe_intermediate_size=32)
    model = tiny("qwen3_moe", torch.float16)
    config._experts_implementation, experts = "grouped_mm", MuseSparkExperts(config).half()
    experts.load_state_dict(experts_of(model).state_dict(), strict=False)
    model.model.layers[0].mlp.experts = experts
    expected = logits(model)
    assert reason_for_experts(tune(model)).startswith("MuseSparkExperts computes something else")
    assert distance(logits(model), expected) < ROUNDING


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda experts, d: d, None),
        (lambda experts, d: d * 1.01, "computes something else than the kernel: on a test input they differ by 0.0099"),
        (lambda experts, d: d.clamp(-50, 50), "computes something else"),
        (lambda experts, d: d * experts.scale, "computes something else"),
        (lambda experts, d: d + 0 * experts.scale, "the kernel would not read its scale"),
        (lambda experts, d: d.missing, "could not be checked, since a copy of it failed on the CPU with Attribute"),
    ],
)
def test_experts_are_judged_by_what_they_compute(monkeypatch, device, step, reason):
    def forward(experts, *inputs):
        return step(experts, moe.grouped_mm_experts_forward(experts, *inputs))

    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "grouped_mm", forward)
    model = tiny("qwen3_moe", torch.float16, device, experts_implementation="grouped_mm")
    experts_of(model).scale = nn.Parameter(torch.ones(64, device=device))  # which does nothing until it is trained
    found = reason_for_experts(tune(model))
    assert reason in found if reason else found is None


def test_each_kind_of_layer_and_settings_is_tried_once(monkeypatch):
    model, tried, attempt = tiny("gpt_oss", torch.float16, num_hidden_layers=4), [], comparison._tried
    monkeypatch.setattr(comparison, "_tried", lambda name, trial: tried.append(name) or attempt(name, trial))
    model.model.layers[2].mlp.experts.limit = 7.0000001
    wanted(model)
    assert (tried.count("GptOssExperts"), tried.count("GptOssAttention")) == (2, 1)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3"])
def test_the_comparison_leaves_the_model_its_hooks_and_the_random_numbers_alone(family):
    model, seen = tiny(family, torch.float16), []
    model.model.layers[0].mlp.register_forward_hook(lambda *_: seen.append("own"))
    before = copy.deepcopy(model.state_dict()), [dict(vars(module)) for module in model.modules()]
    state = torch.get_rng_state()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        assert len(wanted(model)) > 3
    assert not seen
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(model.state_dict(), before[0], rtol=0, atol=0)
    assert [vars(module) for module in model.modules()] == before[1]


def test_a_patch_of_the_linear_class_counts_before_tuning_and_after(monkeypatch):
    before, after, x = mlp(), mlp(), torch.randn(3, 16)
    tune(after)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: nn.functional.linear(x, self.weight.round(), self.bias))
    report = tune(before)
    assert (report.covered, "Linear computes something else" in str(report)) == (0, True)
    for model in (before, after, compiled(after)):
        assert torch.equal(model(x), mlp()(x))


class Shadowed(nn.Module):
    """Its source shows a layer and its activation, but `self.up` is not that layer."""

    def __init__(self):
        super().__init__()
        self.up, self.act = nn.Linear(16, 16), nn.ReLU()

    def __getattr__(self, name):
        found = super().__getattr__(name)
        return (lambda x: -found(x)) if name == "up" else found

    def forward(self, x):
        return self.act(self.up(x))


def test_a_fusion_that_changes_the_result_is_not_made(gpu):
    model, x = Shadowed(), torch.randn(3, 16)
    expected = model(x)
    assert "Not fused: 1 × up + relu: Shadowed computes something else" in str(tune(model))
    torch.testing.assert_close(model(x), expected)
    assert [w.activation for w in gpu.launches] == ["none"]


@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3", "gpt2", "bert", "t5"])
def test_every_fusion_of_a_real_model_is_run_beside_its_stock_code(monkeypatch, family):
    model, right = tiny(family), fusion_comparison._fused
    assert any(site.members != (site,) for site in wanted(model))
    monkeypatch.setattr(fusion_comparison, "_fused", lambda w, layers, x: right(w, layers, x * 1.01))
    assert [site.label for site in wanted(model) if site.members != (site,)] == []


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_compiled_experts_that_lost_give_the_kernels_result_even_for_an_id_that_names_no_expert(gpu, family):
    model = tiny(family, torch.float16)
    tune(model)
    experts = torch.compile(experts_of(model), backend="eager", fullgraph=True, dynamic=True)
    inputs = torch.randn(20, 64).half(), torch.randint(-1, 5, (20, 2)), torch.rand(20, 2).half()
    ours = torch.cat([experts(*(tensor[rows].clone() for tensor in inputs)) for rows in (slice(10), slice(10, 20))])
    assert distance(experts(*inputs), ours) < ROUNDING
    assert len(gpu.launches) == 2


EDITS = {
    "a limit": ("gpt_oss", lambda mlp: setattr(mlp.experts, "limit", 0.1)),
    "a factor": ("gpt_oss", lambda mlp: setattr(mlp.experts, "alpha", -1)),
    "a method": ("mixtral", lambda mlp: setattr(mlp.experts, "_apply_gate", lambda h: h.chunk(2, -1)[0] * 2)),
    "the experts' activation": ("mixtral", lambda mlp: setattr(mlp.experts.act_fn, "forward", torch.tanh)),
    "a fused activation": ("gemma2", lambda mlp: setattr(mlp.act_fn, "act", torch.tanh)),
}


@pytest.mark.parametrize(("family", "edit"), EDITS.values(), ids=list(EDITS))
def test_a_setting_that_is_edited_after_tuning_counts(gpu, family, edit, caplog):
    stock, tuned = (tiny(family, torch.float16, num_hidden_layers=1) for _ in range(2))
    tune(tuned)
    stock, tuned, twin = (model.model.layers[0].mlp for model in (stock, tuned, copy.deepcopy(tuned)))
    x = torch.randn(1, 5, 64).half()
    for module in (stock, twin):
        edit(module)
    expected = stock(x)[0]
    assert distance(twin(x)[0], expected) < ROUNDING < distance(tuned(x)[0], expected)
    assert caplog.text.count("another setting") == 1


def test_a_setting_counts_in_a_compiled_model_and_the_kernel_returns_with_its_value(gpu):
    model, x = mlp(torch.float64), torch.randn(3, 16, dtype=torch.float64)
    tune(model)
    for call in (model, compiled(model)):
        for approximate, fused in (("none", True), ("tanh", False), ("none", True)):
            gpu.launches.clear()
            model[1].approximate = approximate
            assert distance(call(x), mlp(torch.float64, lambda: nn.GELU(model[1].approximate))(x)) < 1e-6
            assert any(w.activation == "gelu" for w in gpu.launches) == fused


class HubLayer:
    """As a kernel from the Hub, it runs only on the "GPU", where these models are in f16."""

    def forward(self, x):
        assert x.dtype == torch.float16
        return type(self).forward(self, x)


def kernelise(model):
    """What transformers does to a model that it loads onto a GPU, and again when it leaves training."""
    for name, module in model.named_modules():
        if name.endswith(("act_fn", "norm")):
            module.forward = MethodType(HubLayer.forward, module)
            module._kernel_repo = SimpleNamespace(layer_name="HubLayer")


@pytest.mark.parametrize(("family", "launches"), [("qwen3", 5), ("qwen3_moe", 4)])
def test_the_hubs_activations_and_norms_stand_for_their_classes(gpu, family, launches):
    kernelise(model := tiny(family, torch.float16, num_hidden_layers=1))
    expected = logits(model)
    tune(model)
    kernelise(model)
    for call in (model, copy.deepcopy(model), compiled(model)):
        gpu.launches.clear()
        assert distance(logits(call), expected) < ROUNDING
        assert len(gpu.launches) == launches
    swap(model, {})
    act = next(module for name, module in model.named_modules() if name.endswith("act_fn"))
    act.forward = MethodType(lambda self, x: x.tanh(), act)
    expected = logits(model)
    tune(model)
    assert distance(logits(model), expected) < ROUNDING


def test_a_config_is_edited_through_the_experts_as_it_is_in_the_stock_model():
    tune(model := tiny("mixtral", torch.float16))
    experts_of(model).config.use_cache = False
    assert model.config.use_cache is False


def test_kernels_follow_pytorchs_tf32_setting(gpu, caplog):
    exact, rounded, x = mlp(), mlp(), torch.randn(3, 16)
    tune(exact)
    with tf32():
        tune(rounded)
        assert {row["dtype"] for row in workloads(rounded, 1)} == {"tf32"}
    for setting, types in ((nullcontext, ["f32"] * 2), (tf32, ["tf32"] * 2)) * 2:
        gpu.launches.clear()
        with setting():
            torch.testing.assert_close(exact(x), rounded(x))
        assert [w.a_dtype for w in gpu.launches] == types
    assert caplog.text.count("TF32 setting") == 1


# What keeps a call from its kernel, by words of the message.
OBSTACLES = {
    "gradients are on": lambda model: torch.enable_grad(),
    "autocast has another type": lambda model: torch.autocast("cpu", torch.bfloat16),
    "has got a hook": lambda model: model[0].register_forward_hook(lambda *_: None),
    "a global hook": lambda model: nn.modules.module.register_module_forward_hook(lambda *_: None),
}


@pytest.mark.parametrize("wrap", [lambda model: model, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize(("words", "obstacle"), OBSTACLES.items(), ids=list(OBSTACLES))
def test_a_call_that_goes_to_pytorch_warns_once(wrap, words, obstacle, caplog):
    tune(model := mlp())
    model(torch.zeros(3, 16)), model(torch.zeros(20, 16))  # an M that lost is no surprise
    assert not caplog.text
    with obstacle(model):
        for m in (3, 3, 4):
            wrap(model)(torch.zeros(m, 16))
    assert caplog.text.count("PyTorch is running") == caplog.text.count(words) == 1


def test_a_model_that_is_cast_or_resized_warns(caplog):
    tune(model := mlp())
    model[2].weight.data, model[2].bias.data = model[2].weight[:8], model[2].bias[:8]
    model(torch.zeros(3, 16))
    assert "no longer fits" in caplog.text
    model.half()(torch.zeros(3, 16).half())
    assert "no longer have the type that was tuned" in caplog.text


@pytest.mark.parametrize(("words", "obstacle"), OBSTACLES.items(), ids=list(OBSTACLES))
def test_batch_invariance_never_ends_in_silence(gpu, words, obstacle):
    tune(model := mlp(), batch_invariant=True)
    for call in (model, torch.compile(model, backend="eager")):
        with obstacle(model), pytest.raises(GemmsmithError, match=f"batch_invariant forbids, because .*{words}"):
            call(torch.zeros(3, 16))
    model(torch.zeros(3, 16))
    assert len(gpu.launches) == 2


def test_batch_invariance_survives_a_hook_once_the_model_is_tuned_with_it(gpu):
    model = mlp()
    model[0].register_forward_hook(lambda *_: None)
    tune(model, batch_invariant=True)
    model(torch.zeros(3, 16))
    assert [w.batch_invariant for w in gpu.launches] == [True] * 2


def test_batch_invariant_layers_raise_when_they_are_edited_or_no_longer_fit():
    tune(model := tiny("gpt_oss", torch.float16), batch_invariant=True)
    model.lm_head.weight.data = model.lm_head.weight.data.T.contiguous().T
    with pytest.raises(GemmsmithError, match="no longer fits"):
        logits(model)
    experts_of(model).limit = 1
    with pytest.raises(GemmsmithError, match="another setting"):
        logits(model)
    model.model.layers[0].self_attn.k_proj.bias = None
    with pytest.raises(GemmsmithError, match="another setting"):
        model.model.layers[0].self_attn(torch.zeros(1, 2, 64).half(), None, None)


@pytest.mark.parametrize("batch_first", [True, False])
def test_an_encoder_layer_is_covered_only_if_it_calls_its_layers(gpu, batch_first):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first).eval()
    report = tune(layer)
    layer(torch.zeros(2, 3, 16))
    assert (report.covered, len(gpu.launches)) == ((0, 0) if batch_first else (0.5, 2))
    assert ("set_fastpath_enabled" in str(report)) == batch_first


def test_an_example_shows_whose_the_calls_were(gpu):
    model, x = nn.ModuleList([mlp(torch.bfloat16), nn.Linear(16, 64)]), torch.randn(20, 16).bfloat16()
    stock = copy.deepcopy(model)

    def example(model=model):
        return {"few": model[0](x.T[:3, :16]), "many": [model[0](x)], "random": torch.rand(2), "other": None}

    state = torch.get_rng_state()
    with torch.enable_grad():
        report = tune(model, example=example)
    assert torch.equal(torch.get_rng_state(), state)
    moved = distance(example()["few"], example(stock)["few"])
    assert 0 < report.example.distance == pytest.approx(moved, rel=1e-3)
    assert str(report).splitlines()[-4:] == [
        f"The example runs {report.example.speedup:.2f}× as fast as before, and its results moved by {moved:.2g}.",
        "Kernels made 2 of its 4 calls to swapped layers.",
        "PyTorch made 2, because at their M the kernel lost, or was not tuned.",
        "Ran no kernel, 50.0%: 1 × 1",
    ]
    assert report.example.kernel_calls == 2  # though the model has been called since


def test_an_example_under_autocast_shows_that_no_kernel_ran():
    model = mlp()
    seen = tune(model, example=torch.autocast("cpu", torch.bfloat16)(lambda: model(torch.ones(3, 16)))).example
    assert (seen.kernel_calls, seen.idle, seen.distance) == (0, ["0", "2"], 0)
    assert [(reason[:8], count) for reason, count in seen.pytorch_calls.items()] == [("autocast", 2)]


def test_a_wrong_example_fails_before_anything_is_tuned(monkeypatch):
    monkeypatch.setattr("gemmsmith.torch.tuning_client.obtain", lambda *_, **__: pytest.fail("tuned"))
    model = mlp()
    for wrong in (torch.zeros(3, 16), model):
        with pytest.raises(InvalidInput, match=r"^example: should be a function"):
            tune(model, example=wrong)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        tune(model, example=lambda: model(torch.zeros(3, 5)))

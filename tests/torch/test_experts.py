"""Experts whose activation has no name, and Llama 4's, on a mock GPU that computes."""

# ruff: noqa: F811 (tests take the fixtures that are imported)

import copy
import pickle
from dataclasses import replace
from types import MethodType

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
transformers = pytest.importorskip("transformers", reason="needs transformers, an optional extra")

from computing_gpu import bundle_for  # noqa: E402
from quantised_checkpoints import CASES, check_logits, write  # noqa: E402
from quantised_fixtures import gpu  # noqa: E402, F401
from tiny_models import distance, logits, tiny  # noqa: E402
from torch.nn import functional  # noqa: E402
from transformers.activations import ACT2FN  # noqa: E402

from gemmsmith import InvalidInput  # noqa: E402
from gemmsmith.models.layers import UNKNOWN_ACTIVATION  # noqa: E402
from gemmsmith.models.sources.modules import layer_of  # noqa: E402
from gemmsmith.torch import from_pretrained, swap  # noqa: E402
from gemmsmith.torch.placement import place  # noqa: E402
from gemmsmith.tuner.workload.fields import Workload  # noqa: E402

ROUNDING = 0.004
FORMS = {
    "deepseek_v4": {"gate": "halves", "epilogue": "d[m, n] = silu(min(gate, 0.5)) * clamp(up, -0.5, 0.5)"},
    "nemotron_h": {"epilogue": "r = relu(acc); d[m, n] = r * r"},
    "llama4_text": {"gate": "halves", "activation": "silu"},
}


@pytest.fixture(autouse=True)
def without_gradients(gpu):
    with torch.no_grad():
        yield


def pair(family, spans=((1, 8192, 1.2),), **changes):
    stock = tiny(family, torch.float16, **changes)
    swap(tuned := copy.deepcopy(stock), bundle_for(tuned, spans=spans))
    return stock, tuned


def experts_launched(gpu, tuned, stock, **shape):
    gpu.launches.clear()
    assert distance(logits(tuned, **shape), logits(stock, **shape)) < ROUNDING
    return [w for w in gpu.launches if w.top_k]


def block_of(model):
    return next(module for module in model.modules() if "experts" in module._modules)


@pytest.mark.parametrize("family", FORMS)
def test_experts_run_on_a_kernel_with_the_stock_logits(gpu, family):
    stock, tuned = pair(family)
    for model in (tuned, copy.deepcopy(tuned)):
        (w,) = experts_launched(gpu, model, stock)
        expected = Workload.parse({"m": 1, "n": w.n, "k": w.k} | FORMS[family])
        assert (w.gate, w.activation, w.epilogue) == (expected.gate, expected.activation, expected.epilogue)
    assert not experts_launched(gpu, pickle.loads(pickle.dumps(tuned)), stock)
    swap(tuned, {})
    assert not experts_launched(gpu, tuned, stock)
    assert type(block_of(tuned)) is type(block_of(stock))


@pytest.mark.parametrize("family", ["deepseek_v4", "llama4_text"])
def test_pytorch_takes_the_values_of_m_that_lost_eagerly_and_in_a_graph(gpu, family):
    torch.compiler.reset()
    stock, tuned = map(block_of, pair(family, spans=[(1, 10, 1.2), (11, 20, 0.5)]))
    for run in (tuned, torch.compile(tuned, backend="eager", fullgraph=True, dynamic=True)):
        gpu.launches.clear()
        for x in (torch.randn(2, 5, 64).half(), torch.randn(2, 7, 64).half()):
            assert distance(run(x)[0], stock(x)[0]) < ROUNDING
        assert [w.m for w in gpu.launches if w.top_k] == [10]


@pytest.mark.parametrize(
    ("family", "edit"),
    [
        ("deepseek_v4", lambda block: setattr(block.experts, "limit", 0.2)),
        ("nemotron_h", lambda block: setattr(block.experts, "act_fn", torch.nn.ReLU())),
        ("llama4_text", lambda block: setattr(block.router, "top_k", 2)),
        ("llama4_text", lambda block: setattr(block.experts, "act_fn", torch.nn.ReLU())),
        ("llama4_text", lambda block: block.router.register_forward_hook(lambda _, x, d: (d[1].sigmoid(), d[1]))),
        ("llama4_text", lambda block: block.experts.register_forward_hook(lambda _, x, d: d + 1)),
    ],
)
def test_an_edit_counts_at_once_and_at_the_next_swap(gpu, family, edit):
    stock, tuned = pair(family)
    for model in (stock, tuned):
        edit(block_of(model))
    assert not experts_launched(gpu, tuned, stock)
    swap(tuned, bundle_for(tuned))
    experts_launched(gpu, tuned, stock)


def test_llama_4_keeps_its_kernel_once_its_outputs_have_been_recorded(gpu):
    stock, tuned = pair("llama4_text")
    found, expected = (model.model(torch.tensor([[3, 4]]), output_hidden_states=True) for model in (tuned, stock))
    assert distance(found.hidden_states[-1], expected.hidden_states[-1]) < ROUNDING
    assert experts_launched(gpu, tuned, stock)


def test_llama_4_has_pytorchs_gradients():
    with torch.enable_grad():
        for model in (models := pair("llama4_text")):
            logits(model).float().square().sum().backward()
    for one, other in zip(*(block_of(model).parameters() for model in models), strict=True):
        assert distance(one.grad, other.grad) < ROUNDING


def test_a_block_like_llama_4s_that_does_more_is_left_alone(monkeypatch):
    def reason(model):
        return next(one.reason for one in place(model, bundle_for(model)) if one.layer.path.endswith(".experts"))

    assert "more than one" in reason(tiny("llama4_text", torch.float16, num_experts_per_tok=2))
    kind = type(block_of(model := tiny("llama4_text", torch.float16)).experts)
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x: functional.rms_norm(forward(self, x), (64,)))
    assert "Llama4TextMoe computes something else" in reason(model)


def in_place(gate, up):
    gate.clamp_(max=1)
    up += 1
    return functional.relu(gate, inplace=True) * up


WRITTEN = {
    **{
        name: lambda gate, up, act=ACT2FN[name]: act(gate) * up
        for name in ("relu2", "relu6", "quick_gelu", "gelu_10", "mish", "laplace", "leaky_relu", "linear", "tanh")
    },
    "in place": in_place,
    "in f32": lambda gate, up: (gate.float().sigmoid() * up.float()).to(gate.dtype),
    "with numbers first": lambda gate, up: (1 - gate) * 2 / (3 + up**2) + 1 / (2 + up.abs()),
    "by cases": lambda gate, up: torch.where(gate > 0.5, up, -gate).clamp(-1, float("inf")),
}
UNWRITTEN = {
    "a norm": lambda gate, up: functional.rms_norm(gate, gate.shape[-1:]) * up,
    "columns that move": lambda gate, up: gate.roll(1, -1).relu() * up,
    "a number from the data": lambda gate, up: gate.relu() * up / float(up.abs().max()),
    "a branch on the data": lambda gate, up: gate.relu().square() * (up if up.max() < 2 else -up),
    "an option": lambda gate, up: torch.add(gate, up, alpha=2),
    "a function that the language lacks": lambda gate, up: gate.sin() * up,
    "chance": lambda gate, up: functional.dropout(gate, 0.5) * up,
}


@pytest.fixture(scope="module")
def mixtral():
    return block_of(tiny("mixtral", torch.float16))


@pytest.mark.parametrize("name", [*WRITTEN, *UNWRITTEN])
def test_an_activation_is_written_as_an_epilogue_only_if_that_computes_it(gpu, mixtral, name):
    stock, function = copy.deepcopy(mixtral), (WRITTEN | UNWRITTEN)[name]
    stock.experts._apply_gate = MethodType(lambda _, h: function(h[..., 0::2], h[..., 1::2]), stock.experts)
    layer = layer_of(stock, "experts", stock.experts)
    if name in UNWRITTEN:
        assert (layer.activation, layer.epilogue) == (UNKNOWN_ACTIVATION, None)
        return
    stock.experts.config._experts_implementation = "batched_mm"  # which calls _apply_gate
    swap(tuned := copy.deepcopy(stock), bundle_for(tuned))
    x = torch.randn(1, 6, 64).half()
    assert distance(tuned(x), stock(x)) < ROUNDING
    assert [(w.gate, w.epilogue) for w in gpu.launches] == [("interleaved", layer.epilogue)]


@pytest.mark.parametrize(
    ("family", "name", "sizes"),
    [
        ("deepseek_v4", "mxfp4", {"num_experts_per_tok": 4}),
        ("nemotron_h", "experts_nvfp4_modelopt", {"num_experts_per_tok": 4, "moe_latent_size": 64}),
    ],
)
def test_such_experts_may_be_quantised(gpu, tmp_path, family, name, sizes):
    case = replace(CASES[name], family=family, layers=r".*\.experts\..*", sizes=sizes)
    stock = write(case, tmp_path)
    model = from_pretrained(tmp_path, m=8).bfloat16()  # transformers 5.17 cannot run DeepSeek-V4's norms in f32
    check_logits(model, stock, case)
    assert [bool(w.epilogue) for w in gpu.launches if w.b_dtype == "e2m1"] == [True]
    x = torch.randn(1, 4, 256)
    with torch.enable_grad():  # which dequantises them
        assert distance(block_of(model)(x.bfloat16().requires_grad_()).detach(), block_of(stock)(x)) < case.rounding


def test_a_gate_and_an_up_with_different_global_scales_cannot_be_clamped(tmp_path):
    write(replace(CASES["experts_nvfp4_modelopt"], family="deepseek_v4", layers=r".*\.experts\..*"), tmp_path)
    with pytest.raises(InvalidInput, match="has another global scale than its up"):
        from_pretrained(tmp_path, m=8)

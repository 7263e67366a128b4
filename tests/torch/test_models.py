"""transformers' models on a mock GPU that computes: they give the stock logits, and stay ordinary models."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
transformers = pytest.importorskip("transformers", reason="needs transformers, an optional extra")

import safetensors.torch  # noqa: E402
from computing_gpu import ComputingGpu, bundle_for, function_for  # noqa: E402
from tiny_models import distance, logits, tiny  # noqa: E402
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402
from torch._inductor.utils import run_and_get_code  # noqa: E402

from gemmsmith.torch import Operator, swap, tune  # noqa: E402
from gemmsmith.torch.operators import launch_cache  # noqa: E402
from gemmsmith.torch.placement import place  # noqa: E402

# The launches of a pass. A decoder with all its fusions has four in each of its two blocks, and its head.
LAUNCHES = {
    **dict.fromkeys(["llama", "qwen2", "qwen3", "gemma2", "olmo2", "phi3", "gpt2", "gpt_neox", "opt"], 9),
    **{"bert": 10, "modernbert": 10, "t5": 27, "bart": 27},
    **dict.fromkeys(["qwen3_moe", "mixtral", "gpt_oss"], 4),
}


@pytest.fixture(autouse=True)
def gpu(mock, tmp_path):
    torch.compiler.reset()
    with ComputingGpu(mock, tmp_path).in_pytorch() as gpu, torch.no_grad():
        yield gpu


def pair(family, spans=((1, 8192, 1.2),), **changes):
    """A stock model and a swapped copy. Experts have no kernels in f32."""
    stock = tiny(family, torch.float16 if LAUNCHES[family] == 4 else torch.float32, **changes)
    tuned = copy.deepcopy(stock)
    swap(tuned, bundle_for(tuned, spans=spans))
    return stock, tuned


def check(gpu, tuned, stock, launches, **shape):
    gpu.launches.clear()
    found, expected = logits(tuned, **shape), logits(stock, **shape)
    assert found.dtype == expected.dtype
    assert distance(found, expected) < max(1e-5, 4 * torch.finfo(expected.dtype).eps)
    assert len(gpu.launches) == launches


@pytest.mark.parametrize("family", LAUNCHES)
def test_a_model_gives_its_stock_logits_in_few_launches(gpu, family):
    stock, tuned = pair(family)
    check(gpu, tuned, stock, LAUNCHES[family])
    with torch.inference_mode():
        check(gpu, tuned, stock, LAUNCHES[family], batch=1, length=2)


@pytest.mark.parametrize(
    ("name", "head", "launches"),
    [
        ("openai-community/gpt2", "CausalLM", 4 * 12 + 1),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM", 4 * 30 + 1),
        ("google-bert/bert-base-uncased", "MaskedLM", 4 * 12 + 2),
    ],
)
def test_a_trained_model_gives_its_stock_logits(gpu, name, head, launches):
    try:
        model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(
            name, dtype=torch.float32, use_kernels=False
        )
    except OSError:
        pytest.skip(f"needs {name} from the Hugging Face Hub")
    expected = logits(model)
    assert all(outcome.swapped for outcome in swap(model, bundle_for(model)))
    model._apply(torch.clone)  # as a move to the GPU does
    assert distance(logits(model), expected) < 1e-5
    assert len(gpu.launches) == launches


@pytest.mark.parametrize("family", ["llama", "t5", "qwen3_moe"])
def test_generating_gives_the_stock_tokens(family):
    options = {"max_new_tokens": 4, "do_sample": False, "decoder_start_token_id": 1}
    stock, tuned = (model.generate(torch.tensor([[5, 9, 3], [8, 8, 4]]), **options) for model in pair(family))
    assert torch.equal(stock, tuned)


@pytest.mark.parametrize(("family", "ours"), [("qwen2", 5), ("gpt_oss", 4)])
def test_a_compiled_model_is_one_graph_whichever_side_takes_each_m(gpu, family, ours):
    stock, tuned = pair(family, spans=[(1, 10, 1.2), (11, 20, 0.5)], num_hidden_layers=1)
    backend = CompileCounterWithBackend("eager")
    compiled = torch.compile(tuned, backend=backend, fullgraph=True, dynamic=True)
    for length, launches in ((5, ours), (7, 0), (17, 0)):
        check(gpu, compiled, stock, launches, length=length)
    assert backend.frame_count == 1


@pytest.mark.parametrize(("dynamic", "graphs"), [(False, [True, False]), (True, [True])])
def test_a_compiler_gets_pytorchs_own_operators_only_for_a_fixed_m_that_lost(gpu, dynamic, graphs):
    stock, tuned = (model.transformer.h[0].mlp for model in pair("gpt2", spans=[(1, 10, 1.2), (11, 20, 0.5)]))
    backend = CompileCounterWithBackend("eager")
    compiled = torch.compile(tuned, backend=backend, fullgraph=True, dynamic=dynamic)
    for x in (torch.randn(10, 64), torch.randn(11, 64)):
        torch.testing.assert_close(compiled(x), stock(x))
    assert [w.m for w in gpu.launches] == [10, 10]
    assert ["torch.ops.gemmsmith" in graph.code for graph in backend.graphs] == graphs


@pytest.mark.parametrize(
    ("spans", "length", "ours"),
    [
        ([(1, 16, 0.99)], 5, set()),
        ([(1, 16, 1)], 5, {"experts", "fused", "plain"}),
        ([(1, 16, 1.2)], 9, set()),
        ([(1, 2048, 1.2)], 1025, {"experts", "fused"}),
    ],
)
def test_with_no_race_spans_decide_and_only_a_plain_layer_stops_at_a_large_last_one(gpu, spans, length, ours):
    logits(pair("qwen3_moe", spans=spans)[1], length=length)
    assert {"experts" if w.top_k else "fused" if w.n == 128 else "plain" for w in gpu.launches} == ours


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_batch_invariant_functions_take_every_m_whatever_they_lost(gpu, family, monkeypatch):
    stock, tuned = pair(family)

    def obtain(specs, *_, **__):
        losing = {spec.name: function_for(spec.workloads[0], [(4, 8, 0.1)]) for spec in specs}
        return losing | bundle_for(stock), {}

    monkeypatch.setattr("gemmsmith.torch.tuning_client.obtain", obtain)
    assert "PyTorch" not in str(tune(tuned, "4..8", batch_invariant=True))
    for length in (1, 3, 9):
        check(gpu, tuned, stock, LAUNCHES[family], length=length)
        assert all(w.batch_invariant for w in gpu.launches)
    gpu.launches.clear()
    torch.compile(tuned.lm_head, backend="eager", fullgraph=True)(torch.zeros(9, 64, dtype=tuned.dtype))
    assert len(gpu.launches) == 1


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "qwen3_moe"])
def test_gradients_are_pytorchs(gpu, family):
    models = pair(family)
    with torch.enable_grad():
        for model in models:
            logits(model).float().square().mean().backward()
    for one, other in zip(*(model.parameters() for model in models), strict=True):
        torch.testing.assert_close(one.grad, other.grad)
    assert not gpu.launches


@pytest.mark.parametrize(("dtype", "launches"), [(torch.bfloat16, 10), (torch.float32, 0)])
def test_autocast_gives_the_stock_type(gpu, dtype, launches):
    stock, tuned = tiny("bert", dtype), tiny("bert", dtype)
    swap(tuned, bundle_for(tuned))
    with torch.autocast("cpu", torch.bfloat16):
        check(gpu, tuned, stock, launches)


def test_fusing_keeps_the_parameters_and_adds_no_memory():
    model = tiny("qwen2", tie_word_embeddings=True)
    before, values = dict(model.named_parameters()), copy.deepcopy(model.state_dict())
    swap(model, bundle_for(model))
    assert all(parameter is before[name] for name, parameter in model.named_parameters())
    assert all(parameter.untyped_storage().nbytes() == parameter.nbytes for parameter in model.parameters())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert list(model.state_dict()) == list(values)
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "gpt_oss"])
def test_a_swapped_model_saves_what_the_stock_one_does(family, tmp_path):
    for name, model in zip(("stock", "tuned"), pair(family), strict=True):
        model.save_pretrained(tmp_path / name)
        safetensors.torch.save_model(model, tmp_path / name / "whole")
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "tuned" / file.name).read_bytes(), file.name


@pytest.mark.parametrize("assign", [False, True])
def test_loaded_weights_are_the_ones_multiplied(gpu, assign):
    stock, tuned = pair("qwen2")
    logits(tuned)
    for parameter in stock.parameters():
        parameter.mul_(1.5)
    tuned.load_state_dict(copy.deepcopy(stock.state_dict()), assign=assign)
    check(gpu, tuned, stock, 9)


def test_pytorch_runs_a_model_that_is_cast_until_it_is_cast_back(gpu):
    stock, tuned = pair("qwen2")
    check(gpu, tuned.half(), stock.half(), 0)
    check(gpu, tuned.float(), stock.float(), 9)


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "gpt_oss"])
def test_a_deep_copy_is_as_fast_and_has_its_own_weights(gpu, family):
    stock, tuned = pair(family)
    twin = copy.deepcopy(tuned)
    for parameter in tuned.parameters():
        parameter.zero_()
    check(gpu, twin, stock, LAUNCHES[family])


@pytest.mark.parametrize(("family", "launches"), [("qwen2", 5), ("gpt2", 7), ("gpt_oss", 3)])
def test_a_pickle_opens_unfused_and_without_its_kernels_runs_in_pytorch(gpu, family, launches, monkeypatch, caplog):
    stock, tuned = pair(family)
    saved = pickle.dumps(tuned)
    check(gpu, pickle.loads(saved), stock, launches)
    monkeypatch.setattr("gemmsmith.torch.operators.registry._registry", {})
    launch_cache.routes.clear()
    check(gpu, pickle.loads(saved), stock, 0)
    assert "is not loaded in this process" in caplog.text


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "gpt_oss"])
def test_an_empty_bundle_restores_the_stock_model(gpu, family):
    stock, tuned = pair(family)
    swap(tuned, bundle_for(tuned))
    check(gpu, tuned, stock, LAUNCHES[family])
    swap(tuned, {})
    check(gpu, tuned, stock, 0)
    assert [(type(module), vars(module).keys()) for module in tuned.modules()] == [
        (type(module), vars(module).keys()) for module in stock.modules()
    ]


def test_a_model_that_shares_its_config_keeps_its_own_experts(gpu):
    tuned = pair("qwen3_moe")[1]
    other = transformers.AutoModelForCausalLM.from_config(tuned.config, dtype=torch.float16)
    logits(other)
    assert not gpu.launches


def test_experts_that_are_given_another_top_k_go_to_transformers(gpu):
    stock, tuned = pair("qwen3_moe")
    for model in (stock, tuned):
        model.model.layers[0].mlp.gate.top_k = 3
    check(gpu, tuned, stock, 3)


def test_experts_whose_activation_is_replaced_or_hooked_go_to_transformers(gpu):
    stock, tuned = pair("qwen3_moe")
    experts = [model.model.layers[0].mlp.experts for model in (stock, tuned)]
    for expert in experts:
        expert.act_fn.register_forward_hook(lambda module, inputs, output: -output)
    check(gpu, tuned, stock, 3)
    for expert in experts:
        expert.act_fn = torch.nn.Tanh()
    check(gpu, tuned, stock, 3)


def test_experts_with_an_unknown_activation_are_left_alone():
    model = tiny("qwen3_moe", torch.float16, hidden_act="prelu")
    bundle = bundle_for(model)
    assert all(outcome.swapped for outcome in swap(model, bundle))
    reasons = {
        placement.outcome.layer: placement.reason for placement in place(model, bundle) if not placement.function
    }
    assert reasons["model.layers.0.mlp.experts"] == "no kernel has its experts' activation"


def test_inductors_code_goes_around_the_dispatcher(gpu):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 32, bias=False))
    expected, bundle = model(x := torch.randn(3, 64)), bundle_for(model)
    swap(model, bundle)
    down, weight = Operator(bundle["gemm_n32_k64_f32"]), model[2].weight
    compiled = torch.compile(lambda x: (model(x), down(x, weight.T)), fullgraph=True, dynamic=True)
    found, (code,) = run_and_get_code(compiled, x)
    torch.testing.assert_close(found, (expected, x @ weight.T))
    assert code.count(".direct(") == len(gpu.launches) == 3

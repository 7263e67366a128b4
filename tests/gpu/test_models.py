"""Tiny transformers models through real kernels: eagerly, in CUDA graphs and compiled."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
from support import environment

from gemmsmith import Function
from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.manifest.span import Span
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.space.draft import draft

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
pytest.importorskip("transformers", reason="needs transformers, an optional extra")

from tiny_models import distance, logits, tiny, with_lora  # noqa: E402

from gemmsmith.torch import swap, tune  # noqa: E402
from gemmsmith.torch.operators import dispatch, launch_cache  # noqa: E402
from gemmsmith.torch.placement import place, wanted  # noqa: E402

pytestmark = pytest.mark.gpu

# The calls of a pass. Each family has another kind of site.
CALLS = {"qwen2": 9, "phi3": 9, "gpt2": 9, "bert": 10, "qwen3_moe": 4, "gpt_oss": 4}
SCRIPT = """
import torch, gemmsmith.torch

model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU()).to("cuda", torch.bfloat16)
x = torch.randn(1, 256, device="cuda", dtype=torch.bfloat16)
with torch.no_grad():
    expected = model(x)
    first, second = (gemmsmith.torch.tune(model, m=1, trials=2) for _ in range(2))
    torch.testing.assert_close(model(x), expected, rtol=0.02, atol=0.02)
assert first == second
"""


@cache
def function_for(workload):
    kernel = draft(workload.replace(m=16), ARCHS[driver.gpu(0).arch])
    return Function(workload.default_name, [Entry(kernel, kernel.manifest.max_m)])


def bundle_for(model):
    workloads = {site.workload for site in wanted(model)}
    with ThreadPoolExecutor() as pool:
        return {function.name: function for function in pool.map(function_for, workloads)}


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """What each launch gave."""
    seen, runner = [], dispatch.launching_route

    def counting(*arguments):
        run = runner(*arguments)
        return lambda *tensors: seen.append(run(*tensors)) or seen[-1]

    launch_cache.routes.clear()
    monkeypatch.setattr(dispatch, "launching_route", counting)
    torch.compiler.reset()
    with torch.no_grad():
        yield seen


def pair(family):
    stock = tiny(family, torch.float16, "cuda")
    tuned = copy.deepcopy(stock)
    swap(tuned, bundle_for(tuned))
    return stock, tuned


def check(calls, family, tuned, stock, **shape):
    calls.clear()
    assert distance(logits(tuned, **shape), logits(stock, **shape)) < 0.01
    assert [call is not None for call in calls] == [True] * CALLS[family]


@pytest.mark.parametrize("family", CALLS)
def test_a_model_gives_its_stock_logits(calls, family):
    stock, tuned = pair(family)
    check(calls, family, tuned, stock)
    with torch.inference_mode():
        check(calls, family, tuned, stock, batch=1, length=1)


@pytest.mark.parametrize("family", ["deepseek_v4", "nemotron_h", "llama4_text"])
def test_experts_with_an_epilogue_or_weighted_inputs_give_the_stock_logits(calls, family):
    """Only the experts are swapped, so that rounding elsewhere cannot change the routing."""
    stock = tiny(family, torch.float16, "cuda")
    tuned = copy.deepcopy(stock)
    (experts,) = (site.workload for site in wanted(tuned) if site.workload.top_k)
    swap(tuned, {"experts": function_for(experts)})
    for batch, length in ((1, 1), (2, 5), (9, 31)):
        assert distance(logits(tuned, batch, length), logits(stock, batch, length)) < 0.005
    assert [call is not None for call in calls] == [True] * 3


def test_base_layers_stay_fused_under_an_adapter(calls):
    pytest.importorskip("peft", reason="needs PEFT")
    stock = with_lora(tiny("qwen2", torch.float16, "cuda"))
    tuned = copy.deepcopy(stock)
    swap(tuned, bundle_for(tuned))
    check(calls, "qwen2", tuned, stock)


def test_a_model_stays_fused_when_it_is_moved_or_copied_and_saves_whole(calls, tmp_path):
    stock, tuned = pair("qwen2")
    check(calls, "qwen2", copy.deepcopy(tuned), stock)
    tuned.save_pretrained(tmp_path)
    torch.save(tuned.state_dict(), tmp_path / "state.pt")
    for state in (type(stock).from_pretrained(tmp_path).cuda().state_dict(), torch.load(tmp_path / "state.pt")):
        torch.testing.assert_close(state, stock.state_dict(), rtol=0, atol=0)
    assert distance(logits(tuned.cpu()), logits(stock).cpu()) < 0.01
    check(calls, "qwen2", tuned.cuda(), stock)


def test_where_kernels_lose_pytorch_runs_fused_layers(calls, monkeypatch):
    stock, tuned = pair("qwen2")
    monkeypatch.setattr(dispatch, "choose", lambda *_: (None, False, 0))
    assert distance(logits(tuned), logits(stock)) < 0.01
    assert not calls


@pytest.mark.parametrize(("family", "experts"), [("qwen2", None), ("qwen3_moe", "grouped_mm"), ("qwen3_moe", "eager")])
def test_a_span_that_lost_is_raced_against_the_stock_module(calls, tmp_path, monkeypatch, family, experts):
    """A gated MLP races in CUDA graphs. Experts cannot, and their eager code waits for the GPU."""
    monkeypatch.setenv("GEMMSMITH_DATA_DIR", str(tmp_path))
    stock = tiny(family, torch.bfloat16, "cuda").model.layers[0].mlp
    if experts:
        stock.experts.config._experts_implementation = experts
    tuned, x = copy.deepcopy(stock), torch.randn(1, 16, 64, device="cuda", dtype=torch.bfloat16)
    (w,) = (site.workload for site in wanted(tuned) if site.workload.gate != "none")
    kernel = draft(w.replace(m=16), ARCHS[driver.gpu(0).arch])
    lost = Span(arch=kernel.manifest.arch, min_m=1, max_m=16, kernel_id=kernel.manifest.id, speedup=0.5)
    bundle = {"gated": Function("gated", [Entry(kernel, kernel.manifest.max_m)], [lost])}

    random = torch.cuda.get_rng_state()
    race = place(tuned, bundle)[0].site.race
    assert not race.obstacle
    (speedup,) = race.speedups.values()
    print(f"{family} {experts}: {speedup:.2f}× the stock module")
    assert torch.equal(torch.cuda.get_rng_state(), random)
    torch.testing.assert_close(tuned.state_dict(), stock.state_dict(), rtol=0, atol=0)

    calls.clear()
    assert place(tuned, bundle)[0].site.race == race
    assert distance(tuned(x), stock(x)) < 0.02
    assert len(calls) == (speedup >= 1)


def test_fusing_moves_no_weight():
    model = tiny("qwen2", torch.float16, "cuda")
    addresses = [weight.data_ptr() for weight in model.parameters()]
    swap(model, bundle_for(model))
    assert [weight.data_ptr() for weight in model.parameters()] == addresses


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_a_graph_follows_its_tokens(family):
    stock, tuned = pair(family)
    ids, graph = torch.tensor([[5], [9], [3]], device="cuda"), torch.cuda.CUDAGraph()
    options = {"attention_mask": torch.ones(3, 1, 1, 1, dtype=torch.bool, device="cuda"), "use_cache": False}
    tuned(ids, **options)
    with torch.cuda.graph(graph):
        found = tuned(ids, **options).logits
    for _ in range(2):
        ids += 11
        graph.replay()
        assert distance(found, stock(ids, **options).logits) < 0.01


def test_a_compiled_model_calls_the_same_kernels(calls):
    stock, tuned = pair("qwen3_moe")
    check(calls, "qwen3_moe", torch.compile(tuned, backend="aot_eager", fullgraph=True), stock)


def test_autocast_casts_a_layers_input(calls):
    layer = pair("bert")[1].bert.encoder.layer[0].intermediate
    x = torch.randn(3, 64, device="cuda")
    with torch.autocast("cuda", torch.float16):
        assert torch.equal(layer(x), layer(x.half()))
    assert len(calls) == 2


def test_a_script_with_no_main_guard_tunes_beside_its_model(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    variables = environment(GEMMSMITH_DATA_DIR=str(tmp_path / "store"))
    result = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, env=variables)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("gemmsmith covers") == 2


@pytest.fixture
def drafts(monkeypatch):
    """`tune` gets drafts, which take every M."""

    def obtain(specs, *_, **__):
        return {spec.name: function_for(spec.workloads[0]) for spec in specs}, {}

    monkeypatch.setattr("gemmsmith.torch.tuning_client.obtain", obtain)


@pytest.mark.usefixtures("drafts")
def test_an_example_is_run_on_the_gpu_and_leaves_its_random_numbers():
    model, state = tiny("qwen3_moe", torch.float16, "cuda"), torch.cuda.get_rng_state()
    seen = tune(model, example=lambda: (logits(model), torch.rand(4, device="cuda"))).example
    assert (seen.kernel_calls, seen.pytorch_calls, seen.idle) == (CALLS["qwen3_moe"], {}, [])
    assert seen.distance < 0.01
    assert torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.usefixtures("drafts")
def test_an_f32_model_gets_tf32_kernels_while_pytorch_allows_them(calls, monkeypatch):
    stock, tuned = (tiny("qwen2", device="cuda") for _ in range(2))
    with monkeypatch.context() as patch:
        patch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
        assert all("tf32" in name for name in tune(tuned).spans)
        check(calls, "qwen2", tuned, stock)
    calls.clear()
    assert distance(logits(tuned), logits(stock)) < 1e-5
    assert not calls

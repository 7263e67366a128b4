"""The plug-in inside the real vLLM's loader and layers, on a mock GPU that computes. .ci/run installs each release."""

import multiprocessing
import re
import shutil
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

if not find_spec("vllm"):
    pytest.skip("needs vLLM", allow_module_level=True)

# ruff: noqa: F811  # of the fixtures
import torch
import vllm_host as host
from mock_gpu import invented
from quantised_checkpoints import edit_config
from quantised_fixtures import gpu  # noqa: F401
from quantised_gpu import function_for
from tiny_models import distance
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import (
    Mxfp4MoeBackend,
    mxfp4_round_up_hidden_size_and_intermediate_size,
)
from vllm_checkpoints import CHECKPOINTS, write
from vllm_experts import topk_softmax
from vllm_fixtures import engine, locked, scramble  # noqa: F401

from gemmsmith.models.rows import Options
from gemmsmith.service.imports.files import read_path
from gemmsmith.torch import tuning_client
from gemmsmith.tuner.errors import GemmsmithError, InvalidInput
from gemmsmith.tuner.workload.packing import packed_bytes

DENSE = [name for name in CHECKPOINTS if "experts" not in name and (host.IS_OLDEST or "act_order" not in name)]
QUANTISED_EXPERTS = [name for name in CHECKPOINTS if name.startswith("experts_")]
BLOCK = "model.layers.0"


def outputs(model, rows=5):
    """What every GEMM of a block, and the head, gives. It takes vLLM's model or transformers'."""
    block, is_vllm = model.model.layers[0], hasattr(model, "compute_logits")
    attention, dtype = block.self_attn, model.model.norm.weight.dtype
    x = torch.randn(rows, 256, generator=torch.Generator().manual_seed(rows)).bfloat16().to(dtype)
    if not is_vllm:
        qkv = torch.cat([attention.q_proj(x), attention.k_proj(x), attention.v_proj(x)], 1)
        return [qkv, attention.o_proj(x), block.mlp(x[None])[0], model.lm_head(x)]
    own_x = x.chunk(attention.o_proj.tp_size, 1)[attention.o_proj.tp_rank]
    results = [attention.qkv_proj(x), attention.o_proj(own_x), block.mlp(x), model.compute_logits(x)]
    return [result[0] if isinstance(result, tuple) else result for result in results]


def off(found, expected):
    return max(distance(*pair) for pair in zip(found, expected, strict=True))


def routed(model, stock):
    """The result of vLLM's experts, for this rank's share of them, and of transformers'."""
    x, logits, layer = torch.randn(5, 256).bfloat16(), torch.randn(5, 4).bfloat16(), experts_of(model)
    weights, ids = logits.float().softmax(1).topk(4)
    if layer.quant_method.is_monolithic:
        found = layer.forward_monolithic(x=x, router_logits=logits, input_ids=None)
    else:
        found = layer.forward_modular(x=x, topk_weights=weights, topk_ids=ids.int())
    return found, stock.model.layers[0].mlp.experts(x.float(), ids, weights)


def experts_of(model):
    return model.model.layers[0].mlp.experts.routed_experts


def held_bytes(layer):
    """Of all memory that a layer's parameters, or Triton's tensors in it, keep."""
    others = [value.storage.data for value in vars(layer).values() if isinstance(value, SimpleNamespace)]
    storages = [tensor.untyped_storage() for tensor in (*layer.parameters(), *others)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize(("name", "ep"), [("bf16", None), ("gptq", None), ("experts", None), ("experts_awq", 2)])
def test_two_ranks_tune_the_same_shards_and_add_up_to_the_model(engine, name, ep, tmp_path):
    """This comes first: once vLLM has loaded a model, it has threads whose locks a forked rank would wait for."""
    stock, fork = write(name, tmp_path), multiprocessing.get_context("fork")
    results = fork.SimpleQueue()
    invented(0)  # the first compiles a kernel, which each rank then inherits

    def rank(index):
        with engine.start(rank=index, tensor_parallel_size=2, enable_expert_parallel=bool(ep)) as model:
            if "experts" in name:
                found, expected = routed(model, stock)
                error = distance(host.distributed.tensor_model_parallel_all_reduce(found.float()), expected)
            else:
                found, expected = outputs(model)[1:], outputs(stock)[1:]
                error = off(found[: 3 - index], expected[: 3 - index])  # only the first has the logits
        results.put((error, len(engine.gpu.launches), {w.id for w in engine.gpu.tuned}))

    ranks = [fork.Process(target=rank, args=(index,), daemon=True) for index in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
        assert process.exitcode == 0
        error, launches, tuned = results.get()
        assert error < 0.02
        assert launches == (1 if "experts" in name else 5)
        assert tuned == locked(tmp_path, tp=2, ep=ep)


@pytest.mark.parametrize("name", DENSE)
def test_every_layer_is_ours_and_right_and_is_what_a_lock_pins(engine, name, tmp_path, caplog):
    stock = write(name, tmp_path)
    with engine.start() as model:
        assert "took 5 of 5 layers" in caplog.text
        assert off(outputs(model), outputs(stock)) < CHECKPOINTS[name].rounding
    assert [w.gate for w in engine.gpu.launches] == ["none", "none", "halves", "none", "none"]
    assert {w.id for w in engine.gpu.tuned} == locked(tmp_path)


@pytest.mark.parametrize("reorders", [False, True])
def test_experts_are_ours_even_where_vllm_reorders_them(engine, reorders, tmp_path, monkeypatch):
    stock = write("experts", tmp_path)
    monkeypatch.setattr(host.UnquantizedFusedMoEMethod, "reorders", reorders)
    with engine.start() as model:
        assert distance(*routed(model, stock)) < 0.01
        assert experts_of(model).w13_weight.ndim == (1 if reorders else 3)
    assert [w.top_k for w in engine.gpu.launches] == [4]
    assert {w.id for w in engine.gpu.tuned} <= locked(tmp_path)


@pytest.mark.parametrize("name", QUANTISED_EXPERTS)
def test_quantised_experts_are_ours_and_pinned_and_reload_with_no_second_copy(engine, name, tmp_path, caplog):
    stock = write(name, tmp_path)
    restore = scramble(tmp_path)
    with engine.start() as model:
        assert re.search("runs .*experts at", caplog.text), caplog.text
        assert distance(*routed(model, stock)) > 0.5
        layer, (w,) = experts_of(model), engine.gpu.launches
        before = layer.w13_weight.data_ptr(), layer.w2_weight.data_ptr(), held_bytes(layer)
        assert not w.group_size or held_bytes(layer) < 1.2 * w.groups * sum(map(packed_bytes, w.parts))
        restore()
        host.reload_weights(model, engine.config, tmp_path)
        assert distance(*routed(model, stock)) < CHECKPOINTS[name].rounding / 2
        assert engine.gpu.launches == [w, w]
        assert (layer.w13_weight.data_ptr(), layer.w2_weight.data_ptr(), held_bytes(layer)) == before
    assert {w.id for w in engine.gpu.tuned if w.top_k} <= locked(tmp_path)


def test_a_lock_pads_each_ranks_share_of_gpt_oss_as_vllm_does(tmp_path):
    write("experts_gpt_oss", tmp_path)
    for tp, ep in ((2, None), (4, None), (2, 2)):
        specs = read_path(tmp_path / "config.json", Options(engine="vllm", tp=tp, ep=ep)).specs
        _, n = mxfp4_round_up_hidden_size_and_intermediate_size(Mxfp4MoeBackend.TRITON, 256, 192 if ep else 192 // tp)
        assert [w.n for spec in specs if (w := spec.workloads[0]).top_k] == [n]


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("experts_fp8_tensor", {"activation_scheme": "static"}, "fixed scales for FP8 activations"),
        *[("experts_gptq", {"desc_act": True}, "act-order")] * host.IS_OLDEST,
    ],
)
def test_experts_in_a_format_that_no_kernel_has_are_left_and_not_pinned(engine, name, change, reason, tmp_path, caplog):
    write(name, tmp_path)
    edit_config(tmp_path, quantization_config=CHECKPOINTS[name].config | change)
    with engine.start():
        assert not any(w.top_k for w in engine.gpu.tuned)
    assert not any(
        spec.workloads[0].top_k for spec in read_path(tmp_path / "config.json", Options(engine="vllm")).specs
    )
    assert re.search(f"leaves .*experts to vLLM: .*{reason}", caplog.text)


def test_experts_whose_kernel_routes_otherwise_than_their_router_are_left(engine, tmp_path, monkeypatch, caplog):
    write("experts_gpt_oss", tmp_path)
    monkeypatch.setattr(
        "vllm._custom_ops.topk_softmax", lambda w, ids, _, logits, *__, **___: topk_softmax(w, ids, _, logits / 2, True)
    )
    with engine.start():
        assert re.search("leaves .*experts to vLLM: vLLM computes something else", caplog.text)


@pytest.mark.parametrize("reason", ["code of its own", "a model's own method", "activation_clamp_value", "dummy"])
def test_experts_that_the_comparison_cannot_vouch_for_are_left(engine, reason, tmp_path, monkeypatch, caplog):
    class Substituting(host.RoutedExperts):
        def forward_modular(self, *arguments, **named):
            return super().forward_modular(*arguments, **named)

    def altered(layer, *arguments, made=host.RoutedExperts.__init__, **named):
        made(layer, *arguments, **named)
        if reason == "code of its own":
            layer.__class__ = Substituting
        elif reason == "a model's own method":
            layer.quant_method.__class__ = type("Own", (type(layer.quant_method),), {})
        elif reason == "activation_clamp_value":
            layer.moe_config.activation_clamp_value = 1e4

    write("experts", tmp_path)
    monkeypatch.setattr(host.RoutedExperts, "__init__", altered)
    config = host.engine_config(tmp_path, {})
    config.load_config.load_format = "dummy" if reason == "dummy" else "auto"
    with host.loaded(config, tmp_path / "rendezvous"):
        assert engine.gpu.tuned and not any(w.top_k for w in engine.gpu.tuned)
    assert re.search(f"leaves .*experts to vLLM: .*{reason}", caplog.text)


def test_it_does_nothing_until_it_is_asked_for(engine, tmp_path, caplog):
    write("bf16", tmp_path)
    with engine.start(None) as model:
        outputs(model)
    assert (engine.gpu.tuned, engine.gpu.launches, caplog.text.count("gemmsmith")) == ([], [], 0)


def test_vllm_keeps_each_m_that_it_wins_in_one_compiled_graph(engine, tmp_path):
    stock = write("bf16", tmp_path)
    engine.speedup = lambda site, m: 1.2 if m <= 16 else 0.9
    with engine.start() as model:
        mlp = torch.compile(model.model.layers[0].mlp, fullgraph=True, dynamic=True, backend="aot_eager")
        with torch._dynamo.config.patch(error_on_recompile=True):
            for m, launches in ((16, 2), (17, 0), (3, 2), (64, 0), (65, 0)):
                engine.gpu.launches.clear()
                x = torch.randn(m, 256).bfloat16()
                assert distance(mlp(x), stock.model.layers[0].mlp(x.float())) < 0.01
                assert len(engine.gpu.launches) == launches


@pytest.mark.parametrize(("at_large_m", "launches"), [(1.0, 5), (0.5, 0)])
def test_repacked_weights_are_taken_at_every_m_or_none(engine, at_large_m, launches, tmp_path):
    stock = write("gptq", tmp_path)
    engine.speedup = lambda site, m: 1.2 if m < 16 and (launches or "head" not in site.path) else at_large_m
    with engine.start() as model:
        assert off(outputs(model, 40), outputs(stock, 40)) < 0.005
        qkv = next(w for w in engine.gpu.tuned if w.bias)
        weights = model.model.layers[0].self_attn.qkv_proj.state_dict().values()
        assert sum(tensor.nbytes for tensor in weights) < 1.2 * packed_bytes(qkv), "a second copy is kept"
    assert len([w for w in engine.gpu.launches if w.group_size]) == launches * 4 // 5


def test_a_later_start_races_nothing_and_other_kernels_get_another_compile_cache(engine, tmp_path, monkeypatch):
    write("bf16", tmp_path)
    keys = []
    for _ in range(2):
        with engine.start():
            keys.append(host.compile_key(engine.config))
    assert len(engine.races) == len(set(engine.races)) <= 5
    functions = {str(w.id): function_for(w.replace(m=2)) for w in engine.gpu.tuned}
    engine.gpu.tuned.clear()
    monkeypatch.setattr("gemmsmith.vllm.functions.load", lambda path: functions)
    for missing in (None, min(functions)):
        functions.pop(missing, None)
        with engine.start({"bundle": str(tmp_path / "kernels")}):
            keys.append(host.compile_key(engine.config))
    assert keys[0] == keys[1] and keys[2] != keys[3]
    assert engine.gpu.tuned == [], "a start with a bundle has tuned"
    assert list((tmp_path / "kernels.vllm-races").glob("*.json"))


def test_a_model_with_a_copy_of_the_config_has_its_own_compile_cache_and_page(engine, tmp_path, monkeypatch):
    """A draft has such a copy, and so has the language model inside a multimodal one."""
    write("bf16", tmp_path)
    write("gptq", draft := tmp_path / "draft")
    obtain, keys = Mock(wraps=tuning_client.obtain), set()
    monkeypatch.setattr(tuning_client, "obtain", obtain)
    for speedup in (1.2, 0.9):
        engine.speedup = lambda site, m, speedup=speedup: speedup if site.workload.group_size else 1.2
        with engine.start():
            config = host.configs.replace(engine.config, model_config=host.engine_config(draft).model_config)
            host.get_model(vllm_config=config, prefix="draft_model")
            keys.add(host.compile_key(config))
        shutil.rmtree(tmp_path / "store")
    assert len(keys) == 2
    assert [call.kwargs["model"].name for call in obtain.mock_calls] == [str(tmp_path), str(draft)] * 2


def test_a_layer_that_vllm_computes_otherwise_is_left_to_it(engine, tmp_path, monkeypatch, caplog):
    write("gptq", tmp_path)
    plain = host.IntegerKernel.apply_weights
    monkeypatch.setattr(host.IntegerKernel, "apply_weights", lambda *arguments: plain(*arguments).clamp(max=8))
    with engine.start() as model:
        found = outputs(model)
    assert len(engine.gpu.launches) == 1
    assert f"leaves {BLOCK}.mlp.down_proj to vLLM: vLLM computes something else" in caplog.text
    with engine.start(None) as model:
        assert off(found, outputs(model)) < 0.001


def test_an_mlp_that_touches_its_gate_is_not_fused(engine, tmp_path, monkeypatch):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_up_proj(x)[0] * 2))[0]

    write("fp8_block", tmp_path)
    monkeypatch.setattr("vllm.model_executor.models.qwen3.Qwen3MLP.forward", forward)
    with engine.start() as model:
        found = outputs(model)
    assert [w.gate for w in engine.gpu.launches] == ["none"] * 5
    with engine.start(None) as model:
        assert off(found, outputs(model)) < 0.1


@pytest.mark.parametrize("name", ["bf16", "fp8_tensor", "w4a16", "awq", "mxfp4", "experts"])
def test_weights_are_reloaded_where_graphs_read_them(engine, name, tmp_path, monkeypatch):
    stock = write(name, tmp_path)
    restore = scramble(tmp_path)
    monkeypatch.setattr(host.UnquantizedFusedMoEMethod, "reorders", True)

    def error():
        return distance(*routed(model, stock)) if "experts" in name else off(outputs(model), outputs(stock))

    with engine.start() as model:
        before = {path: tensor.data_ptr() for path, tensor in model.named_parameters() if "scale" not in path}
        assert error() > 0.5
        restore()
        host.reload_weights(model, engine.config, tmp_path)
        engine.gpu.launches.clear()
        assert error() < CHECKPOINTS[name].rounding
        assert len(engine.gpu.launches) == (1 if "experts" in name else 5)
        assert before.items() <= {path: tensor.data_ptr() for path, tensor in model.named_parameters()}.items()


def test_a_compiled_graph_follows_a_weight_that_is_replaced(engine, tmp_path):
    write("bf16", tmp_path)
    with engine.start() as model:
        layer, x = model.model.layers[0].self_attn.o_proj, torch.randn(3, 256).bfloat16()
        for weight in (layer.weight, torch.nn.Parameter(layer.weight.flip(0), requires_grad=False)):
            layer.weight = weight
            for given in (weight, weight.detach()):
                found = torch.ops.gemmsmith.vllm_linear(x, given, layer.bias, 256, "")
                assert distance(found, x.float() @ weight.float().T + layer.bias) < 0.01
        assert len(engine.gpu.launches) == 4
        with pytest.raises(GemmsmithError, match="a weight of no layer"):
            torch.ops.gemmsmith.vllm_linear(x, weight.clone(), None, 256, "")


def test_batch_invariance_takes_a_layer_at_every_m_or_none(engine, tmp_path, monkeypatch):
    write("bf16", tmp_path)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    engine.speedup = lambda site, m: 0.95 if m == 8 else 1.2
    with engine.start() as model:
        outputs(model, 8)
    assert [w.batch_invariant for w in engine.gpu.launches] == [True] * 5


def test_an_unknown_release_keeps_every_layer(engine, tmp_path, monkeypatch, caplog):
    write("bf16", tmp_path)
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    monkeypatch.setattr(host.base_loader, "process_weights_after_loading", host.utils.process_weights_after_loading)
    with engine.start() as model:
        outputs(model)
    assert engine.gpu.tuned == engine.gpu.launches == []
    assert "leaves every layer to vLLM: it knows vLLM 0.26 and 0.36, not 0.99.0" in caplog.text


def test_lora_keeps_every_layer(engine, tmp_path, caplog):
    write("bf16", tmp_path)
    config = host.engine_config(tmp_path, {})
    config.lora_config = host.configs.LoRAConfig()
    with host.loaded(config, tmp_path / "rendezvous"):
        assert engine.gpu.tuned == []
    assert "leaves every layer to vLLM: LoRA is on" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (True, "should be a JSON object"),
        ({"bundel": "kernels"}, "has no option 'bundel'"),
        ({"bundle": "kernels", "m": 16}, "m does not apply"),
        ({"bundle": "absent"}, "absent"),
        ({"m": "1..x"}, "^m: "),
        ({"trials": 0}, "^trials: "),
    ],
)
def test_a_wrong_option_stops_the_start(engine, options, message, tmp_path):
    write("bf16", tmp_path)
    with pytest.raises(InvalidInput, match=message), engine.start(options):
        pass

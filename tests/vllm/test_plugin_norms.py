"""Norms that the plug-in's pass takes into the layers around them, under vLLM's own compiler on the CPU."""

import re
from functools import partial
from importlib.util import find_spec
from unittest.mock import Mock

import pytest

if not find_spec("vllm"):
    pytest.skip("needs vLLM", allow_module_level=True)

# ruff: noqa: F811  # of the fixtures
import torch
import vllm_host as host
from quantised_fixtures import gpu  # noqa: F401
from quantised_gpu import function_for
from tiny_models import distance
from torch.fx.experimental.proxy_tensor import make_fx
from vllm_checkpoints import write, write_blocks
from vllm_fixtures import engine, locked, scramble  # noqa: F401

from gemmsmith.vllm import norms, race
from gemmsmith.vllm.formats import Unsupported
from gemmsmith.vllm.norm_pass import NormPass
from gemmsmith.vllm.norms import pass_of
from gemmsmith.vllm.race import norm_speedups

EPS = 0.01  # that of `write_blocks`


def test_a_compiled_model_has_its_norms_fused_after_reloading_and_from_the_cache(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))  # which vLLM sets for good
    stock = write_blocks(tmp_path, "qwen2")
    restore = scramble(tmp_path)

    def error(model, rows):
        ids = 3 + torch.arange(rows) * 7 % 90
        engine.gpu.launches.clear()
        found = host.logits(model, engine.config, ids)
        assert [bool(w.epilogue) for w in engine.gpu.launches[:12]] == [False, *[True] * 10, False]
        return distance(found, stock(ids[None]).logits[0])

    with engine.start(compiled=True) as model:
        assert error(model, 16) > 0.5
        restore()
        host.reload_weights(model, engine.config, tmp_path)
        assert max(error(model, rows) for rows in (1, 5, 40)) < 0.03
    assert {w.id for w in engine.gpu.tuned} == locked(tmp_path)

    torch.compiler.reset()
    engine.races.clear()
    monkeypatch.setattr(NormPass, "__call__", lambda *_: pytest.fail("a later start has compiled"))
    with engine.start(compiled=True) as model:
        assert error(model, 16) < 0.03
    assert engine.races == []


@pytest.mark.parametrize(
    ("family", "sizes", "fused"), [("qwen3", {}, 2), ("llama", {"attention_bias": True, "mlp_bias": True}, 1)]
)
def test_a_lock_pins_what_is_asked_for(engine, family, sizes, fused, tmp_path):
    write_blocks(tmp_path, family, **sizes)
    with engine.start(compiled=True):
        assert len(pass_of(engine.config).fusions) == fused
    assert {w.id for w in engine.gpu.tuned} == locked(tmp_path)


def test_a_bundle_without_a_fusion_keeps_its_layers_and_gets_another_graph(engine, tmp_path, monkeypatch, caplog):
    write_blocks(tmp_path)
    with engine.start(compiled=True):
        functions = {w.id: function_for(w.replace(m=2)) for w in engine.gpu.tuned}
    monkeypatch.setattr("gemmsmith.vllm.functions.load", lambda path: functions)
    keys = set()
    for missing in (None, next(w.id for w in engine.gpu.tuned if w.epilogue and w.gate == "halves")):
        functions.pop(missing, None)
        caplog.clear()
        with engine.start({"bundle": str(tmp_path / "kernels")}, compiled=True):
            keys |= {host.compile_key(engine.config), pass_of(engine.config).uuid()}
    assert len(keys) == 4
    assert "took 13 of 13 layers" in caplog.text
    assert re.search("leaves .*post_attention_layernorm .* the bundle has no", caplog.text)
    assert re.search("fuses .*input_layernorm", caplog.text)


@pytest.mark.parametrize("reason", ["vLLM is as fast", "a layer beside it is vLLM's", "vLLM computes something else"])
def test_norms_that_lose_or_differ_are_left(engine, reason, tmp_path, monkeypatch, caplog):
    write_blocks(tmp_path)
    if "fast" in reason:
        engine.speedup = lambda site, m: 1.0 if "norm" in site.path else 1.2
    elif "beside" in reason:
        engine.speedup = lambda site, m: 0.9 if site.path.endswith(("o_proj", "qkv_proj")) else 1.2
    else:
        monkeypatch.setattr(
            "gemmsmith.vllm.comparison.native_add_norm", lambda *given: norms.native_add_norm(*given[:3], 0)
        )
    with engine.start(compiled=True):
        assert pass_of(engine.config).fusions == {}
    assert len(set(re.findall(f"leaves .*layernorm .* to vLLM: {reason}", caplog.text))) == 2


@pytest.mark.parametrize("comparisons", [(Unsupported("differs"), None), (None, Unsupported("differs"))])
def test_a_norm_that_differs_is_not_fused_for_another_models_sake(engine, comparisons, tmp_path, monkeypatch):
    """A model and its draft share the pass, and EAGLE's block has the shapes of its target's."""
    write_blocks(tmp_path, num_hidden_layers=1)
    monkeypatch.setattr("gemmsmith.vllm.takeover.compare_norm", Mock(side_effect=comparisons))
    with engine.start(compiled=True):
        host.get_model(vllm_config=engine.config, prefix="draft_model")
        assert pass_of(engine.config).fusions == {}


@pytest.mark.parametrize("reason", ["not in bf16", "batch invariance", "not compiled", "has another"])
def test_norms_that_cannot_be_fused_are_not_tuned(engine, reason, tmp_path, monkeypatch, caplog):
    write("f16_tied", tmp_path) if "bf16" in reason else write_blocks(tmp_path)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int("batch" in reason)))
    if "another" in reason:
        monkeypatch.setitem(host.INDUCTOR, "post_grad_custom_post_pass", "a user's")
    with engine.start(compiled="compiled" not in reason):
        assert engine.gpu.tuned and not any(w.epilogue for w in engine.gpu.tuned)
    assert re.search(f"leaves .*norms? to vLLM: .*{reason}", caplog.text)


def test_ranks_fuse_no_norm(tmp_path):
    write_blocks(tmp_path)
    assert "all-reduce" in norms.obstacle_to_norms(host.engine_config(tmp_path, {}, True, tensor_parallel_size=2))


@pytest.mark.parametrize("adds_apart", [False, True])
def test_the_pass_fuses_only_what_its_functions_compute(engine, adds_apart, tmp_path):
    def fuses(between=lambda h: h.view(1, -1, 256), eps=EPS, rows=slice(None), also=None):
        def steps(x, residual, gamma, first, second):
            h = between(linear(x, first, None, before.width, before.function_id))
            if adds_apart:
                normed = ir.rms_norm(total := residual[:, rows] + h, gamma, eps)
            else:
                normed, total = ir.fused_add_rms_norm(h, residual[:, rows], gamma, eps)
            results = linear(normed, second, None, after.width, after.function_id), total
            return *results, *[{"h": h, "normed": normed}[name] for name in [also] if name]

        x, residual = torch.randn(4, 256).bfloat16(), torch.randn(1, 4, 256).bfloat16()
        tensors = [x, residual, *(module.weight.data for module in (site.norm, before.layer, after.layer))]
        module = make_fx(steps, tracing_mode="fake")(*tensors)
        pass_of(engine.config)(module.graph)
        module.graph.lint()
        module.recompile()
        for found, expected in zip(module(*tensors), steps(*tensors), strict=True):
            assert found.shape == expected.shape and distance(found, expected) < 0.01
        return "epilogue" in module.code

    write_blocks(tmp_path, num_hidden_layers=1)
    linear, ir, sites = torch.ops.gemmsmith.vllm_linear, torch.ops.vllm_ir, []
    engine.speedup = lambda site, m: sites.append(site) or 1.2
    with engine.start(compiled=True):
        site = sites[-1]
        before, after = site.before, site.after
        assert fuses()
        others = (
            {"between": lambda h: -h.view(1, -1, 256)},
            {"eps": 1e-5},
            {"rows": slice(1)},
            {"also": "h"},
            {"also": "normed"},
        )
        assert not any(fuses(**other) for other in others)


def test_both_sides_of_a_race_compute_the_same_on_copies_of_the_weights(engine, tmp_path, monkeypatch):
    def speedup(unfused, fused, device):
        pairs = [pair for one, other in zip(unfused, fused, strict=True) for pair in zip(one(), other(), strict=True)]
        assert max(distance(*pair) for pair in pairs) < 0.01
        return len({call.args[0][1].weight.data_ptr() for call in fused})

    write_blocks(tmp_path, num_hidden_layers=1)
    monkeypatch.setattr(race.races, "speedup", speedup)
    monkeypatch.setattr(race.races, "copies_needed", lambda size: 3)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    monkeypatch.setattr(race, "norm_speedups", lambda site, sizes: found.update(norm_speedups(site, sizes)) or found)
    found = {}
    with engine.start(compiled=True):
        assert found[1] == found[64] == 3

"""The races of fused layers and experts against the stock modules: both sides run on a mock GPU, with a mock clock."""

import copy
from collections import defaultdict
from math import inf
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
pytest.importorskip("transformers", reason="needs transformers, an optional extra")

from computing_gpu import ComputingGpu, bundle_for, function_for  # noqa: E402
from tiny_models import distance, logits, tiny  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from gemmsmith.torch import Operator, races, swap  # noqa: E402
from gemmsmith.torch.operators import launch_cache, registry  # noqa: E402
from gemmsmith.torch.placement import place, wanted  # noqa: E402
from gemmsmith.torch.report import report_of  # noqa: E402

SPANS = [(1, 2, 1.2), (3, 4, 0.5), (5, 6, 0.99), (7, 8, 0.99)]


@pytest.fixture(autouse=True)
def clock(mock, tmp_path, monkeypatch):
    """A race gives `speedups[m]`, or raises it, once the two sides have agreed. `raced` has the workload of each."""

    def eager_speedup(theirs, ours, device):
        expected = tree_leaves(theirs())
        assert not gpu.launches
        assert max(distance(*pair) for pair in zip(tree_leaves(ours()), expected, strict=True)) < 0.004
        clock.raced.append(w := gpu.launches.pop())
        if isinstance(clock.speedups[w.m], Exception):
            raise clock.speedups[w.m]
        return clock.speedups[w.m]

    monkeypatch.setenv("GEMMSMITH_DATA_DIR", str(tmp_path / "store"))
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: not tensor.is_meta))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", bool)
    monkeypatch.setattr(races, "eager_speedup", eager_speedup)
    monkeypatch.setattr(races, "speedup", lambda theirs, ours, device: eager_speedup(theirs[-1], ours[-1], device))
    with ComputingGpu(mock, tmp_path).in_pytorch() as gpu, torch.no_grad():
        clock = SimpleNamespace(speedups=defaultdict(lambda: 1.1), raced=[], gpu=gpu)
        yield clock


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.GELU()).half()


def swapped(model, spans=SPANS):
    return report_of(place(model, bundle_for(model, spans=spans)))


def taken(clock, call):
    """The values of M that run a kernel."""
    for m in range(1, 10):
        call(torch.ones(m, 64).half())
    found = [w.m for w in clock.gpu.launches]
    clock.gpu.launches.clear()
    return found


def test_a_fused_span_that_lost_is_taken_if_it_beats_the_module_at_both_ends(clock):
    clock.speedups |= {4: 1.05, 6: 0.98, 7: 1.0}
    report = swapped(model := mlp())
    assert [w.m for w in clock.raced] == [3, 4, 5, 6, 7, 8]
    assert taken(clock, model) == taken(clock, copy.deepcopy(model)) == [1, 2, 3, 4, 7, 8]
    words = "raced against the stock module: 1.05× at M = 3..4, 0.98× at M = 5..6, 1.00× at M = 7..8"
    assert str(report).splitlines()[-1] == f"1 × 0 + gelu: {words}"
    assert report.outcomes[0].reason.endswith(words)


@pytest.mark.parametrize(
    ("family", "kinds"), [("qwen2", 2), ("phi3", 1), ("gpt2", 1), ("qwen3_moe", 2), ("gpt_oss", 2), ("llama4_text", 2)]
)
def test_each_kind_of_site_is_raced_once_and_the_model_is_as_it_was(clock, family, kinds):
    stock, hooked = tiny(family, torch.float16, num_hidden_layers=2), []
    model = copy.deepcopy(stock)
    for name, module in model.named_modules():
        if name.endswith((".mlp", ".mlp.experts", ".self_attn")):
            module.register_forward_pre_hook(lambda *_: hooked.append(True))
    random = torch.get_rng_state()
    assert "not raced" not in str(swapped(model, [(10, 10, 0.5)]))
    assert len(clock.raced) == len(set(clock.raced)) == kinds
    assert not hooked
    assert torch.equal(torch.get_rng_state(), random)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert distance(logits(model), logits(stock)) < 0.004
    assert sorted(w.id for w in clock.gpu.launches) == sorted(w.id for w in 2 * clock.raced)


def test_experts_must_beat_the_module_even_where_they_beat_cublaslt(clock):
    block = tiny("qwen3_moe", torch.float16).model.layers[0].mlp
    clock.speedups |= {1: 0.9, 3: 2}
    assert "0.90× at M = 1..2, 1.10× at M = 3..8" in str(swapped(block))
    assert taken(clock, lambda x: block(x[None])) == [3, 4, 5, 6, 7, 8]

    block.experts.config._experts_implementation = "eager"  # another rival, and so another race
    clock.speedups |= dict.fromkeys(range(9), 0.9)
    assert "experts: the stock module was faster" in str(swapped(block))
    assert taken(clock, lambda x: block(x[None])) == []


def test_experts_take_the_spans_that_the_module_has_no_memory_for_until_it_has(clock):
    block = tiny("qwen3_moe", torch.float16).model.layers[0].mlp
    clock.speedups |= dict.fromkeys(range(5, 9), inf)
    assert "1.10× at M = 1..4, it ran out of memory at M = 5..8" in str(swapped(block))
    assert taken(clock, lambda x: block(x[None])) == [*range(1, 9)]
    clock.speedups.clear()
    clock.raced.clear()
    assert "1.10× at M = 1..8" in str(swapped(block))
    assert [w.m for w in clock.raced] == [5, 6, 7, 8]


def test_a_later_swap_reads_the_races(clock, tmp_path):
    first = swapped(mlp())
    clock.raced.clear()
    assert (swapped(mlp()), clock.raced) == (first, [])
    assert len(list((tmp_path / "store" / "module-races").glob("*.json"))) == 1


def test_a_verdict_belongs_to_its_model_and_goes_with_an_exported_graph(clock):
    bundle = bundle_for(model := mlp(), spans=SPANS)
    swap(model, bundle)
    swap(mlp().to("meta"), bundle)
    exported = torch.export.export(model, (x := torch.ones(3, 64).half(),)).module()
    registry._registry.clear()  # as in another process
    registry.choose.cache_clear()
    launch_cache.routes.clear()
    Operator(*bundle.values())
    exported(x)
    assert [w.m for w in clock.gpu.launches] == [3]


def test_a_full_gpu_races_what_fits_and_the_rest_next_time(clock):
    clock.speedups[6] = torch.OutOfMemoryError()
    report = swapped(model := mlp())
    assert "not raced at a larger M, because the GPU has too little free memory" in str(report)
    assert taken(clock, model) == [1, 2, 3, 4]
    del clock.speedups[6], clock.raced[:]
    swapped(model)
    assert [w.m for w in clock.raced] == [5, 6, 7, 8]


@pytest.mark.parametrize("obstacle", ["not on a GPU", "being captured", "or compiled", "global hook", "ValueError: no"])
def test_where_no_race_can_run_the_spans_decide(clock, monkeypatch, caplog, obstacle):
    bundle = bundle_for(model := mlp(), spans=SPANS)
    clock.speedups[3] = ValueError("no")
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cuda", obstacle != "not on a GPU")
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: obstacle == "being captured")
        if obstacle == "or compiled":
            with FlopCounterMode(display=False):  # which watches operators, as a tracer does
                swap(model, bundle)
        elif obstacle == "global hook":
            with nn.modules.module.register_module_forward_hook(lambda *_: None):
                swap(model, bundle)
        else:
            swap(model, bundle)
    assert obstacle in caplog.text
    assert len(clock.raced) == (obstacle == "ValueError: no")
    assert taken(clock, model) == [1, 2]


def test_a_batch_invariant_function_is_not_raced(clock):
    (site,) = wanted(model := mlp())
    swap(model, {"up": function_for(site.workload.replace(batch_invariant=True), SPANS)})
    assert (clock.raced, taken(clock, model)) == ([], [*range(1, 10)])

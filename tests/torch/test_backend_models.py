"""Whole models under the backend of torch.compile."""

# ruff: noqa: F811 (tests take the fixtures that are imported)

import copy
from functools import partial

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
transformers = pytest.importorskip("transformers", reason="needs transformers, an optional extra")

from compiled_graphs import backend, function_of  # noqa: E402, F401
from computing_gpu import bundle_for  # noqa: E402
from tiny_models import distance, logits, tiny, with_random_norms  # noqa: E402
from torch import nn  # noqa: E402
from torch._inductor.utils import run_and_get_code  # noqa: E402

from gemmsmith.torch import swap  # noqa: E402
from gemmsmith.torch.backend.compiler import compile_graph  # noqa: E402

RESIDUAL = "d[m, n] = acc + x0[m, n]; y1[m, n] = d * x1[n]; y2[m] = rsqrt(row_sum(d * d) / 64 + 1e-06)"
QWEN3 = [
    "t1 = acc * x0[m]; t2 = t1 * rsqrt(block_sum(t1 * t1, 16) / 16 + 1e-06) * where(n < 64, x1[n % 16], x2[n % 16]); "
    "d[m, n] = where(n < 96, t2 * x3[m, n % 16] + rotate_half(t2, 16) * x4[m, n % 16], t1)",
    RESIDUAL,
    "d[m, n] = silu(gate * x0[m]) * (up * x0[m])",
    RESIDUAL,
]
HEAD = "d[m, n] = acc * x0[m]"


def model_of(family, layers=1):
    return with_random_norms(tiny(family, torch.bfloat16, num_hidden_layers=layers))


def epilogues(backend, compiled, stock, **shape):
    """Of a pass, which is about as near the model in f32 as the stock one is."""
    found, launches = backend.launches(partial(logits, compiled, **shape))
    expected = logits(copy.deepcopy(stock).float(), **shape)
    assert distance(found, expected) < 1.5 * distance(logits(stock, **shape), expected)
    return [w.epilogue for w in launches]


def test_a_layer_is_four_kernels_and_each_kind_is_raced_once(backend, capsys):
    model = model_of("qwen3", layers=2)
    weights = copy.deepcopy(model.state_dict())
    assert epilogues(backend, backend.compile(model), model) == [*QWEN3, *QWEN3, HEAD]
    assert (backend.kinds.count("mean"), [len(specs) for specs in backend.tuned]) == (1, [5])
    assert {w.m for spec in backend.tuned[0] for w in spec.workloads} == {10}
    assert len(backend.raced) <= 6
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    report = capsys.readouterr().out
    assert "covers 100% of the 79,872 weights" in report
    assert "self_attn.q_proj+k_proj+v_proj over Inductor's code: 1.50× at M = 10" in report


@pytest.mark.parametrize(
    ("family", "expected"),
    [("qwen3", [*QWEN3, HEAD]), ("qwen3_moe", [QWEN3[0], "d[m, n] = acc + x0[m, n]", None, HEAD])],
)
def test_a_tuned_model_is_fused_further(backend, family, expected):
    tuned = copy.deepcopy(stock := model_of(family))
    swap(tuned, bundle_for(tuned))
    assert epilogues(backend, backend.compile(tuned), stock) == expected


def test_stock_experts_are_counted_as_left_alone(backend, capsys):
    weights, ends = torch.randn(2, 16, 16).bfloat16(), torch.tensor([3, 8], dtype=torch.int32)
    backend.compile(lambda x: nn.functional.grouped_mm(x @ weights[0], weights, offs=ends))(
        torch.randn(8, 16).bfloat16()
    )
    assert "Left alone, 66.7%: 1 × _grouped_mm: for experts, call gemmsmith.torch.tune" in capsys.readouterr().out


def test_one_graph_serves_every_batch_and_length(backend):
    compiled = backend.compile(model := model_of("qwen3"), dynamic=True, options={"m": 16})
    for batch, length in ((2, 5), (4, 3)):
        assert epilogues(backend, compiled, model, batch=batch, length=length) == [*QWEN3, HEAD]
    assert len(backend.graphs) == 1


def test_generate_compiles_its_steps_over_a_static_cache(backend):
    model, ids = model_of("qwen3"), torch.tensor([[5, 9, 4]])
    config = transformers.CompileConfig(backend=compile_graph, fullgraph=True)
    config._compile_all_devices = True
    generate = partial(model.generate, ids, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    found = generate(cache_implementation="static", compile_config=config)
    assert [w.epilogue for w in backend.gpu.launches[-5:]] == [*QWEN3, HEAD]  # the same functions at M = 1
    assert distance(torch.cat(found.logits), model(found.sequences).logits[0, 2:-1]) < 0.02


def test_out_has_the_functions_of_every_graph_and_serves_as_a_bundle(backend, tmp_path):
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh()).bfloat16()
    inputs = [torch.randn(m, 16).bfloat16() for m in (3, 9)]
    for x in inputs:
        backend.compile(model, dynamic=False, options={"out": tmp_path / "kernels"})(x)
    (spec,) = backend.bundles[-1]
    assert [w.m for w in spec.workloads] == [3, 9]

    backend.tuned.clear()
    compiled = backend.compile(model, dynamic=False, options={"bundle": {"any name": function_of(spec)}})
    found, launches = backend.launches(compiled, inputs[0])
    assert (len(launches), backend.tuned) == (1, [])
    assert distance(found, model(inputs[0])) < 0.01


def test_the_shards_of_a_dtensor_are_fused_up_to_the_all_reduce(backend):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
    from torch.testing._internal.distributed.fake_pg import FakeStore

    mlp, x = model_of("llama").model.layers[0].mlp, torch.randn(6, 64).bfloat16()
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        parallelize_module(mlp, torch.distributed.init_device_mesh("cpu", (2,)), plan, src_data_rank=None)
        found, launches = backend.launches(backend.compile(lambda x: x + mlp(x)), x)
        assert distance(found, x + mlp(x)) < 0.01
    finally:
        torch.distributed.destroy_process_group()
    assert [(w.n, w.k, w.activation, w.epilogue) for w in launches] == [(64, 64, "silu", None), (64, 64, "none", None)]


def test_inductors_code_stores_a_table_once_and_updates_a_cache_in_place(backend):
    backend.inductor = True
    layer, x, cache = nn.Linear(32, 32).bfloat16(), torch.randn(2, 1, 32).bfloat16(), torch.zeros(2, 4, 9, 8).bfloat16()

    def step(x, cache, position):
        table = x[..., :8].cos()[:, None]
        for _ in range(2):
            keys = layer(x).view(2, 1, 4, 8).transpose(1, 2) * table
            x = keys.transpose(1, 2).flatten(2)
        cache.index_copy_(2, position, keys)

    step(x, expected := cache.clone(), position := torch.tensor([3]))
    _, (*_, code) = run_and_get_code(backend.compile(step), x, cache, position)
    assert distance(cache, expected) < 0.01
    assert (code.count("epilogue.default.direct("), code.count("empty_strided_cpu(")) == (2, 1)

"""gemmsmith.torch without a GPU: listing, swapping, and tracing on the meta device."""

import copy
from functools import cache

import pytest
from stand_in import stand_in_gpu

from gemmsmith import Function, GemmsmithError, InvalidInput, Packed
from gemmsmith.intrins.arch import ARCHS
from gemmsmith.service.imports.targets import read_targets
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.manifest.span import Span
from gemmsmith.tuner.space.draft import draft
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.spec import Spec

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")

from torch import nn  # noqa: E402
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from gemmsmith.torch import (  # noqa: E402
    Operator,
    swap,
    workloads,
)
from gemmsmith.torch.operators import registry  # noqa: E402

UP = {"n": 128, "k": 64, "dtype": "bf16", "bias": True}


@cache
def any_kernel():
    return draft(Workload.parse(UP | {"m": 16}), ARCHS["sm_90"])


def function(fields, speedups=(None,), spans=()):
    """Nothing here launches a kernel, so one binary serves under every manifest."""
    entries = []
    for index, speedup in enumerate(speedups, 1):
        workload = Workload.parse(fields | {"m": 16**index})
        max_m = workload.max_m if index == len(speedups) else workload.m
        entries.append(Entry(any_kernel().labelled(id=workload.id, workload=workload, speedup=speedup), max_m))
    known = {"arch": "sm_90", "kernel_id": entries[0].kernel.manifest.id}
    return Function(
        "up", entries, [Span(**known, min_m=low, max_m=high, speedup=speedup) for low, high, speedup in spans]
    )


def mlp(device="cpu"):
    layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64, bias=False), nn.Linear(64, 128)
    return nn.Sequential(*layers).to(device, torch.bfloat16)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("m", ["1,16", [16, 1], range(1, 17, 15)])
def test_each_kind_of_layer_is_listed_once_in_a_form_that_tune_reads(m, tmp_path):
    rows = workloads(mlp(), m, out=tmp_path / "layers.csv")
    assert [(row["m"], row["n"], row["k"], row["dtype"], row["bias"]) for row in rows] == [
        ("1,16", 128, 64, "bf16", True),
        ("1,16", 64, 128, "bf16", False),
    ]
    assert read_targets([str(tmp_path / "layers.csv")], {}) == [Spec.parse(row) for row in rows]


def test_a_bad_m_is_refused():
    with pytest.raises(InvalidInput, match=r"^m: "):
        workloads(mlp(), 0)


def test_swapping_keeps_the_layers_and_their_parameters(caplog):
    model = mlp()
    before = list(model), list(model.state_dict()), [id(parameter) for parameter in model.parameters()]
    outcomes = swap(model, {"any name": function(UP, [1.25])})
    assert [(outcome.layer, outcome.swapped) for outcome in outcomes] == [("0", True), ("2", False), ("3", True)]
    assert str(outcomes[0]) == "0: swapped: up is 1.25× cuBLASLt at M = 16"
    assert "left 1 of 3 linear layers alone: the bundle has no kernel for gemm_n64_k128_bf16" in caplog.text
    assert (list(model), list(model.state_dict()), [id(parameter) for parameter in model.parameters()]) == before
    assert repr(copy.deepcopy(model)).count("gemmsmith=up") == 2


def test_a_layer_is_left_alone_where_cublaslt_was_faster(caplog):
    layer = mlp()[0]
    (outcome,) = swap(layer, {"up": function(UP, [0.9, 0.95])})
    assert not outcome.swapped
    assert type(layer) is nn.Linear
    assert "cuBLASLt was faster: up is 0.90× cuBLASLt at M = 16, 0.95× cuBLASLt at M = 256" in caplog.text

    (outcome,) = swap(layer, {"up": function(UP, [1.2, 0.95])})
    assert outcome.swapped
    assert "PyTorch keeps the values of M where cuBLASLt was faster" in outcome.reason


@pytest.mark.parametrize(
    ("spans", "ours"),
    [([(9, 16, 1.1), (17, 64, 0.99), (65, 256, 1.0)], [9, 16, 65, 256]), ([], [8, 9, 16, 17, 64, 65, 256, 257])],
)
def test_pytorch_keeps_every_m_that_lost_or_was_never_raced_unless_there_are_no_spans(spans, ours, monkeypatch, caplog):
    monkeypatch.setattr(registry.driver, "gpu", lambda device: stand_in_gpu())
    layer = mlp()[0]
    swap(layer, {"up": function(UP, [1.2, 1.1], spans)})
    assert [m for m in (8, 9, 16, 17, 64, 65, 256, 257) if registry.choose(layer.gemmsmith_key, 0, m).pays] == ours
    assert ("has no spans for up" in caplog.text) == (not spans)


def test_a_layer_is_left_alone_if_every_span_lost():
    (outcome,) = swap(mlp()[0], {"up": function(UP, [1.2], [(1, 16, 0.9)])})
    assert str(outcome) == "the model: left alone: cuBLASLt was faster: up is 0.90× cuBLASLt at M = 1..16"


def test_an_empty_bundle_undoes_a_swap():
    model, x = mlp(), torch.randn(3, 64, dtype=torch.bfloat16)
    expected = model(x)
    swap(model, {"up": function(UP)})
    swap(model, {})
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("change", [{"dtype": "f16"}, {"bias": False}, {"activation": "gelu"}, {"b_layout": "row"}])
def test_only_the_same_workload_matches(change):
    assert not any(outcome.swapped for outcome in swap(mlp(), {"up": function(UP | change)}))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda layer: nn.utils.parametrizations.weight_norm(layer), "subclass"),
        (lambda layer: setattr(layer, "forward", torch.relu), "forward"),
        (lambda layer: layer.to(torch.float8_e4m3fn), "float8"),
        (lambda layer: setattr(layer.weight, "data", layer.weight.data.T.contiguous().T), "contiguous"),
    ],
)
def test_unusual_layers_are_neither_listed_nor_swapped(change, reason):
    layer = mlp()[0]
    change(layer)
    (outcome,) = swap(layer, {"up": function(UP)})
    assert not outcome.swapped
    assert reason in outcome.reason
    assert workloads(layer, 1) == []


def test_a_swapped_model_compiles_to_one_graph_for_every_m():
    model, backend = mlp("meta"), CompileCounterWithBackend("aot_eager")
    swap(model, {"up": function(UP)})
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    with torch.no_grad():
        for m in (3, 17, 300):
            y = compiled(meta(2, m, 64))
            assert (y.shape, y.dtype, y.is_contiguous()) == ((2, m, 128), torch.bfloat16, True)
    (graph,) = backend.graphs
    assert graph.code.count("gemmsmith.linear") == 2


@pytest.mark.parametrize(
    ("fields", "operands", "shape", "strides", "dtype"),
    [
        ({"ldd": 136}, lambda m: (meta(m, 64), meta(128, 64).T), lambda m: (m, 128), lambda m: (136, 1), "bfloat16"),
        (
            {"batch": 2, "out_dtype": "f32"},
            lambda m: (meta(2, m, 64), meta(2, 128, 64).mT),
            lambda m: (2, m, 128),
            lambda m: (m * 128, 128, 1),
            "float32",
        ),
        (
            {"b_dtype": "s4", "group_size": 32},
            lambda m: (meta(m, 64), Packed(meta(4096, dtype=torch.uint8), "format", (64, 128))),
            lambda m: (m, 128),
            lambda m: (128, 1),
            "bfloat16",
        ),
    ],
)
def test_the_fake_kernel_describes_d_for_every_m(fields, operands, shape, strides, dtype):
    operator, backend = Operator(function(UP | fields | {"bias": False})), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda a, b: operator(a, b, alpha=2), backend=backend, fullgraph=True, dynamic=True)
    for m in (3, 17, 300):
        d = compiled(*operands(m))
        assert (d.shape, d.stride(), d.dtype) == (shape(m), strides(m), getattr(torch, dtype))
    assert backend.frame_count == 1


def test_a_packed_a_gives_d_its_rows():
    operator = Operator(function(UP | {"sparse": "a", "bias": False}))
    a = Packed(meta(4096, dtype=torch.uint8), "format", (40, 64))
    assert torch.compile(operator, backend="aot_eager", fullgraph=True)(a, meta(128, 64).T).shape == (40, 128)


def test_other_tracers_see_the_operator():
    layer = mlp("meta")[0].requires_grad_(False)
    swap(layer, {"up": function(UP)})
    assert "gemmsmith.linear" in make_fx(layer)(meta(3, 64)).code
    assert "gemmsmith.linear" in str(torch.export.export(layer, (meta(3, 64),)).graph)


def test_pytorch_computes_a_layers_gradients_but_an_operator_has_none():
    layer, x = mlp()[0], torch.ones(3, 64, dtype=torch.bfloat16)
    swap(layer, {"up": function(UP)})
    for call in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        (gradient,) = torch.autograd.grad(call(x).sum(), layer.weight)
        assert torch.equal(gradient, torch.full_like(layer.weight, 3))
    with pytest.raises(GemmsmithError, match="inference_mode"):
        Operator(function(UP))(x, layer.weight.T, bias=layer.bias)


def test_pytorch_runs_a_swapped_layer_on_the_cpu():
    layer, x = mlp()[0], torch.randn(3, 64, dtype=torch.bfloat16)
    expected = layer(x)
    swap(layer, {"up": function(UP)})
    with torch.no_grad():
        assert torch.equal(layer(x), expected)

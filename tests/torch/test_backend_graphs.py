"""What the backend of torch.compile takes into a GEMM's kernel, in small graphs."""

# ruff: noqa: F811 (tests take the fixtures that are imported)

import tomllib
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import Mock

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")

from compiled_graphs import backend  # noqa: E402, F401
from computing_gpu import function_for  # noqa: E402
from torch._inductor.decomposition import select_decomp_table  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402

from gemmsmith import GemmsmithError, InvalidInput  # noqa: E402
from gemmsmith.torch.backend import fusions  # noqa: E402
from gemmsmith.torch.backend.compiler import compile_graph  # noqa: E402
from gemmsmith.torch.backend.expressions import text_of  # noqa: E402
from gemmsmith.torch.backend.functions import Functions  # noqa: E402
from gemmsmith.torch.backend.options import Options  # noqa: E402
from gemmsmith.torch.backend.selection import fuse_gemms  # noqa: E402
from gemmsmith.tuner.workload.fields import Workload  # noqa: E402

BATCH, LENGTH, K, N, HEAD = 2, 5, 32, 64, 16


class Tensors:
    def __init__(self, dtype, batch=BATCH, length=LENGTH, n=N):
        torch.manual_seed(0)
        shapes = {"x": (batch, length, K), "h": (batch, length, n), "gate": (batch, 1, n), "table": (length, n)}
        shapes |= {"bias": (n,), "gamma": (K,), "per_head": (HEAD,), "each_head": (n // HEAD, 1), "number": ()}
        shapes |= {"cos": (1, 1, length, HEAD), "sin": (1, 1, length, HEAD), "back": (K, n)}
        shapes |= {"w": (n, K), "w1": (n, K), "w2": (n // 2, K), "w3": (3 * n, K)}
        for name, shape in shapes.items():
            setattr(self, name, (torch.randn(shape) * (0.2 if name[0] == "w" or name == "back" else 1)).to(dtype))


def heads(y):
    return y.unflatten(-1, (-1, HEAD)).transpose(1, 2)


def rope(y, t):
    return y * t.cos + torch.cat((-y[..., HEAD // 2 :], y[..., : HEAD // 2]), -1) * t.sin


def interleaved_rope(y, t):
    even, odd = y.unflatten(-1, (-1, 2)).unbind(-1)
    return y * t.cos + torch.stack((-odd, even), -1).flatten(-2) * t.sin


def attention(t):
    q, k, v = F.linear(t.x, t.w3, t.bias.repeat(3)).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4).unbind()
    return F.scaled_dot_product_attention(*(F.rms_norm(y, (HEAD,), t.per_head, 0.5) for y in (q, k)), v)


def halves(t):
    up, gate = F.linear(t.x, t.w).chunk(2, -1)
    return up * F.gelu(gate)


def two_gemms(t):
    h = t.x + F.linear(t.h, t.back)
    return h, F.linear(F.rms_norm(h, (K,), 1 + t.gamma, 0.5), t.w, t.bias)


def both(t):
    return (y := F.linear(t.x, t.w)), y.tanh()


def twice(t):
    return (y := F.linear(t.x, t.w).relu()), y.clone()


def copies(t):
    y = F.linear(t.x, t.w).relu()
    return y, y.clone(), (copy := y.clone()), copy.flatten(0, 1), y.mT.contiguous(), y.mT.contiguous()


def complex_pairs(t):
    pairs = F.linear(t.x, t.w).float().unflatten(-1, (2, -1)).mT.contiguous()
    return (lengths := torch.view_as_complex(pairs).abs()) @ lengths.mT


def written(t):
    y = F.linear(t.x, t.w) + t.h
    t.h.mul_(2)
    return y


def spelt_gelu(y):
    return 0.5 * y * (1 + torch.tanh(0.7978845608 * y * (1 + 0.044715 * y * y)))


def described(w):
    parts = [w.widths, w.gate != "none" and w.gate, w.bias and "bias", w.activation != "none" and w.activation]
    return " ".join(filter(None, [*parts, w.epilogue])) or "plain"


CASES = {
    "residual": (lambda t: t.h + F.linear(t.x, t.w, t.bias), "bias d[m, n] = acc + x0[m, n]"),
    "rows": (lambda t: (t.x @ t.back).sigmoid(), "d[m, n] = sigmoid(acc)"),
    "gelu": (lambda t: F.gelu(F.linear(t.x, t.w)), "gelu"),
    "spelt gelu": (lambda t: spelt_gelu(F.linear(t.x, t.w)), "gelu_tanh"),
    "nearly silu": (
        lambda t: (y := F.linear(t.x, t.w)) * torch.sigmoid(1.01 * y),
        "d[m, n] = acc * sigmoid(acc * 1.01)",
    ),
    "capped silu": (
        lambda t: (y := F.linear(t.x, t.w)).sigmoid() * (y / 6e4).tanh() * 6e4,
        "d[m, n] = sigmoid(acc) * tanh(acc / 60000) * 60000",
    ),
    "gate": (lambda t: F.silu(F.linear(t.x, t.w)) * F.linear(t.x, t.w1), "64,64 halves silu"),
    "halves": (halves, "32,32 halves d[m, n] = gate * gelu(up)"),
    "soft cap": (lambda t: (F.linear(t.x, t.w) / 30).tanh().float(), "d: f32; d[m, n] = tanh(acc / 30)"),
    "where": (
        lambda t: torch.where(F.linear(t.x, t.w).abs() < 99, t.h, 0.5),
        "d[m, n] = where(abs(acc) < 99, x0[m, n], 0.5)",
    ),
    "alpha": (lambda t: torch.sub(t.h, F.linear(t.x, t.w) ** 2, alpha=2), "d[m, n] = x0[m, n] - acc * acc * 2"),
    "each head": (lambda t: F.linear(t.x, t.w).unflatten(-1, (-1, HEAD)) * t.each_head, "d[m, n] = acc * x0[n // 16]"),
    "number": (lambda t: F.linear(t.x, t.w) * t.number, "x0: bf16; d[m, n] = acc * x0[m]"),
    "rope": (
        lambda t: rope(heads(F.linear(t.x, t.w)), t),
        "d[m, n] = acc * x0[m, n % 16] + rotate_half(acc, 16) * x1[m, n % 16]",
    ),
    "pairs": (
        lambda t: interleaved_rope(heads(F.linear(t.x, t.w)), t),
        "d[m, n] = acc * x0[m, n % 16] + rotate_half(acc, 2) * x1[m, n % 16]",
    ),
    "not rope": (lambda t: torch.cat([*F.linear(t.x, t.w).split([8, 8, 8, 40], -1)][::-1], -1), "plain"),
    "one bias": (
        lambda t: (F.linear(t.x, t.w, t.bias) * 0.25, F.linear(t.x, t.w2), F.linear(t.x, t.w1, t.bias)),
        "64,32,64 bias d[m, n] = where(n < 64, acc * 0.25, acc)",
    ),
    "split": (
        attention,
        "64,64,64 bias d[m, n] = where(n < 128, acc * rsqrt(block_sum(acc * acc, 16) / 16 + 0.5) * x0[n % 16], acc)",
    ),
    "two gemms": (
        two_gemms,
        "d[m, n] = acc + x0[m, n]; y1[m, n] = d * (x1[n] + 1); y2[m] = rsqrt(row_sum(d * d) / 32 + 0.5)"
        " | d[m, n] = acc * x0[m] + x1[n]",
    ),
    "both": (both, "d[m, n] = acc; y1[m, n] = tanh(acc)"),
    "twice": (twice, "relu"),
    "copies": (copies, "relu"),
    "one gemm twice": (lambda t: (t.x @ t.back, t.x @ t.back), "plain | plain"),
    "complex pairs": (complex_pairs, "d: f32; d[m, n] = acc"),
    "written": (written, "d[m, n] = acc + x0[m, n]"),
    "layer norm": (lambda t: F.layer_norm(t.h + F.linear(t.x, t.w), (N,)), "d[m, n] = acc + x0[m, n]"),
    "first column": (lambda t: (y := F.linear(t.x, t.w)) * y[..., :1], "plain"),
    "transposed": (lambda t: t.h.mT.contiguous() * F.linear(t.x, t.w).mT, "d[m, n] = acc * x0[m, n]"),
    "cycle": (lambda t: (y := F.linear(t.x, t.w)) + y.cumsum(1), "plain"),
    "last token": (lambda t: F.linear(t.x, t.w)[:, -1].exp(), "plain"),
}


def sharing(tensors):
    addresses = [tensor.data_ptr() for tensor in tensors]
    return list(map(addresses.index, addresses))


def check(backend, compiled, function, make):
    """Against the function in f32. The results also keep their strides, and share memory just as they did."""
    compiled(make())
    backend.gpu.launches.clear()
    found, eager, wide = tree_leaves(compiled(given := make())), tree_leaves(function(stock := make())), make()
    vars(wide).update(tree_map_only(torch.Tensor, torch.Tensor.float, vars(wide)))
    for ours, theirs, expected in zip(found, eager, tree_leaves(function(wide)), strict=True):
        assert (ours.dtype, ours.shape, ours.squeeze().stride()) == (
            theirs.dtype,
            theirs.shape,
            theirs.squeeze().stride(),
        )
        assert (ours.float() - expected).norm() <= 0.01 * expected.norm()
    assert sharing(found) == sharing(eager)
    torch.testing.assert_close(vars(given), vars(stock), rtol=0, atol=0)
    return [described(w) for w in backend.gpu.launches]


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_computes_what_an_epilogue_can(backend, name, capsys):
    function, expected = CASES[name]
    launches = check(backend, backend.compile(function), function, lambda: Tensors(torch.bfloat16))
    assert " | ".join(launches) == expected
    assert not {"mm", "addmm"} & {*backend.kinds}
    assert "Not fused" not in capsys.readouterr().out


def run(backend, function, dtype=torch.bfloat16, **arguments):
    return check(backend, backend.compile(function, **arguments), function, lambda: Tensors(dtype))


def broadcasts(t):
    return F.linear(t.x, t.w) * t.gate + t.table


def test_a_wide_operand_is_indexed_and_not_repeated(backend):
    launches = check(backend, backend.compile(broadcasts), broadcasts, lambda: Tensors(torch.bfloat16, n=512))
    assert launches == ["d[m, n] = acc * x0[m // 5, n] + x1[m % 5, n]"]
    assert "expand" not in backend.kinds


def test_a_norm_is_not_put_off_where_its_input_could_overflow(backend):
    assert run(backend, two_gemms, torch.float16) == ["d[m, n] = acc + x0[m, n]", "bias"]


def test_a_norm_that_something_else_reads_is_not_put_off(backend):
    def shared(t):
        return (h := F.rms_norm(t.x, (K,), t.gamma)), F.linear(h, t.w)

    assert run(backend, shared) == ["plain"]


def below_the_largest(y):
    largest = y.float().amax(-1, keepdim=True)
    return largest, (largest - y).sqrt().amin(-1)


def among_the_largest(y):
    least = (y.float() / 2).topk(3).values[..., -1:]
    return least, (y.float() / 2 >= least).sum(-1) - (y >= y.topk(3).values[..., -1:]).sum(-1)


@pytest.mark.parametrize("zeros", [below_the_largest, among_the_largest])
def test_a_result_is_not_set_against_its_own_unrounded_value(backend, zeros):
    t = Tensors(torch.bfloat16)
    _, found = backend.compile(lambda x, w: zeros(F.linear(x, w)))(t.x, t.w)
    assert backend.gpu.launches and (found == 0).all()


def test_a_fusion_never_changes_the_order_of_collectives(backend):
    def reduced(y):
        return torch.ops._c10d_functional.all_reduce(y, "sum", "group")

    def layers(x, w, w1, h):
        y = F.linear(x, w)
        return reduced(y), (y + reduced(h)).cumsum(0), F.linear(x, reduced(w1))

    t = Tensors(torch.bfloat16)
    module = make_fx(layers, select_decomp_table(), tracing_mode="fake")(t.x[0], t.w, t.w1, t.h[0])
    order = [node for node in module.graph.nodes if "all_reduce" in node.name]
    decisions = fuse_gemms(module.graph, Functions(Options()), lambda *_: 2, records=False)
    assert [node for node in module.graph.nodes if node in order] == order
    assert all(decision.fusion for decision in decisions)


def test_an_epsilon_that_is_read_from_a_tensor_stays_a_variable(backend):
    t = Tensors(torch.bfloat16)
    compiled = backend.compile(lambda x, w, norm_eps: F.linear(x, w) + norm_eps.item())
    for eps in (1.0, 3.0):
        torch.testing.assert_close(compiled(t.x, t.w, torch.tensor(eps)), F.linear(t.x, t.w) + eps, rtol=0, atol=0.05)


def test_a_residual_that_lies_by_columns_is_copied_only_for_the_caller(backend):
    def layers(t):
        h = t.h.mT.contiguous().mT
        for _ in range(3):
            h = h + F.linear(t.x * 2, t.w)
        return h

    assert len(run(backend, layers)) == 3
    assert backend.kinds.count("clone") == 2


def test_a_fusion_that_loses_gives_way_to_a_smaller_one_which_is_tuned_only_then(backend, capsys):
    backend.speedup = lambda w, subgraphs: 0.95 if "x0[m]" in str(w.epilogue) else 1.1
    assert run(backend, two_gemms) == ["d[m, n] = acc + x0[m, n]", "bias"]
    assert [len(specs) for specs in backend.tuned] == [2, 2]
    assert "Not fused: 1 × addmm: Inductor was faster: our speedup is 0.95× at M = 10" in capsys.readouterr().out


def test_a_gemm_that_always_loses_stays_inductors_and_is_never_raced_again(backend, capsys):
    backend.speedup = lambda w, subgraphs: 0.5
    for races in (2, 0):
        torch.compiler.reset()
        backend.raced.clear()
        assert (run(backend, CASES["gelu"][0]), len(backend.raced)) == ([], races)
        assert "Left alone, 100%: 1 × mm: Inductor was faster" in capsys.readouterr().out


def test_a_race_includes_the_norm_that_would_have_shared_the_residuals_kernel(backend):
    run(backend, CASES["layer norm"][0])
    (raced,) = backend.raced
    assert all("var_mean" in str(graph) for graph in (raced.stock, raced.ours))


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [("rope", ") + (rotate", ") - (rotate"), ("one bias", "64.0", "56.0"), ("soft cap", "30.0", "29.0")],
)
def test_a_wrong_expression_is_never_kept(backend, monkeypatch, capsys, name, right, wrong):
    def mistaken(*arguments, **options):
        text, inputs = text_of(*arguments, **options)
        assert right in text
        return text.replace(right, wrong), inputs

    monkeypatch.setattr(fusions, "text_of", mistaken)
    assert not any("d[m, n]" in launch for launch in run(backend, CASES[name][0]))
    assert "the graph computes something else" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("broken", "error", "reason"),
    [
        ("gemmsmith.torch.tuning_client.obtain", GemmsmithError("no server"), "Left alone, 100%: 1 × mm: no server"),
        ("gemmsmith.torch.backend.race.speedup", MemoryError("full"), "could not be checked: MemoryError: full"),
        ("gemmsmith.torch.backend.fusions.Trace", KeyError("odd"), "could not be checked: KeyError"),
        ("gemmsmith.torch.backend.selection.find_norms", KeyError("odd"), "leaves a graph to Inductor"),
    ],
)
def test_a_failure_leaves_the_gemm_to_inductor(backend, monkeypatch, capsys, caplog, broken, error, reason):
    monkeypatch.setattr(broken, Mock(side_effect=error))
    assert run(backend, CASES["gelu"][0]) == []
    assert reason in capsys.readouterr().out + caplog.text


def test_emulating_eager_rounding_keeps_every_result_out_of_the_epilogue(backend):
    assert run(backend, two_gemms, options={"emulate_precision_casts": True}) == ["plain", "bias"]


def test_a_graph_that_needs_gradients_is_inductors(backend, caplog):
    t = Tensors(torch.float32)
    with torch.enable_grad():
        backend.compile(lambda x, w: F.linear(x, w).relu())(t.x, t.w.requires_grad_()).sum().backward()
    assert t.w.grad is not None and not backend.gpu.launches
    assert "needs gradients" in caplog.text


def test_a_table_of_angles_is_no_layer_that_is_left_alone(backend, capsys):
    run(backend, lambda t: (F.linear(t.x, t.w), torch.mm(t.gamma[:, None], t.per_head[None])))
    assert "covers 100%" in capsys.readouterr().out


def test_as_strided_keeps_the_layout_that_it_relies_on(backend, capsys):
    assert run(backend, lambda t: F.linear(t.x, t.w).as_strided((3, 3), (7, 1)) * 2) == []
    assert "as_strided" in capsys.readouterr().out


def dynamic(function):
    """It takes its sizes from the tensors, of which only the batch and the length vary."""

    def marked(compiled, t):
        for name, dims in {"x": (0, 1), "h": (0, 1), "cos": (2,), "sin": (2,)}.items():
            torch._dynamo.maybe_mark_dynamic(getattr(t, name), dims)
        return compiled(t)

    return partial(marked, function)


@pytest.mark.parametrize(("name", "m"), [("rope", "1..2048"), ("split", "1..256")])
def test_one_graph_serves_every_dynamic_m(backend, name, m):
    function, expected = CASES[name]
    compiled = dynamic(backend.compile(function, options={"m": m}))
    for batch, length in ((3, 5), (2, 77), (0, 4)):
        launches = check(backend, compiled, function, partial(Tensors, torch.bfloat16, batch, length))
        assert (" | ".join(launches), len(backend.graphs)) == ((expected, 1) if batch else ("", 2))


def test_a_dynamic_m_far_from_those_tuned_gets_a_graph_of_inductors(backend):
    function = CASES["gelu"][0]
    compiled = dynamic(backend.compile(function, options={"m": "1..16"}))
    for length, launches in ((5, 1), (8, 1), (9, 0), (99, 0), (3, 1)):
        assert len(check(backend, compiled, function, partial(Tensors, torch.bfloat16, 2, length))) == launches
    assert len(backend.graphs) == len(backend.tuned) == 2


def test_spans_say_which_values_of_m_a_bundle_was_tuned_for(backend):
    w = Workload.parse({"m": 4096, "n": N, "k": K, "dtype": "bf16", "activation": "gelu"})
    function, bundle = CASES["gelu"][0], {"up": function_for(w, spans=[(1, 4096, 1.1)])}
    compiled = dynamic(backend.compile(function, options={"bundle": bundle}))
    assert check(backend, compiled, function, lambda: Tensors(torch.bfloat16)) == ["gelu"]


def test_a_dynamic_fusion_must_not_lose_much_at_any_m(backend):
    backend.speedup = lambda w, subgraphs: 0.8 if w.m > 50 and w.activation == "gelu" else 2
    function = CASES["gelu"][0]
    compiled = dynamic(backend.compile(function, options={"m": "1..128"}))
    assert check(backend, compiled, function, lambda: Tensors(torch.bfloat16)) == ["plain"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trails": 3}, "trails; beside Inductor's there are m, out"),
        ({"m": "9..1"}, "runs backward"),
        ({"trials": 0}, "above 0"),
        ({"bundle": "kernels", "m": 1}, "m does not apply"),
        ({"mode": "fastest"}, "fastest"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(InvalidInput, match=message):
        Options.parse(options)


def test_inductors_options_and_modes_pass_through():
    options = Options.parse({"m": 4, "mode": "reduce-overhead", "epilogue-fusion": False})
    assert (options.m, options.inductor) == (4, {"triton.cudagraphs": True, "epilogue_fusion": False})


def test_the_entry_point_names_the_backend():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert resolve_name(project["entry-points"]["torch_dynamo_backends"]["gemmsmith"]) is compile_graph

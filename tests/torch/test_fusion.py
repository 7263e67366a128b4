"""What is fused, and all that must not be: each module here gives its stock result on a mock GPU that computes."""

import copy
import importlib.util
import linecache
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import wraps
from textwrap import indent

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")

from computing_gpu import ComputingGpu, bundle_for  # noqa: E402
from torch import nn  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.nn.utils import parametrizations, prune  # noqa: E402

from gemmsmith.torch import swap  # noqa: E402
from gemmsmith.torch.placement import wanted  # noqa: E402

SOURCE = """
import torch
from torch import nn
from torch.nn import functional as F

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16)
        self.act, self.norm, self.clipped = nn.SiLU(), nn.LayerNorm(8), nn.Hardtanh(0, 1000)

    def forward(self, x, y=None, *, flag=True):
"""
HEADS = ".view(2, 3, 2, 8).transpose(1, 2)"
Q, K, V = (f"{name} = self.{name}(x){HEADS}" for name in "qkv")
ATTENTION, GATED = f"{Q}\n{K}\n{V}\nreturn q, k, v", "return self.act(self.q(x)) * self.k(x)"


@pytest.fixture(autouse=True)
def gpu(mock, tmp_path):
    torch.compiler.reset()
    with ComputingGpu(mock, tmp_path).in_pytorch() as gpu, torch.no_grad():
        yield gpu


@pytest.fixture
def block(tmp_path):
    def made(body):
        (path := tmp_path / "block.py").write_text(SOURCE + indent(body, " " * 8))
        spec = importlib.util.spec_from_file_location("block", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.Block()

    return made


def swapped(stock):
    tuned = copy.deepcopy(stock)
    swap(tuned, bundle_for(tuned))
    return tuned


def fused(model):
    return [site.label for site in wanted(model) if site.members != (site,)]


def check(tuned, stock, **options):
    x, y = torch.randn(2, 2, 3, 16) * 3
    with torch.inference_mode():  # where a tensor keeps no count of its changes
        found, expected = (model(x.clone(), y.clone(), **options) for model in (tuned, stock))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (ATTENTION, ["q + k + v"]),
        (f"{V}\n{Q}\n{K}\nreturn q, k, v", ["v + q + k"]),
        (f"q, k = self.q(x), self.k(x)\nq = q{HEADS}\nk = k{HEADS}\nreturn q, k", ["q + k"]),
        (f"q = self.norm(self.q(x).view(2, 3, 2, 8)).transpose(1, 2)\n{K}\nreturn q, k", ["q + k"]),
        (f"q = self.q(x).view(-1, 8).transpose(0, 1)\n{K}\nq.mul_(2)\nreturn q, k", ["q + k"]),
        (GATED, ["q + k + silu"]),
        ("return self.k(x) * F.gelu(self.q(x), approximate='tanh')", ["q + k + gelu_tanh"]),
        ("g = self.q(x)\nu = self.k(x)\nh = torch.relu(g) * u\nreturn self.v(h)", ["q + k + relu"]),
        ("g, u = self.q(x).chunk(2, dim=-1)\nreturn u * self.act(g)", ["q + silu"]),
        ("h = self.q(x + 1)\nh = F.gelu(h)\nreturn h", ["q + gelu"]),
        ("if flag:\n    return self.act(self.q(x))\nreturn self.k(x)", ["q + silu"]),
        # The input is another, or changes in between.
        (f"{Q}\nk = self.k(y){HEADS}\nv = self.v(y){HEADS}\nreturn q, k, v", ["k + v"]),
        (f"{Q}\nx.mul_(2)\n{K}\n{V}\nreturn q, k, v", ["k + v"]),
        (f"alias = x\n{Q}\nalias += 1\n{K}\nreturn q, k", []),
        (f"{Q}\nx[0] = 1\n{K}\nreturn q, k", []),
        (f"{Q}\nx = y\n{K}\nreturn q, k", []),
        (f"{Q}\n_ = torch.add(x, y, out=x)\n{K}\nreturn q, k", []),
        (f"{Q}\nif flag:\n    x = y\n{K}\nreturn q, k", []),
        (f"{Q}\nk = self.k(x){HEADS} if flag else None\nreturn q, k", []),
        ("return self.act(self.q(x)) * self.k(y)", ["q + silu"]),
        ("g = self.act(self.q(x))\nx.neg_()\nreturn g * self.k(x)", ["q + silu"]),
        # A value is also wanted as it was.
        ("h = self.q(x)\nreturn self.act(h), h", []),
        ("h = self.q(x)\na = self.act(h)\nreturn a + h", []),
        ("h = self.q(x)\nif flag:\n    h = self.act(h)\nreturn h", []),
        ("h = self.q(x)\nlate = lambda: h\na = self.act(h)\nreturn a, late()", []),
        ("g = self.act(self.q(x))\nu = self.k(x)\nreturn g * u, u", ["q + silu"]),
        ("return self.act(self.q(x)) + self.q(y)", []),
        ("for _ in range(2):\n    x = self.act(self.q(x))\nreturn x", []),
        # It is something else.
        ("return self.act(self.q(x)) + self.k(x)", ["q + silu"]),
        ("return self.clipped(self.q(x * 1e4))", []),
        ("return F.softmax(self.q(x), dim=-1)", []),
        ("F = torch.special\nreturn F.expit(self.q(x))", []),
        ("u, g = self.q(x).chunk(2, dim=-1)\nreturn u * self.act(g)", []),
        ("g, u = self.q(x).chunk(2, dim=0)\nreturn u * self.act(g)", []),
        ("q, k = self.q(x), self.k(x)\nreturn q.view(-1), k.view(-1)", []),
    ],
)
def test_only_what_the_source_shows_to_be_safe_is_fused(gpu, block, body, expected):
    stock = block(body)
    assert fused(stock) == expected
    tuned = swapped(stock)
    for flag in (True, False):
        check(tuned, stock, flag=flag)
    assert gpu.launches


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return self.base(x) + x


CHANGES = {
    "a hook": lambda model: model.k.register_forward_hook(lambda module, inputs, output: output * 2),
    "a hook that changes the input": lambda model: model.q.register_forward_pre_hook(lambda _, x: x[0].add_(1)),
    "an adapter": lambda model: setattr(model, "k", Adapter(model.k)),
    "another forward": lambda model: setattr(model.k, "forward", torch.tanh),
    "pruning": lambda model: prune.l1_unstructured(model.k, "weight", 0.5),
    "a parametrisation": lambda model: parametrizations.weight_norm(model.k).parametrizations.weight.original0.mul_(2),
    "no bias": lambda model: setattr(model.k, "bias", None),
    "tied weights": lambda model: setattr(model.k, "weight", model.q.weight),
}


@pytest.mark.parametrize("body", [ATTENTION, GATED], ids=["attention", "gated"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=list(CHANGES))
def test_a_change_to_a_layer_counts_before_the_swap_and_after(block, body, change):
    stock = block(body)
    after = swapped(stock)
    check(after, stock)
    before = copy.deepcopy(stock)
    for model in (stock, before, after):
        change(model)
    swap(before, bundle_for(before))
    check(before, stock)
    check(after, stock)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "act", nn.Tanh()),
        lambda model: model.act.register_forward_hook(lambda module, inputs, output: inputs[0]),
    ],
)
def test_a_change_to_an_activation_counts(block, change):
    stock = block(GATED)
    tuned = swapped(stock)
    for model in (stock, tuned):
        change(model)
    check(tuned, stock)


def test_a_class_that_is_patched_counts_at_once_and_at_the_next_swap(gpu, block):
    stock = block(ATTENTION)
    tuned = swapped(stock)
    type(stock).forward = type(block(ATTENTION + " * 2")).forward
    linecache.clearcache()
    check(tuned, stock)
    check(swapped(stock), stock)
    assert [w.n for w in gpu.launches] == [48]


def doubling(forward):
    @wraps(forward)
    def wrapper(self, x, *others, hooked=False, **options):
        with self.k.register_forward_hook(lambda _, inputs, d: -d) if hooked else nullcontext():
            return forward(self, x * 2, *others, **options)

    return wrapper


@pytest.mark.parametrize(("body", "n"), [(ATTENTION, 48), (GATED, 16)], ids=["attention", "gated"])
def test_a_decorated_forward_is_fused_and_its_decorators_run_once(gpu, block, body, n):
    stock = block(body)
    for decorator in (doubling, torch.no_grad(), doubling):
        type(stock).forward = decorator(type(stock).forward)
        check(tuned := swapped(stock), stock)
    check(torch.compile(tuned, backend="eager", fullgraph=True), stock)
    assert [w.n for w in gpu.launches] == [n] * 4
    check(tuned, stock, hooked=True)


class OwnNorm(nn.Module):
    def forward(self, x):
        return x.as_strided((12, 8), (8, 1)).softmax(1).view(x.shape)  # as a kernel that ignores strides reads it


def test_a_users_module_between_a_layer_and_its_heads_gets_no_gaps(gpu, block):
    stock = block(f"q = self.norm(self.q(x).view(2, 3, 2, 8)).transpose(1, 2)\n{K}\nreturn q, k")
    stock.norm = OwnNorm()
    check(swapped(stock), stock)
    assert [w.n for w in gpu.launches] == [32]


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_q_k_and_v_lie_in_memory_as_the_stock_ones_do(gpu, block, backend):
    stock, x = block(ATTENTION), torch.randn(2, 3, 16)
    tuned = torch.compile(swapped(stock), backend=backend, fullgraph=True) if backend else swapped(stock)
    for found, expected in zip(tuned(x), stock(x), strict=True):
        assert (found.stride(), found.storage_offset()) == (expected.stride(), 0)
        torch.testing.assert_close(*(result.as_strided((96,), (1,)) for result in (found, expected)))
        assert found.untyped_storage().nbytes() == expected.untyped_storage().nbytes()
    assert [w.n for w in gpu.launches] == [48]


@pytest.mark.parametrize("body", [ATTENTION, GATED], ids=["attention", "gated"])
def test_fused_weights_stay_where_their_owner_has_them(gpu, block, body):
    stock = block(body)
    tuned = copy.deepcopy(stock)
    state = tuned.state_dict()
    swap(tuned, bundle_for(tuned))
    for name, tensor in stock.state_dict().items():
        state[name].copy_(tensor.uniform_(-0.25, 0.25))
    check(tuned, stock)

    storage, size = tuned.k.weight.untyped_storage(), tuned.k.weight.nbytes
    storage.resize_(0), storage.resize_(size)
    tuned.k.weight.copy_(stock.k.weight)
    tuned.q.weight.share_memory_()
    check(tuned, stock)
    tuned.load_state_dict(copy.deepcopy(stock.state_dict()), assign=True)
    check(tuned, stock)
    assert [w.b_columns for w in gpu.launches if w.widths] == [48 if body == ATTENTION else 32] * 3


def test_a_global_hook_sees_every_layer_and_fusion_returns_when_it_goes(gpu, block):
    stock, seen = block(ATTENTION), []
    tuned = swapped(stock)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        tuned(torch.zeros(2, 3, 16))
    assert seen == [tuned.q, tuned.k, tuned.v, tuned]
    check(tuned, stock)
    assert [w.n for w in gpu.launches] == [48]


def test_tangents_and_vmap_are_pytorchs(block):
    stock = block("return self.v(self.act(self.q(x)) * self.k(x))")
    tuned, (x, tangent) = swapped(stock), torch.randn(2, 2, 3, 16)
    tuned(x), tuned(x[0])  # so that their forms are known
    torch.testing.assert_close(torch.vmap(tuned)(x), stock(x))
    with forward_ad.dual_level():
        found, expected = (forward_ad.unpack_dual(model(forward_ad.make_dual(x, tangent))) for model in (tuned, stock))
    torch.testing.assert_close(found, expected)


def test_a_frozen_layers_result_can_be_changed_in_place_by_a_trained_one(block):
    stock = block(f"{Q}\n{K}\nq += y\nreturn (q * k).sum()").requires_grad_(False)
    x, y = torch.randn(2, 3, 16), torch.ones(8, requires_grad=True)
    with torch.enable_grad():
        torch.testing.assert_close(*(torch.autograd.grad(model(x, y), y) for model in (swapped(stock), stock)))


def test_a_tied_weight_is_not_moved(block):
    model = nn.ModuleList([block(ATTENTION), nn.Embedding(16, 16)])
    model[1].weight.data = model[0].k.weight.data
    swap(model, bundle_for(model))
    assert model[1].weight.data_ptr() == model[0].k.weight.data_ptr()


def test_threads_and_failed_calls_leave_nothing_behind(block):
    stock = block(f"{Q}\n{K}\nassert flag\nreturn q, k")
    tuned = swapped(stock)
    with pytest.raises(AssertionError) as failure:
        tuned(torch.ones(2, 3, 16), flag=False)
    assert str(failure.traceback[-1].statement).strip() == "assert flag"
    torch.testing.assert_close(tuned.k(x := torch.randn(3, 16)), stock.k(x))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: check(tuned, stock), range(16)))


def test_a_file_that_changed_after_its_import_is_not_believed(block, tmp_path):
    stock = block("return self.act(self.q(x)) + self.k(x)")
    (tmp_path / "block.py").write_text(SOURCE + indent(GATED, " " * 8))
    assert fused(stock) == []


def test_a_class_from_a_notebook_is_fused_and_one_with_no_source_is_not(monkeypatch):
    text, found = SOURCE + indent("return F.silu(self.q(x)) * self.k(x)", " " * 8), []
    monkeypatch.setitem(linecache.cache, "<cell>", (len(text), None, text.splitlines(keepends=True), "<cell>"))
    imports, _, rest = text.partition("class ")
    for name in ("<cell>", "<string>"):
        exec(imports, names := {})  # a notebook compiles each statement alone
        exec(compile("\n" * imports.count("\n") + "class " + rest, name, "exec"), names)
        found.append(fused(names["Block"]()))
    assert found == [["q + k + silu"], []]


def test_a_sequence_fuses_each_layer_with_the_activation_after_it(gpu):
    layers = nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.ReLU(inplace=True)
    stock, x = nn.Sequential(*layers), torch.randn(3, 16)
    tuned = swapped(stock)
    for call in (tuned, torch.compile(tuned, backend="eager", fullgraph=True)):
        torch.testing.assert_close(call(x), stock(x))
    assert [w.activation for w in gpu.launches] == ["gelu", "none", "relu"] * 2
    torch.testing.assert_close(tuned[:3](x), stock[:3](x))
    for model in (stock, tuned):
        model.insert(1, nn.Sigmoid())
    torch.testing.assert_close(tuned(x), stock(x))


def test_where_a_kernel_lost_pytorch_multiplies_the_layers(gpu, block):
    stock = block(ATTENTION)
    tuned = copy.deepcopy(stock)
    swap(tuned, bundle_for(tuned, spans=[(1, 5, 1.2), (6, 16, 0.5)]))
    check(tuned, stock)
    assert not gpu.launches


def test_layers_that_were_pruned_in_place_are_pytorchs(gpu, block):
    stock = block(ATTENTION.replace("2, 3, 2, 8", "2, 3, -1, 8"))
    tuned = swapped(stock)
    for model in (tuned, stock):
        model.v.weight.data, model.v.bias.data = model.v.weight.data[:8], model.v.bias.data[:8]
    check(tuned, stock)

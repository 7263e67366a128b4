"""PyTorch tensors and models, and the weight helpers, through real kernels."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gemmsmith import Function, InvalidInput, prune, quantise
from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.space.draft import draft
from gemmsmith.tuner.workload.fields import Workload

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")

from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402

from gemmsmith.torch import Operator, swap  # noqa: E402

pytestmark = pytest.mark.gpu

N, K, LONG_K = 192, 256, 32768
WORKLOADS = {
    "up": {"n": LONG_K, "dtype": "bf16", "bias": True},
    "down": {"k": LONG_K, "dtype": "bf16"},  # few tiles and a long K, to be split through workspace
    "scaled": {"dtype": "s8", "scale": "row", "out_dtype": "f32", "add_c": True},
    "s4": {"a_dtype": "f16", "b_dtype": "s4", "group_size": 32},
    "u4": {"a_dtype": "bf16", "b_dtype": "u4", "group_size": 128, "zero_point": True},
    "sparse": {"dtype": "f16", "sparse": "b"},
    "sparse_s4": {"dtype": "s4", "sparse": "b"},
}


@pytest.fixture(scope="module")
def kernels():
    arch = ARCHS[driver.gpu(0).arch]
    parsed = [Workload.parse({"m": 16, "n": N, "k": K} | fields) for fields in WORKLOADS.values()]
    with ThreadPoolExecutor() as pool:
        return dict(zip(WORKLOADS, pool.map(lambda workload: draft(workload, arch), parsed), strict=True))


@pytest.fixture(scope="module")
def bundle(kernels):
    return {name: Function(name, [Entry(kernel, kernel.manifest.max_m)]) for name, kernel in kernels.items()}


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


def integers(*shape, dtype=torch.bfloat16):
    """Sums of these are exact in f32, so every order of summation rounds to the same D."""
    return torch.randint(-1, 2, shape, device="cuda").to(dtype)


def linear(k, n, bias):
    layer = torch.nn.Linear(k, n, bias=bias, device="meta")
    layer.weight = torch.nn.Parameter(integers(n, k))
    layer.bias = torch.nn.Parameter(integers(n)) if bias else None
    return layer


def reference(layers, x):
    for layer in layers:
        exact = x.double() @ layer.weight.double().T
        x = (exact if layer.bias is None else exact + layer.bias.double()).to(x.dtype)
    return x


@pytest.fixture
def model(bundle):
    model = torch.nn.Sequential(linear(K, LONG_K, bias=True), linear(LONG_K, N, bias=False))
    assert [outcome.swapped for outcome in swap(model, bundle)] == [True, True]
    return model


@pytest.mark.parametrize("shape", [(), (0,), (1,), (17,), (3, 50)])
def test_eager(model, shape):
    x = integers(*shape, K)
    assert torch.equal(model(x), reference(model, x))


def test_a_layer_takes_any_strides_and_alignment(model):
    for x in (integers(K, 5).T, integers(4, 3, K)[:, -1], integers(5 * K + 1)[1:].view(5, K)):
        assert torch.equal(model(x), reference(model, x))


def test_pytorch_keeps_the_values_of_m_where_cublaslt_was_faster(kernels, monkeypatch):
    entries = [Entry(kernels["up"].labelled(speedup=1.1), 16), Entry(kernels["up"].labelled(speedup=0.9), 64)]
    calls, stock = [], torch.nn.functional.linear
    layer = linear(K, LONG_K, bias=True)
    swap(layer, {"mixed": Function("mixed", entries)})  # which itself runs the stock layer, to compare
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, *rest: calls.append(len(x)) or stock(x, *rest))
    for x in (integers(16, K), integers(17, K)):
        assert torch.equal(layer(x), reference([layer], x))
    assert calls == [17]


def test_a_repeated_call_follows_the_current_stream_and_new_tensors(model):
    inputs, stream = [integers(9, K) for _ in range(3)], torch.cuda.Stream()
    model(inputs[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)  # so that a launch on another stream would read its input too early
        outputs = [model(x.neg()) for x in inputs]
    stream.synchronize()
    assert all(torch.equal(y, reference(model, -x)) for x, y in zip(inputs, outputs, strict=True))


def test_bad_calls_are_errors(model):
    with pytest.raises(InvalidInput, match="float16"):
        model(integers(2, K, dtype=torch.float16))
    with pytest.raises(InvalidInput, match="shape"):
        model(integers(2, K // 2))


def test_gradients_come_from_pytorch(model):
    with torch.enable_grad():
        assert model(integers(2, K)).grad_fn is not None


def test_graph_capture(model):
    x, graph = integers(9, K), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # with no warm-up at this M
        y = model(x)
    for _ in range(2):
        x.copy_(integers(9, K))
        graph.replay()
        assert torch.equal(y, reference(model, x))


def test_inductor_compiles_once_for_every_m(model):
    backend = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for m in (3, 17, 130):
        x = integers(m, K)
        assert torch.equal(compiled(x), reference(model, x))
    assert backend.frame_count == 1


def test_the_operator_passes_every_argument(bundle):
    operator = Operator(bundle["scaled"])

    def scaled(a, b, c, a_scale, b_scale):
        return operator(a, b, c=c, alpha=2, beta=0.5, a_scale=a_scale, b_scale=b_scale)

    compiled = torch.compile(scaled, backend="aot_eager", fullgraph=True, dynamic=True)
    for m in (5, 33):
        a, b = integers(m, K, dtype=torch.int8), integers(N, K, dtype=torch.int8).T
        c, a_scale, b_scale = (integers(*shape, dtype=torch.float32) + 2 for shape in ((m, N), (m,), (N,)))
        expected = (2 * a_scale[:, None] * b_scale * (a.double() @ b.double()) + 0.5 * c).float()
        for call in (scaled, compiled):
            assert torch.equal(call(a, b, c, a_scale, b_scale), expected)


@pytest.mark.parametrize(("name", "dtype"), [("s4", torch.float16), ("u4", torch.bfloat16)])
def test_quantise_pack_call(bundle, name, dtype):
    weights = quantise(np.random.default_rng(0).normal(size=(K, N)), **WORKLOADS[name])
    scales, zeros = (
        None if table is None else torch.from_numpy(table.astype(np.float32)).to("cuda", dtype)
        for table in (weights.scales, weights.zeros)
    )
    packed = bundle[name].pack(torch.from_numpy(weights.q).to("cuda"), scales=scales, zeros=zeros)
    a, operator = integers(19, K, dtype=dtype), Operator(bundle[name])
    b = torch.from_numpy(weights.dequantise()).to("cuda", dtype)  # the kernel too rounds B to A's type
    d = operator(a, packed)
    torch.testing.assert_close(d.double(), a.double() @ b.double(), rtol=torch.finfo(dtype).eps, atol=1e-3)
    assert torch.equal(torch.compile(operator, backend="aot_eager", fullgraph=True)(a, packed), d)


def test_prune_pack_call(bundle):
    dense = np.random.default_rng(0).integers(-7, 8, (K, N)).astype(np.float16)
    with pytest.raises(InvalidInput, match="2:4"):
        bundle["sparse"].pack(torch.from_numpy(dense).to("cuda"))
    a, b = integers(19, K, dtype=torch.float16), torch.from_numpy(prune(dense)).to("cuda")
    d = Operator(bundle["sparse"])(a, bundle["sparse"].pack(b))
    assert torch.equal(d.double(), a.double() @ b.double())


def test_prune_pack_call_in_pairs(bundle):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-8, 8, (19, K)), prune(rng.integers(-8, 8, (K, N), dtype=np.int8), pairs=True)
    nibbles = torch.from_numpy((a[:, ::2] & 15 | (a[:, 1::2] & 15) << 4).astype(np.uint8)).to("cuda")
    d = Operator(bundle["sparse_s4"])(nibbles, bundle["sparse_s4"].pack(torch.from_numpy(b).to("cuda")))
    np.testing.assert_array_equal(d.cpu().numpy(), a @ b)

"""Eager calls with PyTorch's tensors, on a mock driver: what is launched, and what is still checked once it is fast."""

import copy
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
from c_api import kernel_of
from mock_gpu import STREAM, MockGpu, invented, prescribed

from gemmsmith import Function, InvalidInput, Packed
from gemmsmith.tuner.manifest.format import Formula, Launch, Path, Word
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.manifest.span import Span
from gemmsmith.tuner.runtime import calls
from gemmsmith.tuner.runtime.arrays import TORCH
from gemmsmith.tuner.workload.arguments import arrays_of
from gemmsmith.tuner.workload.fields import Workload

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")

from torch.nn.utils import prune  # noqa: E402

from gemmsmith.torch import Operator, swap  # noqa: E402
from gemmsmith.torch.operators.epilogue import epilogue  # noqa: E402
from gemmsmith.torch.operators.quantised import quantised  # noqa: E402
from gemmsmith.torch.operators.registry import register  # noqa: E402

N, K = 32, 64


@pytest.fixture
def gpu(mock, tmp_path):
    with MockGpu(mock, tmp_path).in_pytorch() as gpu, torch.no_grad():
        yield gpu


def kernel_for(workspace_bytes=0, **fields):
    """Its one launch takes M, and every buffer and scalar."""
    workload = Workload.parse({"m": 8, "n": N, "k": K, "dtype": "bf16"} | fields)
    words = [Word(value=Formula(terms=((1, 1),))), *(Word(buffer=name) for name in arrays_of(workload))]
    words += [*(Word(scalar=name) for name in ("alpha", "beta", "types")), Word(buffer="workspace")]
    paths = (
        Path(m_multiple=1, launches=[Launch(function="gemm", blocks=Formula(constant=1), threads=32, words=words)]),
    )
    return invented(0, workload=workload, paths=paths, workspace_bytes=Formula(constant=workspace_bytes))


def check(gpu, kernel, call, m, tensors, **scalars):
    """Returns D, and the address of the workspace."""
    (launch,) = kernel.manifest.paths[0].launches
    seen = gpu.expect(kernel, [launch])
    d = call()
    workspace = int.from_bytes(seen[0][3][0][-8:], "little")
    inputs = {name: tensor.data_ptr() for name, tensor in (tensors | {"d": d}).items() if tensor is not None}
    inputs |= {"alpha": 1, "beta": 0, "stream": STREAM, "workspace": workspace} | scalars
    assert seen == [prescribed(kernel, launch, m, inputs, True)]
    return d, workspace


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def swapped(kernel, spans=()):
    layer = torch.nn.Linear(K, N, bias=kernel.manifest.workload.bias, dtype=torch.bfloat16)
    assert swap(layer, {"up": Function("up", [Entry(kernel, 1000)], spans)})[0].swapped
    return layer


def test_a_function_follows_its_tensors_and_holds_none(gpu):
    kernel = kernel_for(ldd=N + 8)
    function = Function("f", [Entry(kernel, 100)])
    for m in (3, 3, 5, 3):
        a, b, out = zeros(m, K), zeros(N, K).T, zeros(m, N + 8)[:, :N]
        d, _ = check(gpu, kernel, lambda: function(a, b, alpha=m), m, {"a": a, "b": b}, alpha=m)  # noqa: B023
        assert (d.shape, d.stride(), d.dtype) == ((m, N), (N + 8, 1), torch.bfloat16)
        assert check(gpu, kernel, lambda: function(a, b, out=out), m, {"a": a, "b": b})[0] is out  # noqa: B023
    references = list(map(weakref.ref, (a, b, out)))
    a = b = out = None
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("a", lambda: zeros(K, K, dtype=torch.float16), "a: has type float16"),
        ("a", lambda: zeros(K, 2 * K)[:, :K], "a: has strides"),
        ("a", lambda: zeros(K * K + 1)[1:].view(K, K), "a: its address lacks"),
        ("a", lambda: zeros(K + 1, K), "out: has shape"),
        ("b", lambda: zeros(K, K), "b: has strides"),
        ("b", lambda: None, "b: should be a CuPy, PyTorch or DLPack array"),
        ("out", lambda: zeros(1, K, K), "out: has shape"),
    ],
)
def test_a_repeated_call_is_checked_as_the_first_was(gpu, name, change, message):
    function = Function("f", [Entry(kernel_for(n=K), 100)])
    good = {"a": zeros(K, K), "b": zeros(K, K).T, "out": zeros(K, K)}
    for wrong, error in (({name: change()}, message), ({"out": good["a"][:]}, "out: is also an input")):
        function(**good)
        with pytest.raises(InvalidInput, match=error):
            function(**good | wrong)
    assert len(gpu.launches) == 2


@pytest.mark.parametrize(("bias", "workspace_bytes"), [(False, 0), (True, 4096)])
def test_a_layer_passes_addresses_and_makes_d_in_its_final_shape(gpu, bias, workspace_bytes):
    kernel = kernel_for(workspace_bytes, bias=bias)
    first = swapped(kernel)
    for shape, m in (((), 1), ((7,), 7), ((2, 3), 6), ((7,), 7)):
        for layer in (first, copy.deepcopy(first), first):
            x = zeros(*shape, K)
            tensors = {"a": x, "b": layer.weight, "bias": layer.bias}
            d, workspace = check(gpu, kernel, lambda: layer(x), m, tensors)  # noqa: B023
            assert (d.shape, d.is_contiguous(), bool(workspace)) == ((*shape, N), True, bool(workspace_bytes))
    gpu.launches.clear()
    assert (first(zeros(0, K)).shape, gpu.launches) == ((0, N), [])


OPERATORS = pytest.mark.parametrize("operator", [quantised, epilogue])


@OPERATORS
def test_an_operator_checks_a_call_once_for_each_kernel_and_path_and_is_right_at_every_m(gpu, operator, monkeypatch):
    fields = {"workload": kernel_for().manifest.workload, "workspace_bytes": Formula()}
    small, large = (invented(seed, buffers=("a", "b", "d"), **fields) for seed in (1, 2))
    key, weight = register(Function("f", [Entry(small, 20), Entry(large, 40)])), zeros(N, K)
    checks, stock = [], calls.check_all
    monkeypatch.setattr(calls, "check_all", lambda *given: checks.append(stock(*given)))
    monkeypatch.setattr("gemmsmith.tuner.runtime.prepared._REMEMBERED_M", 16)
    for m in (*range(1, 41), 39, 1, 39, 24, 32):
        kernel, x = small if m <= 20 else large, zeros(m, K)
        seen = gpu.expect(kernel, launches := kernel.manifest.path(m).launches)
        (d,) = operator(key, [x, weight])
        inputs = {"a": x.data_ptr(), "b": weight.data_ptr(), "d": d.data_ptr(), "alpha": 1, "beta": 0, "stream": STREAM}
        assert seen == [prescribed(kernel, launch, m, inputs, True) for launch in launches]
        assert (d.shape, d.stride()) == ((m, N), (N, 1))
    assert len(checks) == len(small.manifest.paths) + len(large.manifest.paths)
    gpu.launches.clear()
    assert operator(key, [zeros(0, K), weight])[0].shape == (0, N)
    with pytest.raises(InvalidInput, match="above the 40 rows"):
        operator(key, [zeros(41, K), weight])
    assert gpu.launches == []


@pytest.mark.parametrize(
    ("place", "wrong", "message"),
    [
        (0, lambda: zeros(5, K + 8), "a: has shape"),
        (0, lambda: zeros(5, K, dtype=torch.float16), "a: has type"),
        (1, lambda: zeros(4, 2, dtype=torch.int32), "ids: has shape"),
        (2, lambda: zeros(6, 2, dtype=torch.float32), "weights: has shape"),
        (3, lambda: zeros(5, N, K), "b: has shape"),
    ],
)
def test_an_operator_refuses_at_a_new_m_what_it_would_at_the_first(gpu, place, wrong, message):
    key = register(Function("f", [Entry(kernel_for(64, groups=4, top_k=2), 100)]))
    matrices = zeros(4, N, K), zeros(4, K, N)

    def call(m, changes):
        good = zeros(m, K), zeros(m, 2, dtype=torch.int32), zeros(m, 2, dtype=torch.float32), *matrices
        return quantised(key, [changes.get(index, tensor) for index, tensor in enumerate(good)])

    call(4, {})
    with pytest.raises(InvalidInput, match=message):
        call(5, {place: wrong()})
    assert len(gpu.launches) == 1


@OPERATORS
def test_a_weight_that_was_once_also_the_input_keeps_its_number_of_rows(gpu, operator):
    key, both = register(Function("f", [Entry(kernel_for(), 100)])), zeros(N, K)
    operator(key, [both, both])
    with pytest.raises(InvalidInput, match="b: has shape"):
        operator(key, [zeros(5, K), zeros(5, K)])


@OPERATORS
def test_the_stride_of_a_single_row_is_not_taken_for_that_of_several(gpu, operator):
    kernel, weight, wide = kernel_for(64), zeros(N, K), zeros(3, 2 * K)
    key = register(Function("f", [Entry(kernel, 100)]))
    for m, is_copied in ((1, False), (3, True)):
        seen = gpu.expect(kernel, kernel.manifest.paths[0].launches)
        operator(key, [wide[:m, :K], weight])
        assert (int.from_bytes(seen[0][3][0][8:16], "little") != wide.data_ptr()) == is_copied


def test_a_layer_copies_an_input_that_is_strided_or_misaligned(gpu):
    kernel = kernel_for()
    layer = swapped(kernel)
    layer(zeros(5, K))
    for x in (zeros(K, 5).T, zeros(5 * K + 1)[1:].view(5, K)):
        seen = gpu.expect(kernel, kernel.manifest.paths[0].launches)
        assert layer(x).shape == (5, N)
        a = int.from_bytes(seen[0][3][0][8:16], "little")
        assert a != x.data_ptr() and a % 16 == 0


@pytest.mark.parametrize(
    "weight",
    [
        lambda: zeros(N, K, dtype=torch.float32),
        lambda: zeros(K, N).T,
        lambda: zeros(N + 8, K),
        lambda: zeros(N * K + 1)[1:].view(N, K),
    ],
)
def test_pytorch_takes_over_a_layer_whose_weight_no_longer_fits(gpu, weight):
    layer = swapped(kernel_for())
    layer(zeros(5, K))
    layer.weight.data = weight().normal_()
    x = torch.randn(5, K, dtype=layer.weight.dtype)
    assert torch.equal(layer(x), torch.nn.functional.linear(x, layer.weight))
    assert len(gpu.launches) == 1


def test_a_layer_pruned_after_the_swap_uses_its_pruned_weight(gpu):
    kernel, x = kernel_for(), zeros(5, K)
    layer, tensors = prune.identity(swapped(kernel), "weight"), {"a": x}
    layer.register_forward_hook(lambda *_: tensors.update(b=layer.weight))
    check(gpu, kernel, lambda: layer(x), 5, tensors)


def test_pytorch_multiplies_an_m_that_was_never_raced(gpu):
    kernel = kernel_for(bias=True)
    layer = swapped(kernel, [Span(arch="sm_90", min_m=1, max_m=4, kernel_id=kernel.manifest.id, speedup=1.1)])
    for _ in range(2):
        x = torch.randn(5, K, dtype=torch.bfloat16)
        assert torch.equal(layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias))
    layer(zeros(4, K))
    assert len(gpu.launches) == 1


def test_the_operator_passes_a_layer_of_experts_its_arguments_eagerly_and_compiled(gpu):
    kernel = kernel_for(groups=4, top_k=2, gate="halves", activation="silu", bias=True)
    operator, a, b = Operator(Function("experts", [Entry(kernel, 100)])), zeros(5, K), zeros(4, 2 * N, K).mT
    extras = {"bias": zeros(4, 2 * N), "down": zeros(4, K, N).mT, "down_bias": zeros(4, K)}
    extras |= {"ids": zeros(5, 2, dtype=torch.int64), "weights": zeros(5, 2, dtype=torch.float32)}
    for call in (operator, torch.compile(operator, backend="eager", fullgraph=True)):
        d, _ = check(gpu, kernel, lambda: call(a, b, **extras), 5, {"a": a, "b": b} | extras, types=2)  # noqa: B023
        assert d.shape == (5, K)


def test_a_packed_a_that_numpy_saved_gives_d_its_rows_on_a_given_stream(gpu, monkeypatch):
    kernel, streams = kernel_of("sparse"), []
    monkeypatch.setattr(type(TORCH), "on_stream", lambda _, stream, device: nullcontext(streams.append(stream)))
    function, w = Function("f", [Entry(kernel, 100)]), kernel.manifest.workload
    packed = function.pack(zeros(40, w.k, dtype=torch.float16))
    saved = Packed(packed.data, packed.pack_format, tuple(np.array(packed.shape)))
    d = function(saved, zeros(w.n, w.k, dtype=torch.float16).T, stream=7)
    assert (d.shape, len(packed.data), streams) == ((40, w.n), kernel.manifest.pack.bytes(40), [STREAM, 7])


def test_a_tensor_given_twice_keeps_its_binding_and_its_checks(gpu):
    kernel = kernel_for(add_c=True)
    function, a, b = Function("f", [Entry(kernel, 100)]), zeros(5, K), zeros(N, K).T
    bindings = set()
    for d in (zeros(5, N), zeros(5, N)):
        check(gpu, kernel, lambda d=d: function(a, b, c=d, out=d), 5, {"a": a, "b": b, "c": d}, beta=1)
        bindings.add(function._bindings.latest)
    assert len(bindings) == 1
    with pytest.raises(InvalidInput, match=r"^c: has shape"):
        function(a, b, c=zeros(4, N), out=d)


def test_under_autocast_a_layer_gives_pytorchs_type_at_every_m(gpu):
    kernel, layer = kernel_for(dtype="f32"), torch.nn.Linear(K, N, bias=False)
    won = Span(arch="sm_90", min_m=1, max_m=4, kernel_id=kernel.manifest.id, speedup=1.1)
    swap(layer, {"up": Function("up", [Entry(kernel, 1000)], [won])})
    x = torch.zeros(4, K)
    check(gpu, kernel, lambda: layer(x), 4, {"a": x, "b": layer.weight})
    with torch.autocast("cpu", torch.bfloat16):
        inputs = [x, x.bfloat16(), torch.zeros(5, K)]
        assert [layer(tensor).dtype for tensor in inputs] == [torch.bfloat16] * 3
        assert torch.compile(layer, backend="eager", fullgraph=True)(x).dtype == torch.bfloat16
    check(gpu, kernel, lambda: layer(x), 4, {"a": x, "b": layer.weight})


def test_under_autocast_a_16_bit_layer_takes_f32_as_pytorchs_does(gpu):
    layer, x = swapped(kernel_for()), torch.zeros(4, K)
    with torch.autocast("cpu", torch.bfloat16):
        for call in (layer, layer, torch.compile(layer, backend="eager", fullgraph=True)):
            assert call(x).dtype == torch.bfloat16
    assert len(gpu.launches) == 3
    with torch.autocast("cpu", torch.float16):
        assert layer(x).dtype == torch.float16
    with pytest.raises(InvalidInput, match=r"^a: has type float32"):
        layer(x)

"""Checkpoints' formats through `pack` and calls, on a mock driver, with made-up kernels that take every word."""

import ctypes
import struct
from contextlib import contextmanager, nullcontext
from functools import cache

import pytest
from c_api import Status
from mock_gpu import MockedLibrary, build_redirected, invented

from gemmsmith import Function, InvalidInput
from gemmsmith.tuner.bundle.files import bundle_files
from gemmsmith.tuner.manifest.format import Formula, Launch, Pack, Path, Word
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.runtime.arrays import TORCH
from gemmsmith.tuner.workload.arguments import arrays_of
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.packing import packing_of

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")

from gemmsmith.torch import Operator  # noqa: E402

N, K, GROUPS = 64, 160, 3
LAYER = {"groups": GROUPS, "top_k": 2, "gate": "interleaved", "activation": "silu"}
WORKLOADS = {
    "nvfp4": {"b_dtype": "e2m1", "group_size": 16},
    "mxfp4": {"b_dtype": "e2m1", "group_size": 32} | LAYER,
    "grouped": {"b_dtype": "u4", "group_size": 32, "zero_point": True, "groups": GROUPS},
    "ordered": {"b_dtype": "u4", "group_size": 32, "act_order": True},
    "block": {"dtype": "e4m3", "scale": "block", "a_from": "bf16"},
    "static": {"dtype": "s8", "scale": "tensor", "a_from": "bf16"},
    "w8": {"b_dtype": "e4m3", "scale": "block"},
    "fp8_layer": {"dtype": "e4m3", "scale": "block", "a_from": "bf16"} | LAYER,
}


def launch_of(function, buffers, scalars):
    words = [*(Word(buffer=name) for name in buffers), *(Word(scalar=name) for name in scalars)]
    return Launch(function=function, blocks=Formula(constant=1), threads=32, words=words)


@cache
def kernel(name):
    w = Workload.parse({"m": 8, "n": N, "k": K, "dtype": "bf16"} | WORKLOADS[name])
    fields = {"alignment": {name: declared.alignment for name, declared in arrays_of(w).items()} | {"workspace": 16}}
    fields["paths"] = (Path(m_multiple=1, launches=[launch_of("gemm", fields["alignment"], ["alpha"])]),)
    buffers = ["fault", "source", "scales", "packed", *["zeros"] * w.zero_point, *["order"] * w.act_order]
    for operand, field, part in zip(("b", "down"), ("pack", "down_pack"), w.parts if w.group_size else ()):  # noqa: B905
        launch = launch_of(field, buffers, ["row_stride", "k_stride"])
        fields[field] = Pack(operand=operand, bytes=Formula(constant=part.k * 16), launch=launch)
        fields[f"{field}_format"] = packing_of(part).format
    return invented(list(WORKLOADS).index(name), workload=w, workspace_bytes=Formula(constant=64), **fields)


def function(name):
    return Function(name, [Entry(kernel(name), 100)])


@pytest.fixture(scope="module")
def built(mock, tmp_path_factory):
    folder, functions = tmp_path_factory.mktemp("launcher"), {name: [Entry(kernel(name), 100)] for name in WORKLOADS}
    return build_redirected(functions, folder), mock


@pytest.fixture
def gpu(built, tmp_path, monkeypatch):
    monkeypatch.setattr(type(TORCH), "on_stream", lambda *_: nullcontext())
    with MockedLibrary(*built, tmp_path).in_pytorch() as gpu, torch.no_grad():
        yield gpu


@contextmanager
def launched(gpu, name, part="gemm", fault=None):
    """Gives the words of the one launch, by name, once the block has ended."""
    launch = next(launch for launch in kernel(name).manifest.launches if launch.function == part)
    seen, words = gpu.expect(kernel(name), [launch]), {}

    def during(data):
        names = [word.buffer or word.scalar for word in launch.words]
        words.update(zip(names, struct.unpack(f"{len(names)}q", data), strict=True))
        if (address := words.pop("fault", None)) and fault is not None:
            ctypes.c_uint64.from_address(address).value = fault

    gpu.during_launch = during
    yield words
    assert [sight[1] for sight in seen] == [part]


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


def bf16(*shape):
    return zeros(*shape, dtype=torch.bfloat16)


def f32(*shape):
    return zeros(*shape, dtype=torch.float32)


def addresses(arrays):
    return {name: getattr(array, "data", array).data_ptr() for name, array in arrays.items()}


def operands(name, operand="b"):
    """As a checkpoint has them."""
    if name == "nvfp4":
        values = zeros(N, K // 2).view(torch.float4_e2m1fn_x2)
        return {"values": values.T, "scales": zeros(N, K // 16).view(torch.float8_e4m3fn).T}
    if name == "mxfp4":
        n, k = (K, N) if operand == "down" else (2 * N, K)
        return {"values": zeros(GROUPS, n, k // 2).mT, "scales": zeros(GROUPS, n, k // 32).mT}
    if name == "grouped":
        return {"values": zeros(GROUPS, K, N), "scales": bf16(GROUPS, K // 32, N), "zeros": bf16(GROUPS, K // 32, N)}
    return {"values": zeros(N, K).T, "scales": bf16(K // 32, N), "order": torch.arange(K).flip(0).int()}


PACKS = [("nvfp4", "b"), ("mxfp4", "b"), ("mxfp4", "down"), ("grouped", "b"), ("ordered", "b")]
PARTS = {"b": "pack", "down": "down_pack"}


@pytest.mark.parametrize(("name", "operand"), PACKS)
def test_pack_takes_a_checkpoints_tensors_as_they_lie(gpu, name, operand):
    given = operands(name, operand)
    with launched(gpu, name, PARTS[operand]) as words:
        packed = function(name).pack(**given, operand=operand)
    values, (pack, pack_format) = given.pop("values"), kernel(name).manifest.packs[operand]
    strides = {"row_stride": values.stride(-1), "k_stride": values.stride(-2)}
    assert words == addresses(given | {"source": values, "packed": packed}) | strides
    assert (packed.pack_format, packed.shape, len(packed.data)) == (pack_format, values.shape, pack.bytes(1))

    with launched(gpu, name, PARTS[operand]) as in_c:
        assert gpu.pack_tensors(name, operand, packed.data, values, **given)[0] == Status.SUCCESS
    assert (in_c, gpu.packed_bytes(name, operand)) == (words, pack.bytes(1))


@pytest.mark.parametrize(
    ("name", "operand", "changes"),
    [
        ("grouped", "b", {"values": zeros(GROUPS, K, N + 1)[..., :N]}),
        ("mxfp4", "down", operands("mxfp4", "b")),
        ("nvfp4", "b", {"order": torch.arange(K).int()}),
        ("ordered", "b", {"order": torch.arange(K).int() // 32}),
        ("ordered", "b", {"order": torch.arange(K).int() - 1}),
        ("ordered", "b", {"order": torch.arange(K).int() + 1}),
    ],
)
def test_c_refuses_gaps_and_a_wrong_order(gpu, name, operand, changes):
    status, _ = gpu.pack_tensors(name, operand, zeros(K * 16), **operands(name, operand) | changes)
    assert (status, gpu.launches) == (Status.INVALID_ARGUMENT, [])


def test_only_a_packed_layer_claims_the_c_names_for_down():
    layer, plain = ([Entry(kernel(name), 100)] for name in ("mxfp4", "nvfp4"))
    assert bundle_files({"f": plain, "f_pack_down": plain})
    with pytest.raises(InvalidInput, match="both define gemmsmith_f_pack_down"):
        bundle_files({"f": layer, "f_pack_down": plain})


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("grouped", {"values": zeros(GROUPS, K + 1, N)[:, :K]}, "values: .* dense and follow"),
        ("grouped", {"values": zeros(K, GROUPS, N).transpose(0, 1)}, "values: .* dense and follow"),
        ("grouped", {"values": zeros(K, N).expand(GROUPS, K, N)}, "values: .* dense and follow"),
        ("grouped", {"values": zeros(K, N)}, "values: has shape"),
        ("grouped", {"scales": bf16(GROUPS, N, K // 32).mT}, "scales: .* make it contiguous"),
        ("grouped", {"operand": "down"}, "operand: grouped packs 'b', not 'down'"),
        ("grouped", {"order": torch.arange(K).int()}, "order: is not part"),
        ("nvfp4", {"values": zeros(K, N)}, r"values: has shape \(160, 64\), but the kernel takes \(80, 64\)"),
        ("nvfp4", {"values": zeros(K // 2, N)}, "scales: .* transpose both or neither"),
        ("nvfp4", {"scales": zeros(K // 16, N)}, "scales: .* transpose both or neither"),
        ("nvfp4", {"scales": zeros(N, K // 16).view(torch.float8_e8m0fnu).T}, "scales: has type float8_e8m0fnu"),
        ("mxfp4", {"operand": "down"}, "values: has shape"),
        ("ordered", {"order": None}, "order: is needed"),
        ("ordered", {"order": torch.arange(K)}, "order: has type int64"),
        ("ordered", {"order": torch.arange(K).int() // 32}, "order: .* lacks 5; it is the stable argsort"),
        ("ordered", {"order": torch.arange(K).int() + 1}, "order: .* lacks 0"),
    ],
)
def test_pack_refuses_before_it_launches(gpu, name, changes, message):
    with pytest.raises(InvalidInput, match=message):
        function(name).pack(**operands(name) | changes)
    assert not gpu.launches


FAULTS = [
    ("grouped", "b", 2 * N + 5, 12, r"values: the value at \[2, 12, 5\]"),
    ("mxfp4", "b", 1 * 2 * N + 70, 96, r"scales: the scale at \[1, 3, 70\] is NaN"),
    ("mxfp4", "down", 2 * K + 150, 32, r"scales: the scale at \[2, 1, 150\] is NaN"),
]


@pytest.mark.parametrize(("name", "operand", "row", "k", "message"), FAULTS)
def test_a_fault_is_placed_in_its_own_matrix(gpu, name, operand, row, k, message):
    fault = row * (N if operand == "down" else K) + k
    with launched(gpu, name, PARTS[operand], fault), pytest.raises(InvalidInput, match=message):
        function(name).pack(**operands(name, operand), operand=operand)
    with launched(gpu, name, PARTS[operand], fault):
        in_c = gpu.pack_tensors(name, operand, zeros(K * 16), **operands(name, operand))
    assert in_c == (Status.NOT_PACKABLE, (k, row))


def assert_c_launches(gpu, name, words):
    with launched(gpu, name) as in_c:
        assert gpu.call(name, **words | {"alpha": 1}, m=5, workspace_bytes=64) == Status.SUCCESS
    assert in_c == words


def routing():
    return {"ids": zeros(5, 2, dtype=torch.int32), "weights": f32(5, 2)}


def test_a_layer_takes_both_packed_matrices_eagerly_and_compiled(gpu):
    f, a = function("mxfp4"), bf16(5, K)
    b, down = (f.pack(**operands("mxfp4", operand), operand=operand) for operand in PARTS)
    given, operator = {"a": a, "b": b, "down": down} | routing(), Operator(f)
    for call in (f, f, operator, torch.compile(operator, backend="eager", fullgraph=True)):
        with launched(gpu, "mxfp4") as words:
            d = call(**given)
        assert words.items() >= addresses(given | {"d": d}).items()
    assert_c_launches(gpu, "mxfp4", words)
    for call in (f, operator):
        for wrong, message in ((b, "has pack_format"), (down.data, "should be the result"), (None, "should be")):
            with pytest.raises(InvalidInput, match=f"down: {message}"):
                call(**given | {"down": wrong})


def fp8(*shape):
    return zeros(*shape).view(torch.float8_e4m3fn)


def unpacked_call(name):
    if name == "static":
        return {"b": zeros(N, K, dtype=torch.int8).T, "a_scale": f32(), "b_scale": f32(1)}
    if name == "fp8_layer":
        up = {"b": fp8(GROUPS, 2 * N, K).mT, "b_scale": f32(GROUPS, 1, 2).mT}
        return up | {"down": fp8(GROUPS, K, N).mT, "down_scale": f32(GROUPS, 2, 1).mT} | routing()
    return {"b": fp8(N, K).T, "b_scale": f32(1, 2).T if name == "block" else f32(2, 1)}


@pytest.mark.parametrize("name", ["block", "static", "w8", "fp8_layer"])
def test_8_bit_weights_and_their_scales_are_read_as_they_lie(gpu, name):
    given = {"a": bf16(5, K)} | unpacked_call(name)
    for call in (function(name), Operator(function(name))):
        with launched(gpu, name) as words:
            d = call(**given)
        assert words.items() >= addresses(given | {"d": d}).items()
        assert (d.dtype, bool(words["workspace"])) == (torch.bfloat16, True)
    assert_c_launches(gpu, name, words)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": fp8(5, K)}, "a: has type float8_e4m3fn, but the kernel takes bfloat16"),
        ({"a_scale": f32(5, 2)}, "a_scale: is not part"),
        ({"b_scale": f32(1, 2)}, "b_scale: has shape"),
        ({"b_scale": f32(2, 2)[:, :1]}, "b_scale: has strides"),
    ],
)
def test_a_quantising_call_refuses(gpu, changes, message):
    with pytest.raises(InvalidInput, match=message):
        function("block")(**{"a": bf16(5, K)} | unpacked_call("block") | changes)

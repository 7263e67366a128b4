"""Kernels as users call them, checked against NumPy."""

import numpy as np
import pytest
from cases import parse, varied_schedules

from gemmsmith import Function, InvalidInput, Packed
from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.codegen.build import build
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.runtime import tensor_maps
from gemmsmith.tuner.runtime.driver import gpu
from gemmsmith.tuner.space.draft import draft

pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")


def function(case, schedule=None):
    (workload, pins), arch = parse(case), ARCHS[gpu(0).arch]
    kernel = build(workload, arch, schedule) if schedule else draft(workload, arch, pins)
    return Function("f", [Entry(kernel, workload.max_m)])


def integers(shape, dtype=np.float16, low=-2, high=2):
    return np.random.default_rng(sum(shape)).integers(low, high + 1, shape).astype(dtype)


def linear(f, a, weight, **options):
    return f(cupy.asarray(a), cupy.asarray(weight).T, **options).get()


def product(a, weight):
    return a.astype(float) @ weight.astype(float).T


@pytest.mark.parametrize(("m", "n", "k"), [(4, 768, 2048), (17, 33, 65)])
def test_small_and_odd_shapes_use_tensor_cores_unpadded(m, n, k):
    f, a, weight = function(f"{m}x{n}x{k}"), integers((m, k)), integers((n, k))
    assert "mma" in f.dispatch[0]["manifest"]["schedule"]["intrinsic"]
    assert (linear(f, a, weight) == product(a, weight)).all()


@pytest.mark.parametrize("k", [3, 16, 33])
@pytest.mark.parametrize("pin", ["dp4a", "mma", "*"])
def test_short_s8_sums_are_exact(k, pin):
    a, weight = integers((9, k), np.int8, -128, 127), integers((21, k), np.int8, -128, 127)
    assert (linear(function(f"9x21x{k} dtype=s8 pin={pin}"), a, weight) == product(a, weight)).all()


@pytest.mark.parametrize("pin", ["wmma_m8n8k32*", "mma*s4*", "*"])
def test_a_4_bit_product_of_ones_counts_every_k(pin):
    d = linear(
        function(f"2x32x16 dtype=s4 pin={pin}"), np.full((2, 8), 0x11, np.uint8), np.full((32, 8), 0x11, np.uint8)
    )
    assert d.tolist() == [[16] * 32] * 2


@pytest.mark.parametrize("pin", ["mma", "*"])
def test_nan_in_the_padding_stays_there(pin):
    a, weight, stored = integers((81, 64)), integers((48, 64)), np.full((64, 128), np.nan, np.float16)
    stored[:, :81] = a.T
    d = function(f"81x48x64 a_layout=col lda=128 pin={pin}")(cupy.asarray(stored).T[:81], cupy.asarray(weight).T)
    assert (d.get() == product(a, weight)).all()


def test_a_misaligned_pointer_is_right_or_refused():
    a, weight = integers((64, 64)), integers((72, 64))
    shifted = cupy.asarray(np.concatenate([a[0, :1], a.ravel()]))[1:].reshape(64, 64)
    assert (function("64x72x64 a_offset_factor=1")(shifted, cupy.asarray(weight).T).get() == product(a, weight)).all()
    with pytest.raises(InvalidInput, match="a: its address lacks the 16-byte alignment"):
        function("64x72x64")(shifted, cupy.asarray(weight).T)


@pytest.mark.parametrize("pin", ["mma", "*"])
def test_the_last_of_more_than_2_to_the_31_outputs_is_right(pin):
    a, weight = integers((16768, 16)), integers((128256, 16))
    d = function(f"16768x128256x16 pin={pin}")(cupy.asarray(a), cupy.asarray(weight).T)
    assert (d[-2:].get() == product(a[-2:], weight)).all()
    del d
    cupy.get_default_memory_pool().free_all_blocks()


def test_no_rows_launch_nothing_and_an_empty_k_gives_the_bias(monkeypatch):
    bias, nothing = integers((24,)), (np.zeros((5, 0), np.float16), np.zeros((24, 0), np.float16))
    assert (linear(function("5x24x0"), *nothing) == 0).all()
    assert (linear(function("5x24x0 bias=true"), *nothing, bias=cupy.asarray(bias)) == bias).all()
    monkeypatch.setattr("gemmsmith.tuner.runtime.prepared.Preparer._write", lambda *_: pytest.fail("launched"))
    assert linear(function("64x72x64"), integers((0, 64)), integers((72, 64))).shape == (0, 72)


def test_sums_are_f32_by_default():
    assert (linear(function("16x16x4096"), *[np.ones((16, 4096), np.float16)] * 2) == 4096).all()


@pytest.mark.parametrize("case", ["256x256x256", "8x512x512", "256x256x256 pin=mma", "255x255x255"])
def test_a_kernel_waits_for_the_one_that_writes_its_input(case):
    """Each call permutes the result of the one before, in a graph, where they overlap the most."""
    (workload, _), stream = parse(case), cupy.cuda.Stream(non_blocking=True)
    start, shift = integers((workload.m, workload.k), high=999), np.roll(np.eye(workload.k, dtype=np.float16), 1, 0)
    f, weight, buffers = function(case), cupy.asarray(shift).T, [cupy.asarray(start), cupy.asarray(start * 0)]
    cupy.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        for step in range(100):
            f(buffers[step % 2], weight, out=buffers[1 - step % 2])
        stream.end_capture().launch(stream)
        stream.synchronize()
    assert (buffers[0].get() == np.roll(start, 100, 1)).all()


@pytest.mark.parametrize("case", ["2048x2048x512", "16x2048x4096"])
def test_streams_share_the_gpu_and_the_bits_repeat(case):
    workload, random = parse(case)[0], np.random.default_rng(0)
    a, weight = (
        cupy.asarray(random.normal(size=(rows, workload.k)).astype(np.float16)) for rows in (workload.m, workload.n)
    )
    functions = [function(case, schedule) for schedule in varied_schedules(case, 4, gpu(0).arch)]
    alone, streams = [f(a, weight.T).get() for f in functions], [cupy.cuda.Stream(non_blocking=True) for _ in functions]
    rounds = [[f(a, weight.T, stream=stream) for f, stream in zip(functions, streams, strict=True)] for _ in range(20)]
    cupy.cuda.Device().synchronize()
    assert all((d.get() == first).all() for results in rounds for d, first in zip(results, alone, strict=True))


def test_wrong_arrays_are_named():
    f, a, b = function("64x72x64"), cupy.asarray(integers((64, 64))), cupy.asarray(integers((72, 64))).T
    for message, call in {
        "a: has type float32": lambda: f(cupy.asarray(integers((64, 64), np.float32)), b),
        r"b: has shape \(72, 64\)": lambda: f(a, b.T),
        r"b: has strides \(72, 1\)": lambda: f(a, cupy.asarray(integers((64, 72)))),
        "a: is not on a CUDA device": lambda: f(a.get(), b),
        "bias: is not part of this workload": lambda: f(a, b, bias=a),
        "out: has shape": lambda: f(a, b, out=a),
    }.items():
        with pytest.raises(InvalidInput, match=message):
            call()


def test_any_dlpack_array_will_do():
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    a, weight = integers((64, 64)), integers((72, 64))
    d = function("64x72x64")(Foreign(cupy.asarray(a)), Foreign(cupy.asarray(weight).T))
    assert (d.get() == product(a, weight)).all()


def test_tensor_maps_follow_their_addresses_past_all_that_are_remembered():
    count, f = tensor_maps.SLOTS + 50, function("64x128x64 pin=wgmma*" if gpu(0).arch == "sm_90" else "64x128x64")
    a, weight = integers((count, 64, 64)), integers((128, 64))
    rows, b, d = cupy.asarray(a), cupy.asarray(weight).T, cupy.empty((count, 64, 128), np.float16)
    for index in (*range(count), 0):
        f(rows[index], b, out=d[index])
    assert (d.get() == product(a, weight)).all()


def test_a_new_d_has_the_workloads_strides():
    a, weight = integers((9, 64)), integers((72, 64))
    d = function("9x72x64 ldd=80")(cupy.asarray(a), cupy.asarray(weight).T)
    assert d.strides == (160, 2)
    assert (d.get() == product(a, weight)).all()


def test_one_packed_operand_serves_every_schedule_and_names_what_is_not_2_4():
    a, weight = integers((9, 128)), integers((72, 128)) * np.tile(np.float16([0, 1, 0, 1]), 32)
    fast, portable = function("512x72x128 sparse=b"), function("9x72x128 sparse=b pin=mma_sp")
    packed = portable.pack(cupy.asarray(weight).T)
    assert all((f(cupy.asarray(a), packed).get() == product(a, weight)).all() for f in (fast, portable))
    with pytest.raises(InvalidInput, match="has pack_format other"):
        fast(cupy.asarray(a), Packed(packed.data, "other", packed.shape))
    weight[5, 8:11] = weight[70, :3] = 1
    with pytest.raises(InvalidInput, match=r"not 2:4.*\[8, 5\]"):
        fast.pack(cupy.asarray(weight).T)

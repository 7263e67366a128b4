"""The kernels' own code packs MXFP8 and W4A8 weights on the CPU, and makes fragments of them that NumPy then reads."""

import ctypes
from functools import cache

import ml_dtypes
import numpy as np
import pytest
from host_cuda import compiled_for_host

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.intrins.catalogue import MULTIPLY
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.packing import packed_bytes, packing_of

N, K = 75, 298
BF16, E4M3, E2M1 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
W4A8 = {"a_dtype": "e4m3", "a_from": "bf16", "scale": "row"}
FORMATS = {
    "mxfp8": {"a_dtype": "bf16", "b_dtype": "e4m3", "group_size": 32},
    "s4": W4A8 | {"b_dtype": "s4", "group_size": 128},
    "u4": W4A8 | {"b_dtype": "u4", "group_size": K},
    "s4_zeros": W4A8 | {"b_dtype": "s4", "group_size": 32, "zero_point": True},
    "u4_zeros": W4A8 | {"b_dtype": "u4", "group_size": 64, "zero_point": True},
    "mxfp4": W4A8 | {"b_dtype": "e2m1", "group_size": 32},
}
INSTRUCTIONS = {
    r'asm\("prmt.b32 %0, %0, 0, %1;" : "\+r"\((\w+)\) : "r"(.*)\);': r"\1 = prmt(\1, 0, \2);",
    r'asm\("prmt.b32 %0, %0, %1, %2;".*': "low = prmt(low, high, selectors);",
    r'asm\("fma.rn.bf16x2.*': "a = multiply_bf16_pairs(a, b);",
}


class HostKernel:
    def __init__(self, w, folder):
        self.workload, self.packing = w, packing_of(w)
        self.multiply = MULTIPLY[f"wgmma_m64n8k{32 if w.w4a8 else 16}_{w.a_dtype}_{w.a_dtype}_f32"]
        plan = Plan(w, ARCHS["sm_90"], Schedule(self.multiply.name, 8, 64, 128, 8, 64, 3, 8, 8, 1, swap=True))
        self.library = compiled_for_host(plan.main, "pack.cuh", "host_weights.cpp", folder, INSTRUCTIONS)
        self.library.pack_on_host.restype = ctypes.c_int64

    def pack(self, values, scales, zeros):
        """The units, and the fault."""
        units = np.full(packed_bytes(self.workload), 0xFF, np.uint8).reshape(-1, self.packing.unit_bytes)
        return units, self.library.pack_on_host(values.ctypes, scales.ctypes, zeros.ctypes, units.ctypes, len(units))

    def weights(self, units, as_wgmma):
        """What the tensor cores and the scaling of their sums make of them, with the padding."""
        lanes, depth = self.multiply.lanes, self.multiply.shape.k
        places = {
            name: np.array([[lanes[name].place(thread, i) for i in range(count)] for thread in range(128)])
            for name, count in (("a", depth // 2), ("d", 4))
        }
        tiles = np.zeros((len(units), 128 // depth, 64, depth))
        for unit, steps in zip(units, tiles, strict=True):
            fragments, scales = (np.zeros((128, len(steps), 4), dtype) for dtype in (np.uint32, np.float32))
            self.library.fragments_on_host(unit.ctypes, fragments.ctypes, scales.ctypes, as_wgmma)
            for step, tile in enumerate(steps):
                of_rows = np.zeros(64)
                of_rows[places["d"][..., 0]] = scales[:, step]
                tile[tuple(places["a"].T)] = fragments[:, step].copy().view(E4M3 if depth == 32 else BF16).T
                tile *= of_rows[:, None]
        return np.vstack([np.hstack(block) for block in tiles.reshape(len(units) // self.packing.units, -1, 64, depth)])


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    sizes = {"m": 8, "n": N, "k": K}
    return cache(lambda name: HostKernel(Workload.parse(sizes | FORMATS[name]), tmp_path_factory.mktemp(name)))


@pytest.fixture
def kernel(request, compiled):
    return compiled(request.param)


def drawn(w):
    """`pack`'s values, scales and zeros, and the [n, k] weights that docs/weights.md says a kernel multiplies by."""
    random, group = np.random.default_rng(0), np.arange(K) // w.group_size
    shape, lowest = (N, group[-1] + 1), -8 * (w.b_dtype == "s4")
    if not w.scale_dtype:
        q, zeros = (random.integers(lowest, lowest + 16, size, np.int8) for size in ((N, K), shape))
        scales = random.normal(size=shape).astype(BF16)
        weights = (q - w.zero_point * zeros[:, group]) * scales.astype(float)[:, group]
        return (q, scales.T.copy(), zeros.T.astype(BF16, order="C")), weights
    exponents, codes = random.integers(107, 127, shape, np.uint8), random.integers(0, 256, (N, K), np.uint8)
    scales = 2.0 ** (exponents - 127.0)
    if w.b_dtype == "e4m3":
        codes[codes % 128 == 127] = 0
        return (codes, exponents, exponents), codes.view(E4M3).astype(float) * scales[:, group]
    codes %= 16
    largest = np.maximum.reduceat(scales, np.arange(0, shape[1], 4), 1)[:, group // 4]
    kept = np.maximum(scales[:, group], largest / 2**11)
    weights = (codes.view(E2M1).astype(float) * scales[:, group] / kept).astype(E2M1).astype(float) * kept
    return (codes[:, ::2] | codes[:, 1::2] << 4, exponents, exponents), weights


@pytest.mark.parametrize("kernel", FORMATS, indirect=True)
def test_fragments_hold_the_weights_exactly(kernel):
    given, wanted = drawn(kernel.workload)
    units, fault = kernel.pack(*given)
    assert fault == -1
    for as_wgmma in (False, True):
        weights = kernel.weights(units, as_wgmma)
        np.testing.assert_array_equal(weights[:N, :K], wanted)
        assert np.isfinite(weights).all()


@pytest.mark.parametrize("kernel", [name for name in FORMATS if name != "mxfp4"], indirect=True)
def test_pytorch_gets_back_what_was_packed(kernel):
    torch = pytest.importorskip("torch")
    from gemmsmith.torch.pretrained.matrix import QuantisedMatrix
    from gemmsmith.torch.pretrained.pack_layouts import layout_of, unpacked

    w, (given, wanted) = kernel.workload, drawn(kernel.workload)
    arrays, _ = unpacked(torch.from_numpy(kernel.pack(*given)[0]).flatten(), layout_of(w))
    np.testing.assert_array_equal(QuantisedMatrix(w.b_dtype, w.group_size, arrays).dequantised(), wanted)


@pytest.mark.parametrize(
    ("kernel", "array", "place", "value", "k"),
    [
        ("mxfp8", 0, (9, 70), 0xFF, 70),
        ("mxfp8", 1, (9, 2), 127 + 33, 64),
        ("mxfp4", 1, (9, 5), 0xFF, 160),
        ("s4", 0, (9, 70), 8, 70),
        *(("u4_zeros", 2, (1, 9), zero, 64) for zero in (-1, 7.5, 16, np.nan)),
        ("s4_zeros", 2, (1, 9), 8, 32),
    ],
    indirect=["kernel"],
)
def test_pack_refuses_what_a_fragment_cannot_hold(kernel, array, place, value, k):
    given, _ = drawn(kernel.workload)
    given[array][place] = value
    assert kernel.pack(*given)[1] == 9 * K + k

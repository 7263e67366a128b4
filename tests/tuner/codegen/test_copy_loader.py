"""The kernels' own loader runs on the CPU, for operands that are too poorly aligned for cp.async."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest
from cases import parse
from host_cuda import compiled_for_host
from machine_code import sass

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.space.draft import draft

HALF = Schedule("mma_m16n8k16_f16_f16_f32", 64, 128, 64, 32, 64, 3, 1, 1, 1)
CASES = {
    "70x203x131 b_layout=row": HALF,
    "71x9x35 a_layout=col b_layout=row": replace(HALF, block_n=8, block_k=32, warp_m=16, warp_n=8),
    "37x67x275 dtype=s8": Schedule("wmma_m16n16k16_s8_s8_s32", 32, 32, 256, 16, 16, 3, 1, 1, 1, padding=16),
    "40x67x131 groups=4 top_k=2": HALF,
}
COPIES = {
    r'(?s)asm volatile\("cp\.async\.c[ag].*?"memory"\);': "start_copy(to, from, WIDTH, bytes);",
    r"// async_copy\.cuh": "void start_copy(u32, const char *, u32, u32);",
}


def tiles_of(lines, side, first):
    """What each step's tile should hold, with zeros past the operand's ends."""
    padded = np.pad(lines, ((0, side.lines), (0, side.line_bytes)))
    if side.k_major:
        starts = [(first, byte) for byte in range(0, lines.shape[1], side.line_bytes)]
    else:
        starts = [(line, 2 * first) for line in range(0, len(lines), side.lines)]
    return np.array([padded[line : line + side.lines, byte : byte + side.line_bytes] for line, byte in starts])


def loaded(library, gemm, side, lines, first, tokens):
    """Each step's tile, as the kernel leaves it in shared memory."""
    tiles = np.empty((gemm.steps, side.lines, side.line_bytes), np.uint8)
    start, end = np.lib.array_utils.byte_bounds(lines)
    extent = len(lines) if side.k_major else side.operand.length
    job = (ctypes.c_int64 * 8)(start, end, lines.strides[0], first, extent, tokens.ctypes.data, tiles.ctypes.data)
    library.load_on_host(job, side is gemm.x)
    assert job[-1] == 0, "a copy was misaligned, or read outside the operand"
    return tiles


def random_lines(side, random):
    """At the least alignment, and with no zeros around them."""
    count, pitch, length = side.operand.lines, side.operand.ld * side.bits // 8, side.operand.length * side.bits // 8
    memory = random.integers(1, 256, count * pitch + 32, np.uint8)
    return memory[side.width :][: count * pitch].reshape(count, pitch)[:, :length]


@pytest.mark.parametrize("case", CASES)
def test_a_shifted_operand_arrives_whole(case, tmp_path):
    gemm, random = Plan(parse(case)[0], ARCHS["sm_90"], CASES[case]).main, np.random.default_rng(0)
    assert (gemm.fault(), gemm.a.shifted, gemm.b.shifted) == (None, True, True)
    library = compiled_for_host(gemm, "copy_loader.cuh", "host_loader.cpp", tmp_path, COPIES)
    for side in (gemm.x, gemm.y):
        lines = random_lines(side, random)
        tokens = random.integers(0, len(lines), side.block, np.uint32)
        extent = len(lines) if side.k_major else side.operand.length
        for first in range(0, extent, side.block):
            wanted = tiles_of(lines[np.resize(tokens, extent)] if side.gathered else lines, side, first)
            np.testing.assert_array_equal(loaded(library, gemm, side, lines, first, tokens), wanted)


def test_rows_aligned_to_two_bytes_are_copied_asynchronously():
    kernel = draft(parse("35x8457x4096 b_layout=row")[0], ARCHS["sm_90"])
    code = sass(kernel.cubin, "-fun", "gemm")
    assert [launch.function for launch in kernel.manifest.paths[0].launches] == ["gemm", "reduce"]
    assert ("LDG.E.U16" in code, kernel.manifest.resources.spilled_bytes) == (False, 0)

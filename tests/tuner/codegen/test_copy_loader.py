"""The kernels' own loader runs on the CPU, for operands that are too poorly aligned for cp.async."""

import ctypes
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from cases import parse
from host_cuda import compiled_for_host
from machine_code import sass
from numpy.lib.array_utils import byte_bounds

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.space.draft import draft

HALF = Schedule("mma_m16n8k16_f16_f16_f32", 64, 128, 64, 32, 64, 3, 1, 1, 1)
NARROW = replace(HALF, block_n=16, block_k=32, warp_m=32, warp_n=16)
CASES = {
    "70x129x128 b_layout=row lda=129 batch=2": HALF,  # a word of the tile before the last passes the end too
    "65x1x35 a_layout=col b_layout=row": replace(HALF, block_n=8, block_k=32, warp_m=16, warp_n=8),
    "33x67x256 dtype=s8 lda=257 ldb=259": Schedule(
        "wmma_m16n16k16_s8_s8_s32", 32, 32, 128, 16, 16, 3, 1, 1, 1, padding=16
    ),
    "40x24x131 groups=2 top_k=2 gate=halves activation=silu": HALF,
    "3x64x3 widths=16,32,16": NARROW,
    "5x24x67 widths=24,24 gate=halves activation=silu": replace(NARROW, block_n=32, warp_n=32),
}
COPIES = {
    r'(?s)asm volatile\("cp\.async\.c[ag].*?"memory"\);': "start_copy(to, from, WIDTH, bytes);",
    r'(?s)asm volatile\(\s*"[^"]*@p cp\.async.*?"memory"\);': "if (wanted) start_copy(to, from, 16, 16);",
    r"\bfrom\[i\]": "read_byte(from + i)",
    r"// async_copy\.cuh": "void start_copy(u32, const char *, u32, u32); char read_byte(const char *);",
}


def random_matrices(workload, side, offset, random):
    """Those of a batch, of groups or of projections, as lines of bytes. No zeros lie in or around them."""
    operand, count = side.operand, workload.batch * (workload.groups if side.operand.name == "b" else 1)
    heights = [len(columns) for columns in workload.projections] if side.separate else [operand.lines] * count
    pitch, length = operand.ld * side.bits // 8, operand.length * side.bits // 8
    stride = max(heights) * pitch + 38
    memory = random.integers(1, 256, 32 + len(heights) * stride, np.uint8)
    memory = memory[16 - memory.ctypes.data % 16 + offset :]
    return [memory[i * stride :][: lines * pitch].reshape(lines, pitch)[:, :length] for i, lines in enumerate(heights)]


def rows_of_tile(side, first, extent, tokens):
    """Which of the operand's rows each of a tile's is, or -1 past the end."""
    rows = first + np.arange(side.block)
    if side.gate_run > 1:
        in_half, up = rows // (2 * side.gate_run) * side.gate_run + rows % side.gate_run, rows // side.gate_run % 2
        return np.where(in_half < extent // 2, in_half + up * extent // 2, -1)
    return np.where(rows < extent, tokens.astype(int) if side.gathered else rows, -1)


def loaded(library, gemm, side, matrices, tokens, batch, first, first_step):
    """As the kernel leaves it in shared memory, by row and by K."""
    tiles = np.empty((gemm.steps, side.lines, side.line_bytes), np.uint8)
    bounds = [bound for matrix in [*matrices, *matrices[:1] * 2][:3] for bound in byte_bounds(matrix)]
    m = len(matrices[0]) * gemm.role.top_k if side.gathered else gemm.workload.m
    place = side.operand.ld * side.bits // 8, m, batch, first, side.extent, first_step
    job = (ctypes.c_int64 * 15)(*bounds, *place, tokens.ctypes.data, tiles.ctypes.data)
    library.load_on_host(job, side is gemm.x)
    assert job[-1] == 0, "a copy was misaligned, or touched a byte outside the operand"
    tiles = tiles[first_step:].view(f"u{side.bits // 8}")
    return np.hstack(tiles) if side.k_major else np.vstack(tiles).T


@pytest.mark.parametrize("case", CASES)
def test_a_shifted_operand_arrives_whole_and_nothing_around_it_is_touched(case, tmp_path):
    gemm, random = Plan(parse(case)[0], ARCHS["sm_90"], CASES[case]).main, np.random.default_rng(0)
    assert (gemm.fault(), gemm.a.shifted, gemm.b.shifted) == (None, True, True)
    library = compiled_for_host(gemm, "copy_loader.cuh", "host_loader.cpp", tmp_path, COPIES)
    for side, (offset, first_step) in product((gemm.x, gemm.y), [(2, 0), (8, gemm.steps - 1), (14, 0)]):
        matrices = random_matrices(gemm.workload, side, offset + (side.bits == 8), random)
        tokens = np.resize(np.uint32([len(matrices[0]) - 1, 0, *random.permutation(len(matrices[0]))]), side.block)
        batch = 0 if side.separate else len(matrices) - 1
        whole = (np.vstack(matrices) if side.separate else matrices[batch].copy()).view(f"u{side.bits // 8}")
        whole = np.pad(whole if side.k_major else whole.T, ((0, 0), (0, -gemm.workload.k % gemm.schedule.block_k)))
        for first in range(0, side.extent, side.block):
            rows = rows_of_tile(side, first, side.extent, tokens)
            found = loaded(library, gemm, side, matrices, tokens, batch, first, first_step)
            np.testing.assert_array_equal(
                found[rows >= 0], whole[rows[rows >= 0], first_step * gemm.schedule.block_k :]
            )


def test_rows_aligned_to_two_bytes_are_copied_asynchronously():
    kernel = draft(parse("35x8457x4096 b_layout=row")[0], ARCHS["sm_90"])
    code = sass(kernel.cubin, "-fun", "gemm")
    assert [launch.function for launch in kernel.manifest.paths[0].launches] == ["gemm", "reduce"]
    assert ("LDG.E.U16" in code, kernel.manifest.resources.spilled_bytes) == (False, 0)

"""The portable kernel template, `kernels/gemm_warp.cuh`: for mma, mma.sp, wmma, dp4a and fma, on every architecture."""

from collections.abc import Iterator
from functools import cached_property
from itertools import product
from math import gcd
from typing import Literal

from gemmsmith.intrins.catalogue import accumulator_move, fragment_load, matrix_move
from gemmsmith.intrins.dtype import FP8_TYPES
from gemmsmith.intrins.intrinsic import Intrinsic, Multiply
from gemmsmith.tuner.codegen import rates
from gemmsmith.tuner.codegen.constants import Constants
from gemmsmith.tuner.codegen.outline import Outliner
from gemmsmith.tuner.codegen.rows import Crew
from gemmsmith.tuner.codegen.side import SWIZZLE_BYTES, Panels, Side, in_halves, must_repack, stored_bits
from gemmsmith.tuner.codegen.template import Change, KernelTemplate
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.workload.operand import ceil_div

# The block's tile and each warp's, along X and Y.
TILES = [(256, 128, 64, 64), (128, 256, 64, 64), (128, 128, 64, 64), (128, 128, 64, 32), (128, 128, 32, 64)]
TILES += [(128, 64, 64, 32), (64, 128, 32, 64), (128, 64, 32, 32), (64, 64, 32, 32), (128, 64, 16, 64)]
TILES += [(128, 32, 32, 32), (64, 32, 16, 32), (32, 64, 16, 32), (128, 16, 32, 16), (64, 16, 16, 16)]
TILES += [(64, 8, 16, 8), (128, 8, 32, 8), (16, 128, 16, 32), (8, 128, 8, 32), (32, 32, 16, 16)]
# For an epilogue whose blocks of columns few of those hold, where shared memory is scarce.
WIDE_TILES = [(32, 256, 32, 32), (16, 256, 16, 32), (256, 32, 32, 32), (256, 8, 64, 8), (32, 128, 16, 32)]
MOST_STAGES = 6

# Registers besides sums and fragments, read from ptxas's reports.
OTHER_REGISTERS = 56
OTHER_REGISTERS_WITH_NARROW_COPIES = 96

# Fitted, in cycles.
STAGING_CYCLES = 60  # for each 128 bytes of a row of D
ASYNC_COPY_CYCLES, PLAIN_COPY_CYCLES = 2, 3  # for a warp to issue one
IDLE_SCHEDULERS = 3  # the penalty, as a share, for fewer warps than a multiprocessor has schedulers


class Warp(KernelTemplate):
    FILE = "gemm_warp.cuh"
    TILE_ALIGNMENT = 128
    WARP_NOUN = "warp"
    BLOCK_BARRIER_CYCLES = 40  # in each step; fitted

    # The schedules that it allows.

    @staticmethod
    def runs(multiply: Multiply) -> bool:
        return multiply.threads <= 32

    @staticmethod
    def depths(multiply: Multiply) -> list[int]:
        row = SWIZZLE_BYTES * 8 // multiply.bits
        if multiply.threads == 1:
            return [row // 2, row]  # a step is unrolled, and more would overflow the instruction cache
        return [row, row // 2, 2 * row]

    @staticmethod
    def outlines(outliner: Outliner) -> Iterator[Schedule]:
        (extent_x, extent_y), multiply = outliner.extents, outliner.multiply
        padding = 16 if multiply.family == "wmma" else 32 if multiply.bits == 64 and multiply.threads > 1 else 0
        wide = outliner.workload.epilogue_graph.widest_block > 32
        for block_x, block_y, warp_x, warp_y in TILES + WIDE_TILES * wide:
            if block_x >= 2 * max(64, extent_x) or block_y >= 2 * max(64, extent_y):
                continue
            tiles = outliner.tiles(block_x, block_y)
            factors = _offset_factors(outliner, "a"), _offset_factors(outliner, "b")
            for a, b, slices in product(*factors, outliner.slices(tiles, (1, 2, 4))):
                yield outliner.schedule(
                    (block_x, block_y),
                    (warp_x, warp_y),
                    a_offset_factor=a,
                    b_offset_factor=b,
                    slices_k=slices,
                    padding=padding,
                )

    def changes(self) -> Iterator[Change]:
        s = self.schedule
        if min(self.a.width, self.b.width) == 16 and not self.x.packing:
            yield {"a_offset_factor": s.a_offset_factor // 2, "b_offset_factor": s.b_offset_factor // 2}
        if self.multiply.family == "mma" and self.multiply.bits < 64:
            yield {"matrices": 2}

    def useful_stages(self, rounds: int, resident: int) -> range:
        steps = ceil_div(self.steps, self.schedule.slices_k)
        most = min(MOST_STAGES, max(2, steps + 1)) if self._asynchronous else 2
        return range(2 if resident == 1 else min(3, most), most + 1)

    def _own_fault(self) -> str | None:
        if self.schedule.elastic:
            return "only wgmma has widths for elastic tiles"
        if self.b.separate and not self.b.gate_run and not self.tiles_in_one_projection:
            return "a tile would span two projections' weights"
        lone = self.multiply.bits == 64 and (self.x.warp, self.y.warp) == self.multiply.shape[:2]
        if lone and self.workload.sums_in_one_order:
            return "a warp with one f64 fragment adds in an order of its own"  # see ADDS_SEPARATELY
        spans = [side.line_bytes // side.copy_bytes for side in (self.x, self.y) if not side.packing]
        return "a row needs more copies than there are threads" if max(spans) > self.threads else None

    # Their resources.

    @property
    def threads(self) -> int:
        return self.team * 32

    @cached_property
    def registers(self) -> int:
        multiply = self.multiply
        if multiply.threads == 1:
            fragments = self.x.warp + self.y.warp // 2
        else:
            m, n, _ = multiply.shape
            repeats = 2 if multiply.family == "wmma" and multiply.a == "f16" else 1  # ptxas drops the copies
            fragments = self.x.warp // m * (multiply.registers("a") + multiply.sparse)
            fragments = (fragments + self.y.warp // n * multiply.registers("b")) * self.sum_bytes // 4 // repeats
            fragments *= 2 if multiply.a in FP8_TYPES else 1  # promoted, and on Hopper widened to f16 as well
        return (
            self.sum_registers
            + (4 * fragments // 3 if multiply.sparse else 2 * fragments)
            + self._other_registers
            + self._scale_registers
        )

    @property
    def _other_registers(self) -> int:
        narrow = min(self.x.width, self.y.width) < 16 or self.arch.number < 80
        return OTHER_REGISTERS_WITH_NARROW_COPIES if narrow else OTHER_REGISTERS

    @property
    def _scale_registers(self) -> int:
        """For each eight rows of A, and for B: two windows of block scales, and those in use."""
        if self.workload.scale != "block":
            return 0
        return self.a.warp // 8 * (6 if self.schedule.swap else 3) * self.workload.scales_a + 4

    def own_shared_bytes(self, stages: int) -> int:
        return self._buffer_bytes(stages) + 4 * self.a.block * self.a.gathered  # the token of each row

    def _buffer_bytes(self, stages: int) -> int:
        """The sums go out over the ring, once it is spent."""
        return max(stages * self.stage_bytes, self._staging_bytes)

    @property
    def _staging_bytes(self) -> int:
        height = self.x.warp if self.rows else max(4, self.multiply.shape.m)
        return self.team * height * self._strip_stride * self.sum_bytes

    def _crew(self) -> Crew:
        return Crew(self.threads, lines=self.schedule.block_m, staged=self.schedule.block_m)

    @property
    def _strip_stride(self) -> int:
        """Elements in each row of the sums that a warp stages: padded against bank conflicts."""
        return self.y.warp + 8

    @property
    def _asynchronous(self) -> bool:
        """Whether copies can run ahead of the multiplies. cp.async needs 4 bytes, and sm_80."""
        return min(self.x.copy_bytes, self.y.copy_bytes) >= 4 and self.arch.number >= 80

    @property
    def _copy_parts(self) -> int:
        """A step's copies go out between the first half of its multiplies, unless the step itself waits for them."""
        spread = self._asynchronous and self.schedule.stages > 2 and self.multiply.threads > 1
        return max(1, self.schedule.block_k // self.multiply.shape.k // 2) if spread else 1

    def _panels(self, name: str, lines: int, line_bytes: int, k_major: bool) -> Panels:
        s, multiply = self.schedule, self.multiply
        along = multiply.shape.k if k_major else multiply.shape[int((name == "b") != s.swap)]
        if multiply.family == "wmma" and along * multiply.bits == 128:
            # A panel for each fragment keeps wmma's pointers 32-byte aligned.
            return Panels(width=16, line_stride=16, stride=lines * 16 + 32)
        width = line_bytes if s.padding else min(line_bytes, SWIZZLE_BYTES)
        return Panels(width=width, line_stride=width + s.padding, stride=lines * (width + s.padding))

    def _long_run(self) -> int:
        """Half of the strip that a warp stages."""
        return (self.multiply.shape.m if self.schedule.swap else self.schedule.warp_n) // 2

    # Their cost.

    def step_cycles(self, together: int) -> float:
        x, y, depth, warps = self.x, self.y, self.schedule.block_k, self.team * together
        arithmetic = x.block * y.block * depth / self._multiplies_per_cycle
        fetched = self.team * (x.warp + y.warp) * depth * self.multiply.bits / 8
        fetched *= 4 if self.multiply.threads == 1 else 1  # lanes read the same rows, not a fragment between them
        fetched *= (1 + 1 / self.schedule.matrices) / (1 + 1 / 4)  # an ldmatrix costs as much as one more matrix
        memory = (fetched + x.tile_bytes + y.tile_bytes) / rates.SHARED_BYTES_PER_CYCLE + self._copy_cycles
        idle = 1 + 1 / warps + IDLE_SCHEDULERS * (warps < 4)
        busy = rates.bound_by(arithmetic, memory, self._dequantising_cycles, sharpness=3)
        return busy * idle + self.BLOCK_BARRIER_CYCLES / together

    @property
    def _copy_cycles(self) -> float:
        """To issue a step's copies."""
        return _cycles_to_copy(self.x) + _cycles_to_copy(self.y)

    @property
    def _multiplies_per_cycle(self) -> float:
        multiply, (m, _, k) = self.multiply, self.multiply.shape
        if multiply.threads == 1:
            return rates.F32_PER_CYCLE if multiply.a == "f32" else rates.WIDE_INSTRUCTIONS_PER_CYCLE * k
        if multiply.bits == 64:
            return rates.F64_MMA_PER_CYCLE if m == 16 else rates.WIDE_INSTRUCTIONS_PER_CYCLE
        if multiply.bits == 4 and self.arch.number >= 90:
            return rates.EMULATED_4_BIT_PER_CYCLE
        full = min(1, k * multiply.bits / (512 if multiply.sparse else 256) * m / 16)  # of the largest shape
        rate = rates.MMA_BITS_PER_CYCLE / multiply.bits * (rates.MMA_SPARSE_GAIN if multiply.sparse else 1)
        return rate * (1 + 2 * full) / 3 * (rates.WMMA_SHARE if multiply.family == "wmma" else 1)

    @property
    def stages_in_flight(self) -> float:
        return self.schedule.stages - 1 if self._asynchronous else 0.5

    @property
    def handover_cycles(self) -> float:
        """The sums are staged, and a lone block's successor starts with an empty ring."""
        refill = rates.LATENCY_US * rates.CYCLES_PER_US if self.resident == 1 else 0
        chunk = min(self.y.block, SWIZZLE_BYTES // self.out_bytes)
        return refill + STAGING_CYCLES * self.y.block // chunk

    # Their source.

    @property
    def generated_files(self) -> dict[str, str]:
        core = "thread" if self.multiply.threads == 1 else self.multiply.family.removesuffix("_sp")
        return {
            "generated_core.cuh": f'#include "core_{core}.cuh"\n',
            "generated_warp_store.cuh": f'#include "store_warp{"_rows" if self.rows else ""}.cuh"\n',
        }

    @cached_property
    def intrinsics(self) -> dict[str, Intrinsic]:
        multiply = self.multiply
        used: dict[str, Intrinsic] = {"Multiply": multiply}
        if multiply.threads == 1:
            return used
        used |= {"Fill": accumulator_move(multiply, "fill"), "StoreAccumulators": accumulator_move(multiply, "store")}
        roles: tuple[tuple[str, Literal["a", "b"], Side], ...] = (("LoadX", "a", self.x), ("LoadY", "b", self.y))
        for (alias, role, side), rows in zip(roles, multiply.shape, strict=False):
            if multiply.family == "wmma":
                used[alias] = fragment_load(multiply, role, k_major=side.k_major)
            elif multiply.bits < 64 and not side.quantised:
                count = min(self.schedule.matrices, side.warp // rows * multiply.registers(role))
                used[alias] = matrix_move("ldmatrix", count, transposed=not side.k_major)
        return used

    @property
    def loading(self) -> str:
        return f"Copies of {self.a.copy_bytes} bytes of A and {self.b.copy_bytes} of B fill"

    def constants(self) -> Constants:
        return {
            "ASYNCHRONOUS": self._asynchronous,
            "Staged": "f16" if self.multiply.d == "f16" else "Accumulator",
            "ROW_STEP": 0,
            "TMA_PRODUCER": self.schedule.tma_producer,
            "COPY_PARTS": self._copy_parts,
            "STRIP_STRIDE": self._strip_stride,
            "STAGING_OFFSET": 0,
            "TOKENS_OFFSET": self._buffer_bytes(self.schedule.stages),
        }

    def side_constants(self, side: Side) -> Constants:
        if side.packing:
            return {"SLIDES": False}
        fixed_pitch = not side.repacked and not side.operand.ld_follows_m
        return {
            "SLIDES": False,
            "WIDTH": side.copy_bytes,
            "SHIFTED": side.shifted,
            "PITCH": side.operand.ld * side.operand.bits // 8 if fixed_pitch else 0,  # 0: given at run time
            "LINE_BYTES": side.line_bytes,
            "SWIZZLED": not self.schedule.padding,
            "PANEL": side.panels.width,
            "LINE_STRIDE": side.panels.line_stride,
            "PANEL_STRIDE": side.panels.stride,
        }


def _cycles_to_copy(side: Side) -> float:
    """A tile. Shifting reads it twice from shared memory, and writes it again."""
    copy_cycles = ASYNC_COPY_CYCLES if side.copy_bytes >= 4 else PLAIN_COPY_CYCLES
    shifting = side.shifted * 3 * side.tile_bytes / rates.SHARED_BYTES_PER_CYCLE
    return side.tile_bytes / side.copy_bytes / 32 * copy_cycles + shifting


def _offset_factors(outliner: Outliner, name: Literal["a", "b"]) -> set[int]:
    """Copies of 16 bytes, after repacking if need be; or as wide as the operand allows where it lies."""
    w, bits = outliner.workload, stored_bits(outliner.workload, name, outliner.multiply)
    if name == w.packed_operand or must_repack(w.gemms[0].operand(name), bits) or w.k == 0:
        return {128 // bits}
    widest = gcd(128 // bits, w.n) if name == "b" and in_halves(w) and w.b_layout == "row" else 128 // bits
    return {widest, gcd(widest, *(gemm.operand(name).aligned_bytes * 8 // bits for gemm in w.gemms))}

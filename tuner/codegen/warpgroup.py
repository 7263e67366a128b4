"""Hopper's kernel template, `kernels/gemm_warpgroup.cuh`: TMA feeds warpgroups that run wgmma."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from math import gcd
from typing import Literal

from gemmsmith.intrins.catalogue import MULTIPLY, matrix_move
from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.intrins.intrinsic import Intrinsic, Multiply
from gemmsmith.intrins.ptx import Form
from gemmsmith.tuner.codegen import rates
from gemmsmith.tuner.codegen.constants import Constants
from gemmsmith.tuner.codegen.elastic import Cut, Elastic, heights_of
from gemmsmith.tuner.codegen.matrix import MatrixFormulas
from gemmsmith.tuner.codegen.outline import extents_of
from gemmsmith.tuner.codegen.rows import Crew
from gemmsmith.tuner.codegen.side import SWIZZLE_BYTES, Panels, Side, in_halves
from gemmsmith.tuner.codegen.staged_scales import BOX_ALIGNMENT, StagedScales
from gemmsmith.tuner.codegen.target import MAX_CLUSTER, even_share
from gemmsmith.tuner.codegen.template import Change, KernelTemplate, Role
from gemmsmith.tuner.codegen.tma import for_projections, tensor_map
from gemmsmith.tuner.codegen.warpgroup_outlines import outlines
from gemmsmith.tuner.codegen.warpgroup_store import Staging, best_store, boxes_fit_outputs
from gemmsmith.tuner.manifest.format import TensorMap
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.workload.fields import MAX_PROJECTIONS, SCALE_BLOCK, SCALE_WINDOW, Workload
from gemmsmith.tuner.workload.operand import ceil_div, round_up
from gemmsmith.tuner.workload.routing import expected_tiles

MOST_STAGES = 16
NOTE_BYTES = 16  # beside each stage, where the producer says which tile starts there
ROOMY_REGISTERS = 160  # of sums and fragments, that leave room for all else

# What setmaxnreg gives the producer and each consumer, by the number of consumers. The first that suffices is taken.
REBALANCED = {2: [(40, 232), (24, 240)], 3: [(32, 160)], 4: [(24, 112)]}
REBALANCED_TO_GATHER = {2: [(72, 216)], 3: [(56, 152)]}

# Fitted.
BATCH_WAIT_CYCLES = 100  # from a batch's last instruction to the next one's first
SWAPPED_SCALES = 6  # times the additions, where every other sum has a block scale of its own
LONE_GROUP = 1.02  # times the cycles, with no other group to fill the gaps between steps


class Warpgroup(KernelTemplate):
    FILE = "gemm_warpgroup.cuh"
    TILE_ALIGNMENT = 1024  # a swizzled tile's pattern starts at such an address
    WARP_NOUN = "warpgroup"

    # The schedules that it allows.

    @staticmethod
    def runs(multiply: Multiply) -> bool:
        return multiply.threads == 128

    @staticmethod
    def why_not(workload: Workload) -> str | None:
        w = workload
        dense: tuple[Literal["a", "b"], ...] = ("a",) if w.packed_operand else ("a", "b")
        if w.k == 0:
            return "TMA cannot address an operand with K = 0"
        if w.groups > 1 and any(gemm.operand(name).aligned_bytes < 16 for gemm in w.gemms for name in dense):
            return "groups are read where they lie, and TMA needs every row aligned to 16 bytes"
        if w.separate_weights and w.operand("b").aligned_bytes < 16:
            return "projections are read where they lie, and TMA needs every row aligned to 16 bytes"
        if in_halves(w) and w.b_layout == "row" and w.operand("b").bits == 16 and w.n % 8:
            return "TMA needs the up half of a row-major B aligned to 16 bytes"
        return None

    @staticmethod
    def worth_trying(multiply: Multiply, workload: Workload) -> bool:
        """Of wgmma's 32 widths: round ones, and those that just cover M or N in a tile or two."""
        width, extents = multiply.shape.n, extents_of(workload)
        snug = any(0 <= width - ceil_div(extent, parts) < 8 for extent in extents for parts in (1, 2))
        return snug or (width % 16 == 0 and width < 2 * max(extents))

    @staticmethod
    def depths(multiply: Multiply) -> list[int]:
        return [rows * SWIZZLE_BYTES * 8 // multiply.bits for rows in (1, 2, 4, 8)]

    outlines = staticmethod(outlines)

    @staticmethod
    def adapted(schedule: Schedule, gemm: Workload, role: Role) -> Schedule:
        """The first GEMM stores as its gate allows, and has no multicast, which gathered rows cannot take."""
        if not role.gathers:
            return schedule
        store = "direct" if schedule.store == "direct" and not gemm.epilogue_graph.by_rows else best_store(gemm)
        return replace(schedule, store=store, cluster_m=1, cluster_n=1)

    def changes(self) -> Iterator[Change]:
        s, holds = self.schedule, self.staging.holds_whole_tile
        if s.stream_b or self.grouped:
            yield {"stream_b": not s.stream_b}
        if self.x.block == 128 and not s.pingpong:
            yield {"warp_n" if s.swap else "warp_m": 128}
        if s.store != "direct" and not self.rows and min(s.block_m, s.block_n) <= 32:
            yield {"store": "direct"}
        if not (self.grouped or holds(s.stages)) and holds(max(3, s.stages - 1)):
            yield {"stages": s.stages - 1}

    def useful_stages(self, rounds: int, resident: int) -> range:
        s = self.schedule
        steps = ceil_div(self.steps, s.split_k * s.slices_k) * (rounds if s.split_k == 1 else 1)
        most = min(MOST_STAGES, max(2, steps))
        return range(min(3, most), most + 1)

    @property
    def mostly_empty(self) -> bool:
        """Whether a narrower wgmma, or the other way round, would do the same work."""
        x, y = self.x, self.y
        return y.block - (8 if y.block <= 32 else 16) >= y.extent or (
            x.extent <= 32 < y.extent and not (x.packing or x.widened)
        )

    def _own_fault(self) -> str | None:
        s = self.schedule
        if (s.pingpong and not s.blocks) or (s.split_k > 1 and s.blocks):
            return "ping-pong needs a persistent grid, and a split K cannot have one"
        if self.grouped and not s.blocks:
            return "groups need a persistent grid"
        if s.elastic and (fault := self._elastic_fault()):
            return fault
        if self.rows and s.store != "staged":
            return "an epilogue that goes by rows is staged"
        if self.b.gate_run == 1 and s.store != "direct" and not self.rows:
            return "an interleaved gate is stored from registers"
        if self.b.gate_run > 1 and (s.warp_n != 128 if s.swap else self.b.gate_run % (8 if self.b.k_major else 64)):
            return "a run of a gate is no whole block of rows, fragment or panel"
        if s.store == "tma" and not boxes_fit_outputs(self.workload):
            return "a box of TMA would span two projections' outputs"
        if self._wide and not self.two_batches:
            return "only the largest tile of promoted FP8 can be wider than its instruction"
        if self.cluster > MAX_CLUSTER:
            return "the cluster is too large"
        if self.multiply.registers("d") + 32 > even_share(self.threads):
            return "one instruction needs more registers than a thread has before setmaxnreg, which ptxas refuses"
        for side in (self.x, self.y):
            if side.lines % (8 * self._copies(side) * self._boxes(side)) or side.lines > 256 * self._copies(side):
                return "a block's part of a tile is no TMA box of whole swizzle patterns"
        return None

    def _elastic_fault(self) -> str | None:
        s = self.schedule
        if self.grouped or self.workload.batch * s.slices_k > 1:
            return "elastic tiles divide only one matrix"
        if not (s.swap and s.blocks and self.a.k_major and s.cluster_n == 1):
            return "elastic tiles need a persistent grid, and each block's own rows of A as the instruction's width"
        return "an elastic tile is no whole number of steps" if self.a.block % self._elastic_box else None

    # Their resources.

    @property
    def consumers(self) -> int:
        return 2 if self.schedule.pingpong else self.team

    @property
    def threads(self) -> int:
        return self.consumers * 128 + (128 if self.granted_registers else self._producers)  # as setmaxnreg needs

    @cached_property
    def scales(self) -> StagedScales:
        return StagedScales(self)

    @cached_property
    def staging(self) -> Staging:
        return Staging(self, self.consumers, self.scales)

    @property
    def quantises_output(self) -> bool:
        return self.staging.quantises

    @property
    def _producers(self) -> int:
        """Threads: a group that gathers; or a warp for TMA, and those that copy block scales."""
        return 128 if self.role.gathers else 32 + self.scales.copiers

    @cached_property
    def registers(self) -> int:
        w, operands = self.workload, self.multiply.registers("d") * self.promote + self.scales.registers
        if w.w4a8:
            operands += self._batch_k // 8
        elif self.x.packing or self.x.widened:
            slices = self.x.warp // 64 * self._batch_k // self.multiply.shape.k * (1 + self._overlapped)
            operands += slices * (4 if self.x.quantised else 1) + 16
        if self.rows:
            return self.sum_registers + max(operands, self.rows.registers) + 40
        fused = w.bias or w.add_c or w.scale == "row" or w.applies_a_function or w.gate != "none"
        return self.sum_registers + max(operands, 32 if fused else 0) + self._other_registers

    @property
    def _other_registers(self) -> int:
        """For addresses and counters. The plainest loops need fewer, which matters where producers gather."""
        s = self.schedule
        if s.store != "tma":
            return 40
        if self.role.gathers and not (self._wide or self.x.quantised):
            if not self.promote:
                return 24
            if self.workload.scale == "block" and not s.swap and self.x.warp == 64:
                return 18
        return 32

    @cached_property
    def _rebalanced(self) -> tuple[int, int]:
        """Zeros where an even share will do."""
        if self.registers <= even_share(self.consumers * 128 + self._producers):
            return 0, 0
        tight = self.role.gathers and not self._wide  # a wide tile has few rows to gather
        choices = (REBALANCED_TO_GATHER if tight else REBALANCED).get(self.consumers, [(0, 0)])
        return next((choice for choice in choices if self.registers <= choice[1]), choices[-1])

    @property
    def granted_registers(self) -> int:
        return self._rebalanced[1]

    @property
    def _wide(self) -> bool:
        return self.y.warp > self.multiply.shape.n

    @property
    def two_batches(self) -> bool:
        """Whether its tile is one of those that kernels/core_fp8.cuh describes."""
        s, x = self.schedule, self.x
        shaped = (self.multiply.shape.n, self.sum_registers, s.block_k) == (128, 128, 128)
        return self.promote and shaped and not (s.swap or x.packing) and s.split_k * s.slices_k == 1

    @property
    def _roomy(self) -> bool:
        """Whether registers can hold dequantised weights for 128 of K."""
        return self.sum_registers + self.x.warp // 2 <= ROOMY_REGISTERS

    @property
    def _overlapped(self) -> bool:
        """Whether a batch of instructions may still run while the next is issued."""
        if self.x.quantised:  # wide instructions last long enough for the other groups to dequantise meanwhile
            return self._roomy and self.y.block <= 64 and not self.promote
        return not (self.promote or self.x.packing)

    @property
    def _batch_k(self) -> int:
        """How much of K is issued at once. Long batches of weights have been measured only for dense integers."""
        if self.workload.w4a8 and self.x.packing:
            return self.x.packing.group
        if self.promote or not self.x.quantised:
            return 128 if self.promote else self.schedule.block_k
        measured = DTYPES[self.workload.b_dtype].integer and not self.grouped
        return 128 if measured and self._roomy and not self._overlapped else 64

    @property
    def _unrolled_steps(self) -> int:
        """Unrolling costs time to compile, so it is kept to the large tiles that it was measured to help."""
        if self.two_batches:
            return SCALE_WINDOW
        if self.sum_registers < 96 or self.grouped or self.schedule.block_k > SCALE_BLOCK:
            return 1
        if self.workload.scale == "block" and not self.schedule.swap:
            return 4
        return 2 if self.workload.w4a8 else 1

    def own_shared_bytes(self, stages: int) -> int:
        barriers = 8 * (2 * stages + 4 * self.consumers)
        return self._notes_offset(stages) + NOTE_BYTES * stages + barriers

    def _scales_offset(self, stages: int) -> int:
        return round_up(self.staging.bytes_with_ring(stages), BOX_ALIGNMENT)

    def _notes_offset(self, stages: int) -> int:
        return self._scales_offset(stages) + self.scales.shared_bytes(stages)

    def _crew(self) -> Crew:
        return self.staging.crew()

    def _panels(self, name: str, lines: int, line_bytes: int, k_major: bool) -> Panels:
        return Panels(width=SWIZZLE_BYTES, line_stride=SWIZZLE_BYTES, stride=lines * SWIZZLE_BYTES)

    def _long_run(self) -> int:
        """Half of a warpgroup's tile."""
        return self.schedule.warp_n // 2

    def _copies(self, side: Side) -> int:
        """The blocks that need each of its tiles."""
        return (self.y if side is self.x else self.x).cluster

    def _trims(self, side: Side) -> bool:
        """Whether boxes past a ragged tile's end are left out."""
        return self.ragged and side is self.a and self._copies(side) == 1

    def _boxes(self, side: Side) -> int:
        """That make up one block's part of a panel."""
        if self._trims(side) and self.schedule.elastic:
            return side.block // self._elastic_box
        if self._trims(side):
            return next(parts for parts in (4, 3, 2, 1) if side.block % (parts * self._grain) == 0)
        lines = side.lines // self._copies(side)
        if side.gate_run > 1 and side.k_major:
            return max(1, lines // side.gate_run)
        return lines // gcd(lines, self.width_divisor) if side.separate else 1

    @property
    def _row_step(self) -> int:
        """Between the heights that ragged tiles can have. Each is a main loop more, so long loops have fewer."""
        if not self.schedule.swap:
            return 64
        if self.schedule.elastic and not (self.promote or self.x.quantised):
            return 16 if DTYPES[self.multiply.a].integer else 8  # as the widths of wgmma go
        return round_up(self.a.block // (4 if self.promote or self.x.quantised else 8), 16 if self.a.block > 32 else 8)

    @property
    def _elastic_box(self) -> int:
        """The rows of A that TMA brings at once, or leaves out."""
        return max(16, self._row_step)

    @cached_property
    def _heights(self) -> tuple[int, ...]:
        """The rows of A that each main loop takes."""
        if not (self.ragged and self.schedule.swap):
            return (self.a.block,)
        return heights_of(self.a.block, self._row_step, coarse_below_half=self.schedule.elastic)

    @cached_property
    def _widths(self) -> list[Multiply]:
        """The instruction, after its narrower siblings that a ragged tile may take."""
        name, widest = self.multiply.name, self.multiply.shape.n
        return [*(MULTIPLY[name.replace(f"n{widest}k", f"n{width}k")] for width in self._heights[:-1]), self.multiply]

    @property
    def least_rows(self) -> int:
        return self._row_step if self.schedule.elastic else self.a.block

    @property
    def edge_case_calls(self) -> list[tuple[int, int]]:
        return self._elastic.edge_case_calls() if self.schedule.elastic else []

    @property
    def _elastic(self) -> Elastic:
        wave = self.schedule.blocks // self.cluster
        return Elastic(self._row_step, self._heights, self.a.cluster, self.b.clusters, wave)

    @property
    def _grain(self) -> int:
        """The fewest rows of A that an instruction can take."""
        return 8 if self.schedule.swap else 64

    # Their cost.

    @cached_property
    def _cut(self) -> Cut:
        return self._elastic.cut(self.a.extent)

    @property
    def tiles(self) -> int:
        return self._cut.tiles * self.cluster if self.schedule.elastic else super().tiles

    @property
    def fill(self) -> float:
        if self.schedule.elastic:
            return self._cut.rows / self.a.block
        if not self.grouped:
            return 1
        w, rows = self.workload, self._row_step
        return min(1, rows * expected_tiles(w.m, w.groups, rows) / (self.a.clusters * self.a.cluster * self.a.block))

    def step_cycles(self, together: int) -> float:
        multiply, x, y, depth = self.multiply, self.x, self.y, self.schedule.block_k
        arithmetic = self.fill * x.block * y.block * depth * multiply.bits / rates.WGMMA_BITS_PER_CYCLE
        arithmetic /= rates.WGMMA_SPARSE_GAIN if multiply.sparse else 1
        x_reads = 2 if self._wide else 1  # once for each instruction across the tile
        reads = x_reads * x.tile_bytes + x.block // 64 * self.fill * y.block * depth * multiply.bits / 8
        reads /= rates.SHARED_BYTES_PER_CYCLE
        busy = rates.bound_by(arithmetic, reads, self._dequantising_cycles, sharpness=8)
        if self._overlapped and not self.x.quantised:
            return busy * (LONE_GROUP if self.team * together == 1 else 1)
        promoting = y.block * x.warp / 128 if self.promote else 0  # an addition for each of a thread's sums
        if self.workload.scale == "block" and self.workload.scales_a and self.schedule.swap:
            promoting *= SWAPPED_SCALES
        batches, exposed = depth / max(128, self._batch_k), 2 * self._dequantising_cycles / self.team
        if self.workload.w4a8:  # widening slows the other groups' instructions by about as long as it takes
            batches, exposed, busy = depth / self._batch_k, 0, max(arithmetic, reads) + self._dequantising_cycles
        stalls = batches * (BATCH_WAIT_CYCLES + promoting) + exposed
        return rates.bound_by(busy, (busy / self.team + stalls) / together, sharpness=4)

    @property
    def stages_in_flight(self) -> float:
        """A stage is released only once the next has been issued, unless each batch's sums are waited for."""
        return self.schedule.stages - (0.5 if self.promote else 1.5)

    @property
    def handover_cycles(self) -> float:
        return self.staging.cycles

    # Their source and launch.

    @property
    def generated_files(self) -> dict[str, str]:
        return {"generated_wgmma_store.cuh": f'#include "{self.staging.file}"\n'}

    @cached_property
    def intrinsics(self) -> dict[str, Intrinsic]:
        s = self.schedule
        used: dict[str, Intrinsic] = {"Multiply": self.multiply}
        used |= {f"Width{width.shape.n}": width for width in self._widths[:-1]}
        if s.store != "direct" and self.out_bytes == 2 and not self.rows:
            used["StoreMatrices"] = matrix_move("stmatrix", min(s.matrices, self.staging.chunk // 4), transposed=s.swap)
        return used

    @property
    def aliases(self) -> Constants:
        return super().aliases | {"Widths": f"Choices<{', '.join(width.name for width in self._widths)}>"}

    @property
    def form(self) -> Form:
        return Form(self.x.k_major, self.y.k_major, a_in_registers=self.x.quantised)

    @property
    def loading(self) -> str:
        return "TMA, and a warpgroup that gathers each row from its token, fill" if self.role.gathers else "TMA fills"

    def constants(self) -> Constants:
        s = self.schedule
        notes_offset = self._notes_offset(s.stages)
        return self.staging.constants() | {
            "CONSUMERS": self.consumers,
            "PINGPONG": s.pingpong,
            "PRODUCER_REGISTERS": self._rebalanced[0],
            "CONSUMER_REGISTERS": self._rebalanced[1],
            "BATCH_K": self._batch_k,
            "OVERLAPPED": self._overlapped,
            "TWO_BATCHES": self.two_batches,
            "UNROLLED_STEPS": self._unrolled_steps,
            "ROW_STEP": self._row_step if s.elastic or (self._widths[1:] and self._copies(self.b) == 1) else 0,
            "PERSISTENT": s.blocks > 0,
            "NOTES_TILES": s.blocks > 0 and not s.pingpong and s.slices_k == 1,
            "NOTES_OFFSET": notes_offset,
            "BARRIERS_OFFSET": notes_offset + NOTE_BYTES * s.stages,
        }

    def structs(self) -> dict[str, Constants]:
        return {"Scales": self.scales.constants(self._scales_offset(self.schedule.stages))}

    def side_constants(self, side: Side) -> Constants:
        # A last tile may overlap its neighbour if it keeps D's alignment, and if nothing that may be D is read.
        aligned = side is self.a or side.extent % self.schedule.d_offset_factor == 0
        plain = not (side.packing or side.gate_run or self.grouped or self.workload.add_c or self.rows)
        plain &= not self.schedule.elastic if side is self.a else self.workload.scale != "block"
        return {
            "SLIDES": side.k_major and aligned and plain,
            "BOXES": self._boxes(side),
            "TRIMMED": self._trims(side),
            "PITCH": side.operand.ld * side.bits // 8 if side.gathered else 0,
            "STREAMED": self.schedule.stream_b and side is self.b,
            "BATCHED": side.operand.distinct > 1,
        }

    def tensor_maps(
        self, x: MatrixFormulas, y: MatrixFormulas, d: MatrixFormulas, a_scale: MatrixFormulas
    ) -> tuple[TensorMap | None, ...]:
        """Those of X, Y, D and A's block scales; and with several projections, the others' B and then the others' D."""
        w, (a, b) = self.workload, (y, x) if self.schedule.swap else (x, y)
        b_maps, d_maps = [self._loading_map(self.b, b)], [self.staging.tensor_map(d)]
        if b_maps[0] and w.separate_weights:
            b_maps = for_projections(b_maps[0], w, "b")
        if d_maps[0] and w.separate_outputs:
            d_maps = for_projections(d_maps[0], w, "d")
        a_map, absent = self._loading_map(self.a, a), [None] * MAX_PROJECTIONS
        first = (b_maps[0], a_map, d_maps[0]) if self.schedule.swap else (a_map, b_maps[0], d_maps[0])
        others = (*(b_maps + absent)[1:MAX_PROJECTIONS], *(d_maps + absent)[1:MAX_PROJECTIONS])
        return (*first, self.scales.tensor_map(a_scale), *(others if w.widths else ()))

    def _loading_map(self, side: Side, matrix: MatrixFormulas) -> TensorMap | None:
        if side.packing or side.gathered:
            return None
        lines = side.lines // self._copies(side) // self._boxes(side)
        return tensor_map(matrix, side.operand, side.bits, SWIZZLE_BYTES, lines)

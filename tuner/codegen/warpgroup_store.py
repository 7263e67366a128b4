"""How the warpgroup kernel's sums pass through shared memory on their way to D: `kernels/store_wgmma*.cuh`."""

from typing import Literal

from gemmsmith.intrins.arch import KIB
from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.tuner.codegen.constants import Constants
from gemmsmith.tuner.codegen.matrix import MatrixFormulas
from gemmsmith.tuner.codegen.rows import MOST_AHEAD, Crew, power_of_two_from
from gemmsmith.tuner.codegen.side import SWIZZLE_BYTES, in_halves
from gemmsmith.tuner.codegen.staged_scales import StagedScales
from gemmsmith.tuner.codegen.template import GROUP_BYTES, KernelTemplate
from gemmsmith.tuner.codegen.tma import can_store, tensor_map
from gemmsmith.tuner.manifest.format import TensorMap
from gemmsmith.tuner.workload.fields import SCALE_BLOCK, Workload
from gemmsmith.tuner.workload.operand import ceil_div

FRAGMENT_BYTES = 512  # of one warp's sums, for 8 columns
STAGING_CYCLES = 60  # fitted: for each chunk of D


class Staging:
    def __init__(self, gemm: KernelTemplate, consumers: int, scales: StagedScales) -> None:
        self._gemm, self._schedule, self._consumers, self._scales = gemm, gemm.schedule, consumers, scales

    @property
    def quantises(self) -> bool:
        """Whether this is a layer's first GEMM, and a warp holds whole scaled blocks of the second's A."""
        gemm, s, w = self._gemm, self._schedule, self._gemm.workload
        if not (gemm.role.gathers and gemm.role.quantised_a and w.scale == "block" and s.store == "tma"):
            return False
        outputs = s.block_n // 2 if gemm.b.gate_run else s.block_n
        return not s.swap and (s.warp_m, outputs) == (64, SCALE_BLOCK) and w.n % SCALE_BLOCK == 0

    @property
    def file(self) -> str:
        return f"store_wgmma{'_rows' if self._gemm.rows else '_quantised' if self.quantises else ''}.cuh"

    @property
    def chunk(self) -> int:
        return self._chunk_with(self._schedule.stages)

    @property
    def cycles(self) -> float:
        """That pass between two tiles, besides the writing of D."""
        if self._schedule.store == "direct":
            return 0
        if self.holds_whole_tile(self._schedule.stages):
            return STAGING_CYCLES
        return STAGING_CYCLES * self._gemm.y.block // self.chunk * (self._gemm.x.warp // 64)

    def bytes_with_ring(self, stages: int) -> int:
        ring, staging = stages * self._gemm.stage_bytes, self._bytes(stages)
        return max(ring, staging) if self._over_ring else ring + staging

    def holds_whole_tile(self, stages: int) -> bool:
        """Whether a persistent block, alone on its multiprocessor, has room for all of a large tile of D."""
        gemm, s, two_chunks = self._gemm, self._schedule, self._consumers * 2 * 64 * SWIZZLE_BYTES
        if not s.blocks or s.store != "tma" or s.pingpong or stages * gemm.stage_bytes <= gemm.shared_limit(2):
            return False
        return two_chunks < self._whole_tile_bytes <= self._room(stages)

    def crew(self) -> Crew:
        """As kernels/store_wgmma_rows.cuh describes. The stride's padding is against bank conflicts."""
        gemm, s = self._gemm, self._schedule
        threads, lines = (gemm.team * 128, s.block_m) if s.swap or s.split_k > 1 else (32, s.warp_m // 4)
        lines = ceil_div(lines, s.split_k)
        staged = lines if s.split_k > 1 else min(lines, MOST_AHEAD * threads * 8 // power_of_two_from(s.block_n))
        early = not (gemm.promote or gemm.x.packing or gemm.x.widened or gemm.grouped)  # whose loops need no registers
        return Crew(threads, lines, staged, s.block_n + (4 if s.swap else 8), early)

    def constants(self) -> Constants:
        s, w = self._schedule, self._gemm.workload
        adds = w.bias or w.add_c or w.applies_a_function or w.gate != "none"
        return {
            "STORE": f"Store::{'quantised' if self.quantises else s.store}",
            "CHUNK": self.chunk,
            "STAGE_WHOLE_TILE": self.holds_whole_tile(s.stages),
            "STREAM_D": s.stream_d,
            "ALPHA_ONLY": not (adds or w.scale in ("tensor", "row") or DTYPES[w.a_dtype].integer),
            "STAGING_OFFSET": 0 if self._over_ring else s.stages * self._gemm.stage_bytes,
        }

    def tensor_map(self, d: MatrixFormulas) -> TensorMap | None:
        if self._schedule.store != "tma" or self.quantises:
            return None
        gemm, (lines, length) = self._gemm, (self.chunk, 64) if self._schedule.swap else (64, self.chunk)
        return tensor_map(d, gemm.workload.operand("d"), gemm.out_bytes * 8, length * gemm.out_bytes, lines)

    @property
    def _over_ring(self) -> bool:
        """Whether the ring is spent by the time that the sums go out, so that they may take its place."""
        return not self._schedule.blocks and self._schedule.split_k == 1

    def _bytes(self, stages: int) -> int:
        gemm, s, consumers = self._gemm, self._schedule, self._consumers
        if gemm.rows:
            crew = gemm.rows.crew
            return consumers * 128 // crew.threads * s.split_k * crew.staged * crew.stride * gemm.sum_bytes
        if s.split_k > 1:
            fragments = gemm.x.warp // 64 * gemm.y.block // 8
            return consumers * 4 * ceil_div(fragments, s.split_k) * (s.split_k - 1) * FRAGMENT_BYTES
        if s.store == "direct":
            return 0
        if self.quantises:
            return consumers * 64 * SCALE_BLOCK
        if self.holds_whole_tile(stages):
            return self._whole_tile_bytes
        outputs = consumers * 2 * 64 * self._chunk_with(stages) if s.blocks else gemm.x.block * gemm.y.block
        return outputs * gemm.out_bytes

    @property
    def _whole_tile_bytes(self) -> int:
        gemm = self._gemm
        return self._consumers * gemm.x.warp * gemm.y.block * gemm.out_bytes // (2 if gemm.b.gate_run else 1)

    def _room(self, stages: int) -> int:
        """In bytes. A KiB is left for the barriers."""
        gemm = self._gemm
        taken = stages * gemm.stage_bytes + self._scales.shared_bytes(stages) + KIB
        return gemm.arch.shared_bytes - taken - gemm.grouped * gemm.workload.groups * GROUP_BYTES

    def _chunk_with(self, stages: int) -> int:
        """How much of Y a warpgroup stages at once: a swizzled row's worth, or half if that makes room for a stage."""
        gemm, widest = self._gemm, SWIZZLE_BYTES // self._gemm.out_bytes
        length = gemm.y.gate_run if gemm.y.gate_run > 1 else gemm.y.block
        chunk = min(length & -length, widest)
        if gemm.ragged and self._schedule.swap:  # a chunk is then whole rows of D, however many
            chunk = next((rows for rows in (64, 48) if length % rows == 0 and gemm.out_bytes == 2), chunk)
        crowded = self._schedule.blocks and self._consumers * 2 * 64 * chunk * gemm.out_bytes > self._room(stages)
        return {widest: chunk // 2, 48: 16}.get(chunk, chunk) if crowded else chunk


def best_store(w: Workload) -> Literal["direct", "staged", "tma"]:
    if w.epilogue_graph.by_rows:
        return "staged"
    if w.gate != "none" and not in_halves(w):
        return "direct"
    return "tma" if can_store(w) and boxes_fit_outputs(w) else "staged"


def boxes_fit_outputs(w: Workload) -> bool:
    """A box that is stored has up to 64 columns, and starts at a multiple of that many."""
    return not w.separate_outputs or all(len(columns) % 64 == 0 for columns in w.projections)

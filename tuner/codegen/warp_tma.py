"""The kernel template `kernels/gemm_warp_tma.cuh`: from sm_90 on, TMA feeds warps that run mma."""

from collections.abc import Iterator
from itertools import product

from gemmsmith.intrins.arch import Arch
from gemmsmith.intrins.intrinsic import Multiply
from gemmsmith.tuner.codegen.constants import Constants
from gemmsmith.tuner.codegen.matrix import MatrixFormulas
from gemmsmith.tuner.codegen.outline import Outliner
from gemmsmith.tuner.codegen.side import SWIZZLE_BYTES, Side, in_halves
from gemmsmith.tuner.codegen.target import even_share
from gemmsmith.tuner.codegen.template import Change
from gemmsmith.tuner.codegen.tma import LARGE_OUTPUT_BYTES, can_store, tensor_map
from gemmsmith.tuner.codegen.warp import MOST_STAGES, STAGING_CYCLES, Warp
from gemmsmith.tuner.manifest.format import TensorMap
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.operand import ceil_div

# The block's tile and each warp's, along M and N.
TILES = [(256, 128, 64, 64), (128, 256, 64, 64), (128, 128, 64, 64), (128, 128, 64, 32)]
TILES += [(128, 64, 32, 32), (64, 128, 32, 32), (64, 64, 32, 32)]
OTHER_REGISTERS = 36  # besides sums and fragments, read from ptxas's reports
REBALANCED = 40, 232  # what setmaxnreg gives the producer, and each of eight multiplying warps
PERSISTENT_BOXES = 2  # of D, that each warp of a persistent block has room for


class WarpTma(Warp):
    FILE = "gemm_warp_tma.cuh"
    TILE_ALIGNMENT = 1024  # a swizzled tile's pattern starts at such an address
    BLOCK_BARRIER_CYCLES = 0

    # The schedules that it allows.

    @staticmethod
    def runs(multiply: Multiply) -> bool:
        """The largest shape of each type from 8 to 32 bits."""
        return multiply.family == "mma" and 8 <= multiply.bits <= 32 and multiply.shape == (16, 8, 256 // multiply.bits)

    @staticmethod
    def outlines(outliner: Outliner) -> Iterator[Schedule]:
        (rows, columns), w, chip = outliner.extents, outliner.workload, outliner.target.multiprocessors
        if outliner.swap or _left_to_copies(w, outliner.target.arch):
            return
        for block_m, block_n, warp_m, warp_n in TILES:
            if block_m >= 2 * rows or block_n >= 2 * max(64, columns):
                continue
            tiles = outliner.tiles(block_m, block_n)
            for slices, blocks in product(outliner.slices(tiles, (1, 2)), (0, chip) if tiles > chip else (0,)):
                by_tma = slices == 1 and _stores_boxes(w, outliner.multiply)
                yield outliner.schedule(
                    (block_m, block_n),
                    (warp_m, warp_n),
                    store="tma" if by_tma else "staged",
                    slices_k=slices,
                    blocks=blocks,
                    stream_d=by_tma and w.operand("d").total_bytes > LARGE_OUTPUT_BYTES,
                    tma_producer=True,
                )

    def changes(self) -> Iterator[Change]:
        if self.schedule.store == "tma":
            yield {"store": "staged", "stream_d": False}

    def useful_stages(self, rounds: int, resident: int) -> range:
        steps = ceil_div(self.steps, self.schedule.slices_k) * (rounds if self.schedule.blocks else 1)
        most = min(MOST_STAGES, max(2, steps))
        return range(2 if resident == 1 else min(3, most), most + 1)

    def _own_fault(self) -> str | None:
        s, w = self.schedule, self.workload
        if fault := _left_to_copies(w, self.arch):
            return fault
        if not self.runs(self.multiply):
            return "a TMA producer feeds only the largest mma of each type from 8 to 32 bits"
        if s.swap or s.padding or s.elastic or s.pingpong or self.cluster > 1:
            return "mma with a TMA producer has no swap, padding, elastic tiles, ping-pong or clusters"
        if s.store != "staged" and not (s.store == "tma" and s.slices_k == 1 and _stores_boxes(w, self.multiply)):
            return "these sums must be staged"
        for side in (self.x, self.y):
            if side.warp.bit_count() > 1:
                return "a warp's tile is no power of two, which its swizzled addresses need"
            if side.width != 16 or side.line_bytes % SWIZZLE_BYTES or side.lines > 256:
                return "a tile is no TMA box of whole swizzle patterns"
        return None

    # Their resources.

    @property
    def threads(self) -> int:
        return self.team * 32 + (128 if self.granted_registers else 32)  # setmaxnreg takes whole warpgroups

    @property
    def _other_registers(self) -> int:
        return OTHER_REGISTERS

    @property
    def granted_registers(self) -> int:
        """Only sm_90 is compiled for a target that has setmaxnreg."""
        short = self.registers > even_share(self.team * 32 + 32)
        return REBALANCED[1] if short and self.team == 8 and self.arch.number == 90 else 0

    def own_shared_bytes(self, stages: int) -> int:
        return self._buffer_bytes(stages) + 8 * 2 * stages  # the barriers

    def _buffer_bytes(self, stages: int) -> int:
        """A persistent block's ring fills with the next tile while the sums go out."""
        if self.schedule.blocks:
            return stages * self.stage_bytes + self._staging_bytes
        return super()._buffer_bytes(stages)

    @property
    def _staging_bytes(self) -> int:
        if self.schedule.store != "tma":
            return super()._staging_bytes
        return self.team * self._staged_boxes * self.multiply.shape.m * self._chunk * self.out_bytes

    @property
    def _chunk(self) -> int:
        """The columns of a box of D, which is one instruction high."""
        return min(self.y.warp, SWIZZLE_BYTES // self.out_bytes)

    @property
    def _staged_boxes(self) -> int:
        boxes = self.x.warp // self.multiply.shape.m * (self.y.warp // self._chunk)
        return min(boxes, PERSISTENT_BOXES) if self.schedule.blocks else boxes

    # Their cost.

    @property
    def _copy_cycles(self) -> float:
        return 0

    @property
    def handover_cycles(self) -> float:
        """A persistent block finds its ring full."""
        return STAGING_CYCLES * self.y.block // self._chunk if self.schedule.blocks else super().handover_cycles

    # Their source and launch.

    @property
    def loading(self) -> str:
        return "TMA fills"

    def constants(self) -> Constants:
        s = self.schedule
        return super().constants() | {
            "TF32": False,  # TMA has rounded them
            "PRODUCER_REGISTERS": REBALANCED[0],
            "CONSUMER_REGISTERS": self.granted_registers,
            "STORE": f"Store::{s.store}",
            "CHUNK": self._chunk,
            "STAGED_BOXES": self._staged_boxes,
            "PERSISTENT": s.blocks > 0,
            "STREAM_D": s.stream_d,
            "STAGING_OFFSET": s.stages * self.stage_bytes if s.blocks else 0,
            "BARRIERS_OFFSET": self._buffer_bytes(s.stages),
        }

    def side_constants(self, side: Side) -> Constants:
        boxes: Constants = {"BOXES": 1, "TRIMMED": False, "STREAMED": False, "BATCHED": side.operand.distinct > 1}
        return super().side_constants(side) | boxes

    def tensor_maps(
        self, x: MatrixFormulas, y: MatrixFormulas, d: MatrixFormulas, a_scale: MatrixFormulas
    ) -> tuple[TensorMap | None, ...]:
        sides = (x, self.x), (y, self.y)
        loading = (tensor_map(matrix, side.operand, side.bits, SWIZZLE_BYTES, side.lines) for matrix, side in sides)
        if self.schedule.store != "tma":
            return *loading, None
        box = self._chunk * self.out_bytes, self.multiply.shape.m
        return *loading, tensor_map(d, self.workload.operand("d"), self.out_bytes * 8, *box)


def _left_to_copies(w: Workload, arch: Arch) -> str | None:
    """Why only cp.async feeds mma for this workload, if that is so."""
    if arch.number < 90:
        return "TMA needs sm_90 or later"
    if w.k == 0:
        return "TMA cannot address an operand with K = 0"
    if w.packed_operand or w.weights_only or w.groups > 1 or w.top_k or w.widths or in_halves(w):
        return "a TMA producer feeds mma only with one dense A and B, of the instruction's types"
    if w.epilogue_graph.by_rows:
        return "an epilogue that goes by rows needs every thread of the block"
    if w.a_dtype == "tf32" and w.sums_in_one_order:
        return "TMA may round a tie to another tf32 than the function's other kernels do"
    return None


def _stores_boxes(w: Workload, multiply: Multiply) -> bool:
    """Whether kernels/store_warp_tma.cuh can write this D."""
    return can_store(w) and w.gate == "none" and multiply.d != "f16" and w.operand("d").bits >= 16

"""What follows from a workload and a schedule: tiles in shared memory, threads, registers, and whether all fits."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from gemmsmith.intrins.arch import KIB, Arch
from gemmsmith.intrins.catalogue import MULTIPLY, accumulator_move, fragment_load, matrix_move
from gemmsmith.intrins.dtype import DTYPES, FP8_TYPES
from gemmsmith.intrins.intrinsic import Intrinsic
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.operand import Operand, ceil_div, round_up
from gemmsmith.tuner.workload.packing import UNIT_ROWS, UNITS_A_STEP, Packing, packing_of

SWIZZLE_BYTES = 128
REGISTER_FILE = 65536
MAX_CLUSTER = 8  # the most that every Hopper card grants


@dataclass(frozen=True)
class Side:
    """An operand as the main loop sees it. X feeds the instruction's A side, and Y its B side."""

    operand: Operand
    extent: int  # M or N
    block: int
    warp: int
    cluster: int  # blocks of a cluster along this side
    bits: int
    k_major: bool
    width: int  # bytes of each copy
    packing: Packing | None
    repacked: bool  # at the tuned M
    lines: int  # the tile is `lines` runs of `line_bytes`, cut into panels
    line_bytes: int
    panel: int
    line_stride: int
    panel_stride: int
    tile_bytes: int

    @property
    def clusters(self) -> int:
        return ceil_div(self.extent, self.block * self.cluster)


class Plan:
    def __init__(self, workload: Workload, arch: Arch, schedule: Schedule) -> None:
        self.workload, self.arch, self.schedule = workload, arch, schedule
        self.multiply = MULTIPLY[schedule.intrinsic]
        self.warpgroup = self.multiply.threads == 128
        self.a, self.b = self._side("a"), self._side("b")
        self.x, self.y = (self.b, self.a) if schedule.swap else (self.a, self.b)
        self.out_bytes = DTYPES[workload.out_dtype].bits // 8
        self.sum_bytes = 8 if self.multiply.d == "f64" else 4
        self.promote = self.multiply.a in FP8_TYPES and workload.accumulate == "exact"
        self.steps = ceil_div(workload.k, schedule.block_k)
        self.cluster = schedule.cluster_m * schedule.cluster_n * schedule.split_k
        self.team = self.x.block // self.x.warp * (self.y.block // self.y.warp)  # warps or groups on one tile
        self.groups = 2 if schedule.pingpong else self.team

        alignment = 1024 if self.warpgroup else 128  # a swizzled tile's pattern starts at such an address
        self.y_offset = round_up(self.x.tile_bytes, alignment)
        self.stage_bytes = self.y_offset + round_up(self.y.tile_bytes, alignment)

    def _side(self, name: Literal["a", "b"]) -> Side:
        s, operand, multiply = self.schedule, self.workload.operand(name), self.multiply
        extent, block, warp, cluster, factor = (
            (operand.rows, s.block_m, s.warp_m, s.cluster_m, s.a_offset_factor)
            if name == "a"
            else (operand.columns, s.block_n, s.warp_n, s.cluster_n, s.b_offset_factor)
        )
        bits = multiply.bits
        if name == self.workload.packed_operand:
            packing = packing_of(self.workload)
            assert packing
            tile_bytes = block // UNIT_ROWS * (s.block_k // packing.unit_k) * packing.unit_bytes
            return Side(
                operand, extent, block, warp, cluster, bits, True, 16, packing, False, 0, 0, 0, 0, 0, tile_bytes
            )

        k_major, width = operand.k_major or not multiply.transposes, factor * bits // 8
        repacked = self.workload.k > 0 and (width > operand.aligned_bytes or must_repack(operand, bits))
        lines, line_bytes = (block, s.block_k * bits // 8) if k_major else (s.block_k, block * 2)
        panel = SWIZZLE_BYTES if self.warpgroup else line_bytes if s.padding else min(line_bytes, SWIZZLE_BYTES)
        line_stride, skew = panel + s.padding, 0
        along = multiply.shape.k if k_major else multiply.shape[int((name == "b") != s.swap)]
        if multiply.family == "wmma" and along * bits == 128:
            panel, line_stride, skew = 16, 16, 32  # a panel for each fragment keeps wmma's pointers 32-byte aligned
        panel_stride = lines * line_stride + skew
        shape = (lines, line_bytes, panel, line_stride, panel_stride, ceil_div(line_bytes, panel) * panel_stride)
        return Side(operand, extent, block, warp, cluster, bits, k_major, width, None, repacked, *shape)

    @property
    def tiles(self) -> int:
        """The blocks' worth of work at the tuned M."""
        return self.x.clusters * self.y.clusters * self.cluster * self.workload.batch * self.schedule.slices_k

    @property
    def asynchronous(self) -> bool:
        """Whether copies can run ahead of the multiplies. cp.async needs 4 bytes, and sm_80."""
        return min(self.x.width, self.y.width) >= 4 and self.arch.number >= 80

    @property
    def batch_k(self) -> int:
        """How much of K a warpgroup multiplies before it must wait for the result; 0 if it need not."""
        if self.promote:
            return 128
        if self.x.packing and self.x.packing.kind == "quantised":
            return 128 if self._sum_registers + self.x.warp // 2 <= 160 else 64
        return self.schedule.block_k if self.x.packing else 0

    def chunk_with(self, stages: int) -> int:
        """How much of Y a warpgroup stages at once: a swizzled row's worth, or half if that makes room for a stage."""
        chunk = min(self.y.block & -self.y.block, SWIZZLE_BYTES // self.out_bytes)
        needed = stages * self.stage_bytes + self.groups * 2 * 64 * chunk * self.out_bytes + KIB
        halved = self.schedule.blocks and chunk * self.out_bytes == SWIZZLE_BYTES and needed > self.arch.shared_bytes
        return chunk // 2 if halved else chunk

    @property
    def chunk(self) -> int:
        return self.chunk_with(self.schedule.stages)

    @property
    def strip_stride(self) -> int:
        """Elements in each row of the sums that a warp stages: padded against bank conflicts."""
        return self.y.warp + 8

    def _staging_bytes(self, stages: int) -> int:
        s = self.schedule
        if not self.warpgroup:
            return self.team * max(4, self.multiply.shape.m) * self.strip_stride * self.sum_bytes
        if s.split_k > 1:
            fragments = self.x.warp // 64 * self.y.block // 8
            return self.groups * 4 * ceil_div(fragments, s.split_k) * (s.split_k - 1) * 512
        if s.store == "direct":
            return 0
        return (
            self.groups * 2 * 64 * self.chunk_with(stages) if s.blocks else self.x.block * self.y.block
        ) * self.out_bytes

    @property
    def stages_over_ring(self) -> bool:
        """Whether the ring is spent by the time that the sums go out, so that they may take its place."""
        return not self.schedule.blocks and self.schedule.split_k == 1

    def buffer_bytes(self, stages: int) -> int:
        ring, staging = stages * self.stage_bytes, self._staging_bytes(stages)
        return max(ring, staging) if self.stages_over_ring else ring + staging

    def shared_bytes_with(self, stages: int) -> int:
        return self.buffer_bytes(stages) + (8 * (2 * stages + 4 * self.groups) if self.warpgroup else 0)

    def slides(self, side: Side) -> bool:
        """Whether a last tile may overlap its neighbour: it must keep D's alignment, and C may be D."""
        aligned = side is self.a or side.extent % self.schedule.d_offset_factor == 0
        return self.warpgroup and side.k_major and not side.packing and aligned and not self.workload.add_c

    @property
    def shared_bytes(self) -> int:
        return self.shared_bytes_with(self.schedule.stages)

    def shared_limit(self, resident: int) -> int:
        """What each of so many blocks on a multiprocessor may have. The driver takes 1 KiB for each."""
        return (self.arch.shared_bytes + KIB) // resident - KIB

    @property
    def _sum_registers(self) -> int:
        return self.x.warp * self.y.warp * DTYPES[self.multiply.d].bits // 32 // max(32, self.multiply.threads)

    @cached_property
    def registers(self) -> int:
        """An estimate of what a multiplying thread needs in order not to spill."""
        multiply, w, sums = self.multiply, self.workload, self._sum_registers
        if self.warpgroup:
            operands = self.y.block // 2 if self.promote else 0
            if packing := self.x.packing:
                each = 4 if packing.kind == "quantised" else 1
                operands += self.x.warp // 64 * self.batch_k // multiply.shape.k * each + 16
            fused = w.bias or w.add_c or w.scale == "row" or w.activation != "none"
            return sums + max(operands, 32 if fused else 0) + (32 if self.schedule.store == "tma" else 40)
        if multiply.threads == 1:
            fragments = self.x.warp + self.y.warp // 2
        else:
            m, n, _ = multiply.shape
            repeats = 2 if multiply.family == "wmma" and multiply.a == "f16" else 1  # ptxas drops the copies
            fragments = self.x.warp // m * (multiply.registers("a") + multiply.sparse)
            fragments = (fragments + self.y.warp // n * multiply.registers("b")) * self.sum_bytes // 4 // repeats
            fragments *= 2 if multiply.a in FP8_TYPES else 1  # promoted, and on Hopper widened to f16 as well
        narrow = min(self.x.width, self.y.width) < 16 or self.arch.number < 80
        return sums + (4 * fragments // 3 if multiply.sparse else 2 * fragments) + (96 if narrow else 56)

    @cached_property
    def rebalanced(self) -> tuple[int, int]:
        """The registers that setmaxnreg gives the producer and each consumer, or zeros where an even share will do."""
        if not self.warpgroup or self.registers <= _even_share(self.groups * 128 + 32):
            return 0, 0
        return {2: (24, 240) if self.registers > 232 else (40, 232), 3: (32, 160), 4: (24, 112)}.get(
            self.groups, (0, 0)
        )

    @property
    def threads(self) -> int:
        if not self.warpgroup:
            return self.team * 32
        return self.groups * 128 + (128 if self.rebalanced[1] else 32)  # setmaxnreg takes whole warpgroups

    def fits_registers(self, resident: int) -> bool:
        limit = self.rebalanced[1] if resident == 1 else 0
        threads = 1024 if self.arch.number == 75 else 1536
        return self.registers <= (limit or _even_share(self.threads * resident)) and self.threads * resident <= threads

    @cached_property
    def resident(self) -> int:
        """Blocks that fit on one multiprocessor."""
        fitting = (n for n in (4, 3, 2) if self.shared_bytes <= self.shared_limit(n) and self.fits_registers(n))
        return next(fitting, 1)

    @cached_property
    def intrinsics(self) -> dict[str, Intrinsic]:
        """Every intrinsic that the kernel uses, by the name that it has there."""
        multiply, s = self.multiply, self.schedule
        used: dict[str, Intrinsic] = {"Multiply": multiply}
        if self.warpgroup and s.store != "direct" and self.out_bytes == 2:
            used["StoreMatrices"] = matrix_move("stmatrix", min(s.matrices, self.chunk // 4), transposed=s.swap)
        if multiply.threads != 32:
            return used
        used |= {"Fill": accumulator_move(multiply, "fill"), "StoreSums": accumulator_move(multiply, "store")}
        roles: tuple[tuple[str, Literal["a", "b"], Side], ...] = (("LoadX", "a", self.x), ("LoadY", "b", self.y))
        for (alias, role, side), rows in zip(roles, multiply.shape, strict=False):
            if multiply.family == "wmma":
                used[alias] = fragment_load(multiply, role, k_major=side.k_major)
            elif multiply.bits < 64 and not (side.packing and side.packing.kind == "quantised"):
                count = min(s.matrices, side.warp // rows * multiply.registers(role))
                used[alias] = matrix_move("ldmatrix", count, transposed=not side.k_major)
        return used

    def fault(self) -> str | None:
        """Why this plan makes no kernel, if it does not."""
        s, x, y, multiply = self.schedule, self.x, self.y, self.multiply
        m, n, k = multiply.shape
        # Every fragment starts at a multiple of its own extents, which is what an offset factor promises.
        if x.warp % m or y.warp % n or s.block_k % k or x.block % x.warp or y.block % y.warp:
            return "a tile is no multiple of the intrinsic's offset factors"
        if x.packing and (x.block % UNIT_ROWS or s.block_k % x.packing.unit_k):
            return "a tile is no multiple of the packed unit"
        if x.packing and UNITS_A_STEP % (s.block_k // x.packing.unit_k):
            return "a step would pass the packed operand's end"
        if s.split_k * s.slices_k > max(1, self.steps):
            return "K has fewer steps than parts"
        if s.stages < 2 or self.shared_bytes > self.arch.shared_bytes:
            return "the stages do not fit in shared memory"
        if not self.fits_registers(1):
            return "the tile does not fit in registers"
        if not self.warpgroup:
            spans = [side.line_bytes // side.width for side in (x, y) if not side.packing]
            return "a row needs more copies than there are threads" if max(spans) > self.threads else None
        if (s.pingpong and not s.blocks) or (s.split_k > 1 and s.blocks):
            return "ping-pong needs a persistent grid, and a split K cannot have one"
        if self.cluster > MAX_CLUSTER:
            return "the cluster is too large"
        if n // 2 + 32 > _even_share(self.threads):
            return "one instruction needs more registers than a thread has before setmaxnreg, which ptxas refuses"
        for side, copies in ((x, y.cluster), (y, x.cluster)):
            if side.lines % (8 * copies) or side.lines > 256 * copies:
                return "a block's part of a tile is no TMA box of whole swizzle patterns"
        return None


def names_used(plan: Plan) -> set[str]:
    return {intrinsic.name for intrinsic in plan.intrinsics.values()}


def usable_multiprocessors(multiprocessors: int, cluster: int) -> int:
    """A cluster lies within one GPC. Cards differ in their GPCs' sizes: this is an unlucky H100's share."""
    if cluster <= 2:
        return multiprocessors
    return sum(size // cluster for size in (18, 18, 18, 18, 18, 16, 16, 10)) * multiprocessors // 132 * cluster


def must_repack(operand: Operand, bits: int) -> bool:
    """Whether an instruction on elements of `bits` cannot read this operand where it lies, at any alignment."""
    ends_in_half_a_byte = operand.bits == 4 and operand.length % 2 == 1
    return operand.bits != bits or (bits != 16 and not operand.k_major) or ends_in_half_a_byte


def _even_share(threads: int) -> int:
    """Registers for each thread. They are dealt to a multiprocessor's four quarters, in eights."""
    return min(255, REGISTER_FILE // round_up(threads, 128) // 8 * 8)

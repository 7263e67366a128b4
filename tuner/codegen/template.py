"""A kernel template: one way to build a GEMM, with the schedules it allows and their resources, cost and source.

An instance is fitted to one workload and schedule. This file has what all kernel templates share.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property, partial
from math import gcd
from typing import Any, ClassVar, Literal, NamedTuple

from gemmsmith.intrins.arch import KIB, Arch
from gemmsmith.intrins.catalogue import MULTIPLY
from gemmsmith.intrins.dtype import DTYPES, FP8_TYPES
from gemmsmith.intrins.intrinsic import Intrinsic, Multiply
from gemmsmith.intrins.ptx import Form
from gemmsmith.tuner.codegen.constants import Constants
from gemmsmith.tuner.codegen.matrix import MatrixFormulas
from gemmsmith.tuner.codegen.outline import Outliner
from gemmsmith.tuner.codegen.rates import DEQUANTISED_PER_CYCLE, WIDENED_TO_FP8_PER_CYCLE
from gemmsmith.tuner.codegen.rows import Crew, Rows
from gemmsmith.tuner.codegen.side import LONGEST_SHIFTED_LINE, Panels, Side, in_halves, must_repack, stored_bits
from gemmsmith.tuner.codegen.target import even_share
from gemmsmith.tuner.manifest.format import TensorMap
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.workload.fields import SCALE_BLOCK, SCALE_WINDOW, Workload
from gemmsmith.tuner.workload.operand import Operand, ceil_div, round_up
from gemmsmith.tuner.workload.packing import UNIT_ROWS, UNITS_A_STEP, packing_of
from gemmsmith.tuner.workload.routing import busiest, expected_tiles

Change = dict[str, Any]  # other values for some fields of a schedule


class Role(NamedTuple):
    """A GEMM's part among its call's launches, which is mostly that in a layer of experts."""

    top_k: int = 0
    few_tokens: int = 0  # so many are not worth sorting
    gathers: bool = False  # it is the first, whose rows come from their tokens
    quantised_a: bool = False  # an earlier launch quantises A into workspace, so its scales are ours to lay out
    down_bytes: int = 0  # of an expert's second matrix, if the first GEMM should start to fetch it


ALONE = Role()
GROUP_BYTES = 12  # of `Group`, in kernels/routing.cuh


class KernelTemplate(ABC):
    FILE: ClassVar[str]  # in `kernels/`, which defines the function `gemm`
    TILE_ALIGNMENT: ClassVar[int]  # in shared memory, in bytes
    WARP_NOUN: ClassVar[str]  # what people call the threads that run one instruction together

    def __init__(self, workload: Workload, arch: Arch, schedule: Schedule, role: Role = ALONE) -> None:
        self.workload, self.arch, self.schedule, self.role = workload, arch, schedule, role
        self.multiply, self.grouped = MULTIPLY[schedule.intrinsic], workload.groups > 1
        self.epilogue = workload.epilogue_graph
        self.a, self.b = self._side("a"), self._side("b")
        self.x, self.y = (self.b, self.a) if schedule.swap else (self.a, self.b)
        self.out_bytes = DTYPES[workload.out_dtype].bits // 8
        self.sum_bytes = 8 if self.multiply.d == "f64" else 4
        self.promote = (self.multiply.a in FP8_TYPES and workload.accumulate == "exact") or workload.scale == "block"
        self.ragged = self.grouped or schedule.elastic  # a tile may end early, where another's rows begin
        self.steps = ceil_div(workload.k, schedule.block_k)
        self.cluster = schedule.cluster_m * schedule.cluster_n * schedule.split_k
        self.team = self.x.block // self.x.warp * (self.y.block // self.y.warp)  # warps or groups on one tile
        self.y_offset = round_up(self.x.tile_bytes, self.TILE_ALIGNMENT)
        self.stage_bytes = self.y_offset + round_up(self.y.tile_bytes, self.TILE_ALIGNMENT)

    # The schedules that it allows.

    @staticmethod
    @abstractmethod
    def runs(multiply: Multiply) -> bool: ...

    @staticmethod
    def why_not(workload: Workload) -> str | None:
        """The reason that it serves this workload with no schedule at all."""
        return None

    @staticmethod
    def worth_trying(multiply: Multiply, workload: Workload) -> bool:
        """False for an instruction that a sibling makes needless."""
        return True

    @staticmethod
    @abstractmethod
    def depths(multiply: Multiply) -> list[int]:
        """Steps along K for dense operands, the usual one first."""

    @staticmethod
    @abstractmethod
    def outlines(outliner: Outliner) -> Iterator[Schedule]:
        """Each tiling and division of the work, with a plain guess at the rest. Some may be illegal."""

    @staticmethod
    def adapted(schedule: Schedule, gemm: Workload, role: Role) -> Schedule:
        """A layer's one schedule, as one of its GEMMs can follow it."""
        return schedule

    @abstractmethod
    def changes(self) -> Iterator[Change]:
        """Single choices that are worth trying another way."""

    @abstractmethod
    def useful_stages(self, rounds: int, resident: int) -> range:
        """The depths of ring worth having, if a multiprocessor takes `rounds` tiles, `resident` at a time."""

    @property
    def mostly_empty(self) -> bool:
        """Whether a smaller instruction would do the same work."""
        return False

    def fault(self) -> str | None:
        """Why this schedule makes no kernel, if it does not."""
        s, x, y = self.schedule, self.x, self.y
        m, n, k = self.multiply.shape
        # Every fragment starts at a multiple of its own extents, which is what an offset factor promises.
        if x.warp % m or y.warp % n or s.block_k % k or x.block % x.warp or y.block % y.warp:
            return "a tile is no multiple of the intrinsic's offset factors"
        if x.packing and (x.block % UNIT_ROWS or s.block_k % x.packing.unit_k):
            return "a tile is no multiple of the packed unit"
        if x.packing and UNITS_A_STEP % (s.block_k // x.packing.unit_k):
            return "a step would pass the packed operand's end"
        if (x.widened or self.workload.scale == "block") and s.block_k % SCALE_BLOCK:
            return "a step is no whole number of scaled blocks, or of FP8's swizzled rows"
        if self.workload.scale == "block" and SCALE_WINDOW % (s.block_k // SCALE_BLOCK):
            return "scales come four blocks at a time, which is no whole number of steps"
        if self.workload.scale == "block" and self.scale_segment < max(8, self._columns_of_a_warp / 8):
            return "a warp's columns of B would need more than eight scales"
        if s.split_k * s.slices_k > max(1, self.steps):
            return "K has fewer steps than parts"
        if s.split_k * s.slices_k > 1 and (self.b.gate_run or self.grouped):
            return "K is not divided with a gate or groups"
        if s.split_k * s.slices_k > 1 and self.workload.sums_in_one_order:
            return "dividing K would change the order of a batch-invariant sum"
        if self.grouped and (x.repacked or y.repacked):
            return "groups are read where they lie"
        if self.b.separate and self.b.repacked:
            return "projections are read where they lie"
        if self.b.gate_run > 1 and not self.b.k_major and gcd(self.workload.n, self.b.gate_run) * 2 % self.b.width:
            return "a copy would cross from one run of a gate to the next"
        if self.rows and (fault := self.rows.fault()):
            return fault
        if s.stages < 2 or self.shared_bytes > self.arch.shared_bytes:
            return "the stages do not fit in shared memory"
        if not self.fits_registers(1):
            return "the tile does not fit in registers"
        return self._own_fault()

    @abstractmethod
    def _own_fault(self) -> str | None: ...

    # Their resources.

    @cached_property
    def rows(self) -> Rows | None:
        """If the epilogue goes by rows."""
        return Rows(self.workload, self.epilogue, self.schedule, self._crew()) if self.epilogue.by_rows else None

    @abstractmethod
    def _crew(self) -> Crew: ...

    @property
    def quantises_output(self) -> bool:
        """Whether it writes a layer's second GEMM its A and its block scales, and so saves a launch."""
        return False

    @property
    def joins_rows(self) -> bool:
        """Whether a further launch writes the epilogue's outputs [m]. With K in slices, `reduce` does."""
        return bool(self.epilogue.row_stores) and self.schedule.slices_k == 1

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def registers(self) -> int:
        """An estimate of what a multiplying thread needs in order not to spill."""

    @property
    def granted_registers(self) -> int:
        """What a multiplying thread gets from the others, or 0 if all keep an even share."""
        return 0

    @abstractmethod
    def own_shared_bytes(self, stages: int) -> int:
        """The table of groups follows these."""

    def shared_bytes_with(self, stages: int) -> int:
        return self.own_shared_bytes(stages) + self.grouped * self.workload.groups * GROUP_BYTES

    @property
    def shared_bytes(self) -> int:
        return self.shared_bytes_with(self.schedule.stages)

    def shared_limit(self, resident: int) -> int:
        """What each of so many blocks on a multiprocessor may have. The driver takes 1 KiB for each."""
        return (self.arch.shared_bytes + KIB) // resident - KIB

    def fits_registers(self, resident: int) -> bool:
        limit = (resident == 1 and self.granted_registers) or even_share(self.threads * resident)
        return self.registers <= limit and self.threads * resident <= (1024 if self.arch.number == 75 else 1536)

    @cached_property
    def resident(self) -> int:
        """Blocks that fit on one multiprocessor."""
        fitting = (n for n in (4, 3, 2) if self.shared_bytes <= self.shared_limit(n) and self.fits_registers(n))
        return next(fitting, 1)

    @property
    def tiles(self) -> int:
        """The blocks' worth of work at the tuned M."""
        return self.x.clusters * self.y.clusters * self.cluster * self.workload.batch * self.schedule.slices_k

    @property
    def least_rows(self) -> int:
        """Of A in a tile, but for the last."""
        return self.a.block

    @property
    def edge_case_calls(self) -> list[tuple[int, int]]:
        """Each an M and the size of a persistent grid, which reach code that most calls leave out."""
        return []

    @property
    def width_divisor(self) -> int:
        """The greatest number that divides the width of every projection."""
        return gcd(*map(len, self.workload.projections))

    @property
    def tiles_in_one_projection(self) -> bool:
        return not self.b.gate_run and self.width_divisor % self.b.block == 0

    @property
    def scale_segment(self) -> int:
        """How many neighbouring columns of a tile of B always lie within one block of scales."""
        halves = gcd(self.b.gate_run, self.workload.n) if self.b.gate_run > 1 else 0
        return gcd(16 if self.schedule.swap else self.b.warp, SCALE_BLOCK, halves)

    @property
    def scale_pitch(self) -> int:
        """From the first of one row's scales to that of the next row's."""
        if self.workload.scale != "block":
            return 1
        return round_up(ceil_div(self.workload.k, SCALE_BLOCK), SCALE_WINDOW if self.role.quantised_a else 1)

    @property
    def a_scales(self) -> Operand:
        """A's block scales, as a matrix of their own."""
        w = self.workload
        return Operand("a", "f32", w.m, ceil_div(w.k, SCALE_BLOCK), "row", self.scale_pitch, 1, None, None)

    @property
    def _columns_of_a_warp(self) -> int:
        return self.b.warp * 32 // self.multiply.threads if self.schedule.swap else self.b.warp

    @property
    def sum_registers(self) -> int:
        return self.x.warp * self.y.warp * DTYPES[self.multiply.d].bits // 32 // max(32, self.multiply.threads)

    # Their cost, which `space.cost` puts together.

    @abstractmethod
    def step_cycles(self, together: int) -> float:
        """One step of one block, bound by the multipliers or by shared memory, when so many blocks share them."""

    @property
    @abstractmethod
    def stages_in_flight(self) -> float:
        """How many steps' loads hide each other's latency."""

    @property
    @abstractmethod
    def handover_cycles(self) -> float:
        """What passes between two tiles, besides the writing of D."""

    @property
    def fill(self) -> float:
        """The share of its tiles' rows that it multiplies: less than all if it cuts ragged tiles short."""
        return 1

    @property
    def _dequantising_cycles(self) -> float:
        rate = WIDENED_TO_FP8_PER_CYCLE if self.workload.w4a8 else DEQUANTISED_PER_CYCLE
        return self.x.block * self.schedule.block_k / rate if self.x.quantised else 0

    # Their source and launch.

    @property
    @abstractmethod
    def generated_files(self) -> dict[str, str]:
        """The text of each generated header that only this kernel template includes, by its name."""

    @property
    @abstractmethod
    def intrinsics(self) -> dict[str, Intrinsic]:
        """Every intrinsic that the kernel uses, by the name that it has there."""

    @property
    @abstractmethod
    def loading(self) -> str:
        """For people: what fills the ring, with its verb."""

    @property
    def aliases(self) -> Constants:
        absent: Constants = dict.fromkeys(("LoadX", "LoadY", "StoreMatrices"), "void")
        return absent | {alias: intrinsic.name for alias, intrinsic in self.intrinsics.items()}

    @property
    def form(self) -> Form:
        return Form(self.x.k_major, self.y.k_major)

    @abstractmethod
    def constants(self) -> Constants:
        """Those that only its own files read."""

    def structs(self) -> dict[str, Constants]:
        """Further constants of its own, by the name of the struct that holds them."""
        return {}

    @abstractmethod
    def side_constants(self, side: Side) -> Constants: ...

    def tensor_maps(
        self, x: MatrixFormulas, y: MatrixFormulas, d: MatrixFormulas, a_scale: MatrixFormulas
    ) -> tuple[TensorMap | None, ...]:
        """The parameters that come before the kernel's `Call`."""
        return ()

    @abstractmethod
    def _panels(self, name: str, lines: int, line_bytes: int, k_major: bool) -> Panels: ...

    @abstractmethod
    def _long_run(self) -> int:
        """The gate columns that lie together in a tile when it is cut from B's halves."""

    def _side(self, name: Literal["a", "b"]) -> Side:
        w, s, operand, bits = (
            self.workload,
            self.schedule,
            self.workload.operand(name),
            stored_bits(self.workload, name, self.multiply),
        )
        extent, block, warp, cluster, factor = (
            (operand.rows, s.block_m, s.warp_m, s.cluster_m, s.a_offset_factor)
            if name == "a"
            else (operand.columns, s.block_n, s.warp_n, s.cluster_n, s.b_offset_factor)
        )
        clusters = ceil_div(extent, block * cluster)
        if name == "a" and self.grouped:
            extent, clusters = busiest(w.m, w.groups), round(expected_tiles(w.m, w.groups, block * cluster))
        side = partial(
            Side,
            operand=operand,
            extent=extent,
            block=block,
            warp=warp,
            cluster=cluster,
            clusters=clusters,
            bits=bits,
            quantised=name == "b" and w.widens_b,
            gathered=name == "a" and self.role.gathers,
            separate=name == "b" and w.separate_weights,
            gate_run=0 if name == "a" or w.gate == "none" else self._long_run() if in_halves(w) else 1,
        )
        if name == w.packed_operand and (packing := packing_of(w)):
            units = block // UNIT_ROWS * (s.block_k // packing.unit_k)
            return side(packing=packing, tile_bytes=units * packing.unit_bytes)

        turned = self.multiply.transposes and bits == self.multiply.bits  # weights that threads widen lie along K
        k_major, width = operand.k_major or not turned, factor * bits // 8
        lines, line_bytes = (block, s.block_k * bits // 8) if k_major else (s.block_k, block * bits // 8)
        panels = self._panels(name, lines, line_bytes, k_major)
        unbroken = k_major or name == "a" or not in_halves(w)  # a line is one run in global memory
        shifted = width < 4 and self.arch.number >= 80 and unbroken and line_bytes <= LONGEST_SHIFTED_LINE
        return side(
            k_major=k_major,
            width=width,
            shifted=shifted,
            repacked=w.k > 0 and (width > operand.aligned_bytes or must_repack(operand, bits)),
            lines=lines,
            line_bytes=line_bytes,
            panels=panels,
            tile_bytes=ceil_div(line_bytes, panels.width) * panels.stride + shifted * lines * 16,
        )

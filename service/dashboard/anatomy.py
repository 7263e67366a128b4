"""A schedule explained: in sentences, as nested tiles, and by what it spends."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.service.dashboard.figures import counted
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.codegen.target import MAX_REGISTERS
from gemmsmith.tuner.manifest.format import Manifest
from gemmsmith.tuner.workload.operand import ceil_div

LONGEST, THINNEST = 220, 28  # sides of a picture, in pixels

_STORES = {
    "direct": "D is written straight from registers.",
    "staged": "D is staged in shared memory, and written in whole rows.",
    "tma": "D is staged in shared memory, and written by TMA.",
}
_BY_ROWS = "The sums are staged in shared memory. The epilogue takes them along each row, and writes its outputs."


class Tile(NamedTuple):
    """Rows and columns of D."""

    m: int
    n: int


class Level(NamedTuple):
    """A part of D, cut into the tiles of the next level."""

    title: str
    whole: Tile
    part: Tile
    part_name: str

    @property
    def counts(self) -> Tile:
        return Tile(ceil_div(self.whole.m, self.part.m), ceil_div(self.whole.n, self.part.n))

    @property
    def covered(self) -> Tile:
        """The last tiles may overhang."""
        return Tile(self.counts.m * self.part.m, self.counts.n * self.part.n)

    @property
    def drawn(self) -> tuple[float, ...]:
        """The height and width of its picture: to scale, unless that would be too thin to see."""
        return tuple(max(THINNEST, LONGEST * extent / max(self.covered)) for extent in self.covered)


class Share(NamedTuple):
    label: str
    amount: int
    pieces: int = 1


@dataclass(frozen=True)
class Spending:
    shares: list[Share]
    limit: int

    @property
    def total(self) -> int:
        return sum(share.amount for share in self.shares)


class Anatomy:
    def __init__(self, manifest: Manifest) -> None:
        self._resources = manifest.resources
        self._plan = Plan(manifest.workload, ARCHS[manifest.arch], manifest.schedule).main
        self._member = self._plan.WARP_NOUN
        self._manifest = manifest

    @property
    def launches(self) -> list[str]:
        """The functions that a call of the tuned M runs, in order."""
        return [launch.function for launch in self._manifest.path(self._manifest.workload.m).launches]

    def levels(self) -> list[Level]:
        plan, s = self._plan, self._plan.schedule
        block, warp = Tile(s.block_m, s.block_n), Tile(s.warp_m, s.warp_n)
        m, n, _ = plan.multiply.shape
        whole = "The first product" if plan.role.top_k else "Gates and ups" if plan.b.gate_run else "The output, D"
        return [
            Level(whole, Tile(plan.workload.m, plan.workload.b_columns), block, "block tile"),
            Level("One block", block, warp, f"{self._member} tile"),
            Level(f"One {self._member}", warp, Tile(n, m) if s.swap else Tile(m, n), "instruction"),
        ]

    def shared_memory(self) -> Spending:
        plan, stages, total = self._plan, self._plan.schedule.stages, self._resources.shared_bytes
        a, b = (min(total, stages * side.tile_bytes) for side in (plan.a, plan.b))
        shares = [Share("stages of A", a, stages), Share("stages of B", min(b, total - a), stages)]
        return Spending([*shares, Share("staging and the rest", max(0, total - a - b))], plan.arch.shared_bytes)

    def registers(self) -> Spending:
        s, multiply, total = self._plan.schedule, self._plan.multiply, self._resources.registers
        sums = min(total, s.warp_m * s.warp_n * DTYPES[multiply.d].bits // 32 // max(32, multiply.threads))
        return Spending([Share("sums", sums), Share("fragments and the rest", total - sums)], MAX_REGISTERS)

    def sentences(self) -> Iterator[str]:
        plan, s = self._plan, self._plan.schedule
        yield (
            f"A block computes {s.block_m} × {s.block_n} of D, with {counted(plan.team, self._member)} "
            f"of {s.warp_m} × {s.warp_n}. K takes {counted(plan.steps, 'step')} of {s.block_k}."
        )
        if plan.role.top_k:
            yield "This is the first of the layer's two GEMMs. The second has the same tiles."
        if plan.grouped:
            yield "Each block reads the routing, and finds its own tiles. Their number here is for a typical routing."
        if plan.b.gate_run:
            yield "Half of a tile's columns are gates, which meet their up columns before D is written."
        if s.swap:
            yield "A and B swap sides: B feeds the instruction's tall side, so that few rows of A waste little."
        if s.elastic:
            yield "Each call cuts its M into tiles as short as will fill whole waves, and takes a narrower instruction."
        if s.pingpong:
            yield "Two warpgroups take tiles in turn, so that one's epilogue hides behind the other's multiplies."
        yield from self._loading()
        if s.split_k > 1:
            yield f"K is split over {s.split_k} blocks of a cluster, which sum their parts in shared memory."
        if s.slices_k > 1:
            yield f"K is cut into {s.slices_k} slices across the chip, which a second launch sums in order."
        if plan.promote:
            yield "FP8 sums are promoted to f32 as they go."
        grid = (
            f"shared by a persistent grid of {s.blocks:,} blocks" if 0 < s.blocks < plan.tiles else "a block for each"
        )
        work = "In whole clusters, the work" if s.cluster_m * s.cluster_n > 1 else "The work"
        yield f"{work} is {counted(plan.tiles, 'tile')}, {grid}, visited in bands of {s.band}."
        yield _BY_ROWS if plan.rows else _STORES[s.store]
        if plan.joins_rows:
            yield "A further small launch, join_rows, finishes the epilogue's outputs that have one value for each row."
        if streamed := [name for name, marked in (("B", s.stream_b), ("D", s.stream_d)) if marked]:
            yield f"L2 is asked to evict {' and '.join(streamed)} first."

    def _loading(self) -> Iterator[str]:
        plan, s = self._plan, self._plan.schedule
        layout = f"padded by {s.padding} bytes a row" if s.padding else "swizzled"
        yield f"{plan.loading} a ring of {s.stages} stages in shared memory, {layout}."
        for name, side, factor in (("A", plan.a, s.a_offset_factor), ("B", plan.b, s.b_offset_factor)):
            if side.repacked:
                yield f"{name} is first repacked in workspace, to an offset factor of {factor}; the time includes that."
            if side.packing:
                yield f"{name} is {side.packing.kind}, and must go through pack once."
        for blocks, along, shared in ((s.cluster_m, "M", "B"), (s.cluster_n, "N", "A")):
            if blocks > 1:
                yield f"Clusters of {blocks} blocks along {along} share each tile of {shared} by multicast."

"""The schedules worth considering for one multiply: outlines first, and then the variants of a promising one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal

from gemmsmith.intrins.arch import Arch
from gemmsmith.intrins.intrinsic import Multiply
from gemmsmith.tuner.codegen.plan import MAX_CLUSTER, Plan, must_repack, usable_multiprocessors
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.operand import ceil_div
from gemmsmith.tuner.workload.packing import packing_of

# Along X: the block's rows, each warpgroup's, and whether two groups take tiles in turn.
_WARPGROUP_ROWS = [(64, 64, False), (128, 64, False), (192, 64, False), (256, 128, False), (256, 64, False)]
_WARPGROUP_ROWS += [(64, 64, True), (128, 128, True)]
_CLUSTERS = [(1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4)]
# The block's tile and each warp's, along X and Y.
_WARP_TILES = [(256, 128, 64, 64), (128, 256, 64, 64), (128, 128, 64, 64), (128, 128, 64, 32), (128, 128, 32, 64)]
_WARP_TILES += [(128, 64, 64, 32), (64, 128, 32, 64), (128, 64, 32, 32), (64, 64, 32, 32), (128, 64, 16, 64)]
_WARP_TILES += [(128, 32, 32, 32), (64, 32, 16, 32), (32, 64, 16, 32), (128, 16, 32, 16), (64, 16, 16, 16)]
_WARP_TILES += [(64, 8, 16, 8), (128, 8, 32, 8), (16, 128, 16, 32), (8, 128, 8, 32), (32, 32, 16, 16)]
_MAX_PARTIAL_BYTES = 16 << 20
_LARGE_OUTPUT_BYTES = 24 << 20  # too large for the next kernel to find in L2


@dataclass(frozen=True)
class Target:
    arch: Arch
    multiprocessors: int

    @classmethod
    def typical(cls, arch: Arch) -> "Target":
        return cls(arch, arch.multiprocessors)


@dataclass(frozen=True)
class Candidates:
    workload: Workload
    target: Target
    multiply: Multiply
    swap: bool

    def outlines(self) -> Iterator[Plan]:
        """Each legal tiling and division of the work, with a plain guess at the rest."""
        outlines = self._warpgroup_outlines() if self.multiply.threads == 128 else self._warp_outlines()
        for schedule in outlines:
            plan = self._plan(schedule)
            if stages := self._stage_counts(plan):
                plan = self._plan(self._gridded(plan, stages[0]))
                if not plan.fault():
                    yield plan

    def variants(self, outline: Plan) -> Iterator[Plan]:
        """The outline with each legal depth of pipeline, and then with one other choice changed."""
        s = outline.schedule
        for block_k in self._depths():
            if block_k >= 2 * max(self.workload.k, s.block_k):
                continue
            deeper = self._plan(replace(s, block_k=block_k))
            for stages in self._stage_counts(deeper):
                base = self._gridded(deeper, stages)
                for change in [{}, *self._changes(outline, plain=block_k == s.block_k)]:
                    if not (plan := self._plan(replace(base, **change))).fault():
                        yield plan

    def _changes(self, outline: Plan, *, plain: bool) -> Iterator[dict[str, Any]]:
        s = outline.schedule
        if not plain:
            return
        if s.stream_b:
            yield {"stream_b": False}
        if outline.warpgroup and outline.x.block == 128 and not s.pingpong:
            yield {"warp_n" if s.swap else "warp_m": 128}
        if outline.y.clusters > 1 and outline.tiles > self.target.multiprocessors:
            yield from ({"band": band} for band in (s.band // 2, s.band * 2) if 0 < band < 2 * outline.x.clusters)
        if outline.warpgroup and s.store != "direct" and min(s.block_m, s.block_n) <= 32:
            yield {"store": "direct"}
        if not outline.warpgroup and min(outline.a.width, outline.b.width) == 16 and not self.workload.packed_operand:
            yield {"a_offset_factor": s.a_offset_factor // 2, "b_offset_factor": s.b_offset_factor // 2}
        if self.multiply.family == "mma" and self.multiply.bits < 64:
            yield {"matrices": 2}

    def _plan(self, schedule: Schedule) -> Plan:
        return Plan(self.workload, self.target.arch, schedule)

    def _schedule(self, block: tuple[int, int], warp: tuple[int, int], **choices: Any) -> Schedule:
        d = self.workload.operand("d")
        widest = 128 // self.multiply.bits
        choices = {"a_offset_factor": widest, "b_offset_factor": widest} | choices
        return Schedule(
            self.multiply.name,
            block_m=block[self.swap],
            block_n=block[not self.swap],
            block_k=self._depths()[0],
            warp_m=warp[self.swap],
            warp_n=warp[not self.swap],
            stages=2,
            d_offset_factor=d.aligned_bytes * 8 // d.bits,
            swap=self.swap,
            **choices,
        )

    def _depths(self) -> list[int]:
        """Steps along K, the usual one first."""
        packing, row = packing_of(self.workload), 1024 // self.multiply.bits
        if packing:
            return [packing.unit_k, 2 * packing.unit_k]
        if self.multiply.threads == 1:
            return [row // 2, row]  # a step is unrolled, and more would overflow the instruction cache
        return [row, 2 * row, 4 * row, 8 * row] if self.multiply.threads == 128 else [row, row // 2, 2 * row]

    def _extents(self) -> tuple[int, int]:
        w = self.workload
        return (w.n, w.m) if self.swap else (w.m, w.n)

    def _slices(self, tiles: int, waves: tuple[int, ...]) -> set[int]:
        """Divisions of K across the chip that fill it so many times, while the partial sums stay small."""
        w = self.workload
        most = min(ceil_div(w.k, self._depths()[0]) // 4, _MAX_PARTIAL_BYTES // (4 * w.m * w.n * w.batch))
        return {1} | {max(1, min(most, wave * self.target.multiprocessors // tiles)) for wave in waves}

    def _warpgroup_outlines(self) -> Iterator[Schedule]:
        (extent_x, extent_y), width, w = self._extents(), self.multiply.shape.n, self.workload
        chip, d = self.target.multiprocessors, w.operand("d")
        aligned = d.aligned_bytes == 16 and w.n * d.bits % 128 == 0  # TMA writes a row's last 16 bytes whole
        for (rows, group_rows, pingpong), cluster in product(_WARPGROUP_ROWS, _CLUSTERS):
            along_x, along_y = ceil_div(extent_x, rows), ceil_div(extent_y, width)
            tiles, sharers = along_x * along_y * w.batch, cluster[0] * cluster[1]
            if rows >= extent_x + 64 or along_x < cluster[0] or along_y < cluster[1] or (pingpong and tiles <= chip):
                continue
            if (rows, group_rows) == (256, 64) and not w.packed_operand:
                continue  # four groups pay only when they unpack, and so wait, in turn
            if sharers > 1 and min(extent_x, extent_y) <= 16 and not w.group_size:
                continue  # the tile that multicast would share is next to nothing
            splits = [(1, slices) for slices in self._slices(tiles, (1, 2)) if slices > MAX_CLUSTER or slices == 1]
            most = chip * (4 if width <= 32 else 1)
            splits += [(split, 1) for split in range(2, MAX_CLUSTER // sharers + 1) if tiles * split <= most]
            cluster_m, cluster_n = cluster[:: -1 if self.swap else 1]
            for split, slices in splits:
                if pingpong and split * slices > 1:
                    continue
                yield self._schedule(
                    (rows, width),
                    (group_rows, width),
                    store="direct" if split * slices > 1 else "tma" if aligned else "staged",
                    cluster_m=cluster_m,
                    cluster_n=cluster_n,
                    split_k=split,
                    slices_k=slices,
                    band=max(1, 2048 // (rows * cluster[0])),
                    blocks=chip if split == 1 and tiles * slices > chip else 0,
                    pingpong=pingpong,
                    stream_b=(along_y if self.swap else along_x) <= cluster_m,
                    stream_d=aligned and d.total_bytes > _LARGE_OUTPUT_BYTES,
                )

    def _warp_outlines(self) -> Iterator[Schedule]:
        extent_x, extent_y = self._extents()
        padding = 16 if self.multiply.family == "wmma" else 32 if self.multiply.name.endswith("f64") else 0
        for block_x, block_y, warp_x, warp_y in _WARP_TILES:
            if block_x >= 2 * max(64, extent_x) or block_y >= 2 * max(64, extent_y):
                continue
            tiles = ceil_div(extent_x, block_x) * ceil_div(extent_y, block_y) * self.workload.batch
            for a, b, slices in product(self._factors("a"), self._factors("b"), self._slices(tiles, (1, 2, 4))):
                yield self._schedule(
                    (block_x, block_y),
                    (warp_x, warp_y),
                    a_offset_factor=a,
                    b_offset_factor=b,
                    slices_k=slices,
                    padding=padding if self.multiply.threads > 1 else 0,
                )

    def _factors(self, name: Literal["a", "b"]) -> set[int]:
        """Copies of 16 bytes, after repacking if need be; or as wide as the operand allows where it lies."""
        operand, bits = self.workload.operand(name), self.multiply.bits
        if name == self.workload.packed_operand or must_repack(operand, bits) or self.workload.k == 0:
            return {128 // bits}
        return {128 // bits, operand.aligned_bytes * 8 // bits}

    def _stage_counts(self, plan: Plan) -> list[int]:
        """The deepest rings that let 1, 2 or more blocks share a multiprocessor, the likeliest first."""
        s = plan.schedule
        steps = ceil_div(plan.steps, s.split_k * s.slices_k)
        rounds = ceil_div(plan.tiles, self.target.multiprocessors)
        if plan.warpgroup:
            useful = min(16, max(2, steps * (rounds if s.split_k == 1 else 1)))
        else:
            useful = min(6, max(2, steps + 1)) if plan.asynchronous else 2
        counts: dict[int, int] = {}
        for resident in (n for n in (1, 2, 3, 4) if plan.fits_registers(n) and n <= 2 * rounds):
            limit = plan.shared_limit(resident)
            stages = next((n for n in range(useful, 1, -1) if plan.shared_bytes_with(n) <= limit), 0)
            if stages >= (2 if resident == 1 and not plan.warpgroup else min(3, useful)):
                counts[resident] = stages
        likeliest = sorted(counts, key=lambda resident: abs(resident - rounds))
        return list(dict.fromkeys(counts[resident] for resident in likeliest))

    def _gridded(self, plan: Plan, stages: int) -> Schedule:
        """Sets the stages, and with them the size of a persistent grid."""
        schedule = replace(plan.schedule, stages=stages)
        if not schedule.blocks:
            return schedule
        usable = usable_multiprocessors(self.target.multiprocessors, plan.cluster)
        return replace(schedule, blocks=usable * self._plan(schedule).resident // plan.cluster * plan.cluster)

"""What a kernel template is given when it is asked for its schedules."""

from dataclasses import dataclass
from typing import Any

from gemmsmith.intrins.intrinsic import Multiply
from gemmsmith.tuner.codegen.side import stored_bits
from gemmsmith.tuner.codegen.target import Target
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.operand import ceil_div
from gemmsmith.tuner.workload.routing import busiest, expected_tiles

MAX_PARTIAL_BYTES = 16 << 20
FEWEST_STEPS = 4  # in a slice of K


def extents_of(workload: Workload) -> tuple[int, int]:
    """The rows of A, or of a busy group, and the columns of B."""
    w = workload.gemms[0]
    return busiest(w.m, w.groups) if w.groups > 1 else w.m, w.b_columns


@dataclass(frozen=True)
class Outliner:
    workload: Workload
    target: Target
    multiply: Multiply
    swap: bool
    depths: list[int]  # steps along K, the usual one first

    @property
    def extents(self) -> tuple[int, int]:
        """Along X and Y."""
        rows, columns = extents_of(self.workload)
        return (columns, rows) if self.swap else (rows, columns)

    def tiles(self, block_x: int, block_y: int) -> int:
        w = self.workload.gemms[0]
        rows, columns = (block_y, block_x) if self.swap else (block_x, block_y)
        strips = round(expected_tiles(w.m, w.groups, rows)) if w.groups > 1 else ceil_div(w.m, rows)
        return strips * ceil_div(w.b_columns, columns) * w.batch

    @property
    def divides_k(self) -> bool:
        return self.workload.gate == "none" and self.workload.groups == 1 and not self.workload.sums_in_one_order

    def schedule(self, block: tuple[int, int], warp: tuple[int, int], **choices: Any) -> Schedule:
        """From tiles along X and Y, with the widest copies unless `choices` say otherwise."""
        d = self.workload.operand("d")
        choices = {
            f"{name}_offset_factor": 128 // stored_bits(self.workload, name, self.multiply) for name in "ab"
        } | choices
        return Schedule(
            self.multiply.name,
            block_m=block[self.swap],
            block_n=block[not self.swap],
            block_k=self.depths[0],
            warp_m=warp[self.swap],
            warp_n=warp[not self.swap],
            stages=2,
            d_offset_factor=d.aligned_bytes * 8 // d.bits,
            swap=self.swap,
            **choices,
        )

    def slices(self, tiles: int, waves: tuple[int, ...]) -> set[int]:
        """Divisions of K across the chip that fill it so many times, while the partial sums stay small."""
        if not self.divides_k:
            return {1}
        w = self.workload
        most = min(ceil_div(w.k, self.depths[0]) // FEWEST_STEPS, MAX_PARTIAL_BYTES // (4 * w.m * w.n * w.batch))
        return {1} | {max(1, min(most, wave * self.target.multiprocessors // tiles)) for wave in waves}

"""What a skeleton is given when it is asked for its schedules."""

from dataclasses import dataclass
from typing import Any

from gemmsmith.intrins.intrinsic import Multiply
from gemmsmith.tuner.codegen.target import Target
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.operand import ceil_div

MAX_PARTIAL_BYTES = 16 << 20
FEWEST_STEPS = 4  # in a slice of K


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
        w = self.workload
        return (w.n, w.m) if self.swap else (w.m, w.n)

    def schedule(self, block: tuple[int, int], warp: tuple[int, int], **choices: Any) -> Schedule:
        """From tiles along X and Y, with the widest copies unless `choices` say otherwise."""
        d, widest = self.workload.operand("d"), 128 // self.multiply.bits
        choices = {"a_offset_factor": widest, "b_offset_factor": widest} | choices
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
        w = self.workload
        most = min(ceil_div(w.k, self.depths[0]) // FEWEST_STEPS, MAX_PARTIAL_BYTES // (4 * w.m * w.n * w.batch))
        return {1} | {max(1, min(most, wave * self.target.multiprocessors // tiles)) for wave in waves}

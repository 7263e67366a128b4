"""How an elastic kernel cuts M into tiles, for the cost model and certification. Its own rule is in `tiling.cuh`."""

from functools import cache
from typing import NamedTuple

from gemmsmith.tuner.workload.operand import ceil_div

MOST_PIECES = 4  # of a tile in the last wave. A shorter piece takes as long, to load B
COARSE_STEP = 32  # rows


@cache
def heights_of(block: int, step: int, *, coarse_below_half: bool) -> tuple[int, ...]:
    """Those that have a main loop. Each takes time to compile, and an elastic tile is seldom cut to half or less."""
    coarse = range(1, block // 2 + 1) if coarse_below_half and step < COARSE_STEP else ()
    return *(rows for rows in range(step, block, step) if rows not in coarse or rows % COARSE_STEP == 0), block


class Cut(NamedTuple):
    tiles: int  # of whole clusters, with each piece counted
    rows: float  # in a tile of the busiest block, on average


class Elastic(NamedTuple):
    step: int  # rows
    heights: tuple[int, ...]  # a tile takes as long as the first of these that holds it
    cluster: int  # blocks along M
    across: int  # tiles along N
    wave: int  # clusters that run at once

    @property
    def block(self) -> int:
        return self.heights[-1]

    def cut(self, m: int) -> Cut:
        steps = ceil_div(m, self.step)
        most = ceil_div(steps, self.cluster)
        waves = ceil_div(ceil_div(m, self.block * self.cluster) * self.across, self.wave)
        strips, whole = min(waves * self.wave // self.across, most), (waves - 1) * self.wave
        left, parts = strips * self.across - whole, strips * self.cluster
        pieces = min(self.wave // left, most // strips, MOST_PIECES)
        busiest = ceil_div(steps * ((waves - 1) * pieces + 1), parts * pieces)
        rows = busiest * self.step / waves
        return Cut(whole + left * pieces, rows if 2 * rows > self.block else min(h for h in self.heights if h >= rows))

    def edge_case_calls(self) -> list[tuple[int, int]]:
        """Each an M and a grid. Together they give a tile every step of its height, and cut one into pieces.

        A whole GPU could take very many rows to get there. A wave of two strips has a height for each, and a wave that
        is one tile short of a strip leaves that tile to cut. Stored kernels may have loops at any of those steps.
        """
        strip = self.across * self.cluster
        lower = range(1, self.block // self.step + 1, 2)
        calls = [(min((2 * steps + 1) * self.step, 2 * self.block) * self.cluster - 3, 2 * strip) for steps in lower]
        return calls + [(self.block * self.cluster - 3, strip - self.cluster)] * (self.across > 2)

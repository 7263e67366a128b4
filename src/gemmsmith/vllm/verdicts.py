"""Which values of M a function takes from vLLM."""

from bisect import bisect_left
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import groupby, pairwise
from statistics import geometric_mean

from gemmsmith.tuner.workload.spec import Spec

WIN = 1.01  # the least speedup that is not noise
TIE = 0.99
LARGEST_DECODE = 256  # of the values of M that count as decoding, when one choice has to serve all


@dataclass(frozen=True)
class Verdict:
    sizes: tuple[int, ...]  # rising
    wins: tuple[bool, ...]
    everywhere: bool = False

    @classmethod
    def by_size(cls, speedups: Mapping[int, float], captured: Collection[int]) -> "Verdict":
        """Above the sizes of CUDA graphs a draw is enough, since handing a call back to vLLM costs host time."""
        sizes, largest = tuple(sorted(speedups)), max(captured, default=0)
        return cls(sizes, tuple(speedups[m] >= (WIN if m <= largest else 1) for m in sizes))

    @classmethod
    def for_all(cls, speedups: Mapping[int, float]) -> "Verdict":
        """For a layer that cannot go back to vLLM: it must win on the whole, and lose neither decode nor prefill."""
        phases = groupby(sorted(speedups), lambda m: m <= LARGEST_DECODE)
        holds = all(geometric_mean(speedups[m] for m in sizes) >= TIE for _, sizes in phases)
        return cls((), (), everywhere=holds and geometric_mean(speedups.values()) >= WIN)

    def takes(self, m: int) -> bool:
        """An M that was not raced needs a win on both sides of it."""
        if self.everywhere:
            return True
        above = bisect_left(self.sizes, m)
        if above == len(self.sizes) or not self.wins[above]:
            return False
        return self.sizes[above] == m or (above > 0 and self.wins[above - 1])

    def __bool__(self) -> bool:
        return self.everywhere or any(self.wins)

    def __str__(self) -> str:
        runs = [
            [m for m, _ in run]
            for won, run in groupby(zip(self.sizes, self.wins, strict=True), lambda pair: pair[1])
            if won
        ]
        spans = ", ".join(f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
        return "every M" if self.everywhere else f"M = {spans}" if spans else "no M"


def sizes_to_race(captured: Collection[int], largest: int) -> list[int]:
    """Those that vLLM captures and, above them, each M that a range is tuned at and an odd one halfway to the next."""
    tuned = [w.m for w in Spec.parse({"m": f"1..{largest}", "n": 1, "k": 1}).workloads]
    between = [(low + high) // 2 + 1 for low, high in pairwise(tuned)]
    above = (m for m in (*tuned, *between) if m > max(captured, default=0))
    return sorted(m for m in {1, *captured, *above, largest} if m <= largest)

"""The pass that makes A ready for a GEMM, in workspace: `kernels/quantise.cuh`, or `kernels/reorder.cuh`."""

from dataclasses import dataclass
from math import gcd

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.tuner.codegen.constants import Constants
from gemmsmith.tuner.workload.fields import SCALE_BLOCK, Workload
from gemmsmith.tuner.workload.operand import ceil_div

THREADS = 256
LOADS = 2  # that each thread has in flight, where a segment is long enough
_LARGEST = {"e4m3": 448, "e5m2": 57344, "s8": 127}


@dataclass(frozen=True)
class Preparing:
    part: Workload  # with A as it is given
    gemm: Workload

    @property
    def file(self) -> str:
        return "reorder.cuh" if self.part.act_order else "quantise.cuh"

    @property
    def finds_scales(self) -> bool:
        return self.part.a_from != "none" and self.part.scale != "tensor"

    @property
    def segments(self) -> int:
        """Of each row. A team of threads takes one."""
        return ceil_div(self.part.k, self._segment)

    @property
    def threads(self) -> int:
        return max(THREADS, self._team)

    @property
    def teams(self) -> int:
        """In each block."""
        return self.threads // self._team

    def constants(self) -> Constants:
        w = self.part
        return {
            "Given": w.given_a_dtype,
            "PITCH": 2 * w.operand("a").ld,
            "LDD": self.gemm.operand("a").ld,
            "RUN": self._run,
            "SEGMENT": self._segment,
            "TEAM": self._team,
            "THREADS": self.threads,
            "MANTISSA": DTYPES[w.a_dtype].mantissa,
            "LARGEST": _LARGEST.get(w.a_dtype, 0),
        }

    @property
    def _segment(self) -> int:
        return self.part.k if self.part.scale == "row" else SCALE_BLOCK

    @property
    def _run(self) -> int:
        """The elements of each load."""
        return gcd(self.part.operand("a").aligned_bytes // 2, self.part.k)

    @property
    def _team(self) -> int:
        """A power of two: part of a warp, or a whole block."""
        if self.part.act_order:
            return SCALE_BLOCK // 8
        wanted = 1 << (ceil_div(self._segment, self._run * LOADS) - 1).bit_length()
        return min(wanted, 32) if wanted < THREADS else min(wanted, 1024)


def preparing_of(part: Workload, gemm: Workload) -> Preparing | None:
    return Preparing(part, gemm) if part.a_from != "none" or part.act_order else None

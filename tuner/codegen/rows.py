"""How threads divide a tile whose epilogue goes by rows: the struct `Row` of kernels/row_epilogue.cuh."""

from functools import lru_cache
from math import gcd
from typing import NamedTuple

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.tuner.codegen.constants import Constants
from gemmsmith.tuner.epilogue.cuda_rows import differs_in_a_run, fetched_loads, kept_nodes
from gemmsmith.tuner.epilogue.graph import MOST_IN_A_RUN, Epilogue
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.operand import ceil_div

REDUCE_THREADS = 256
MOST_AHEAD = 4  # runs whose inputs a thread fetches together
FETCHING_REGISTERS = 20  # that it may spend on them. It holds those of two rounds
WORKING_REGISTERS = 24
MOST_REGISTERS = 64  # that are counted. An epilogue that needs more spills, rather than have no schedule


class Crew(NamedTuple):
    """The threads that share some rows of a tile through shared memory."""

    threads: int
    lines: int  # its rows
    staged: int  # how many of them its buffer holds at a time
    stride: int = 0  # of that buffer, in sums
    early: bool = False  # it has the registers to fetch its first inputs before the main loop


class Rows:
    def __init__(self, workload: Workload, epilogue: Epilogue, schedule: Schedule, crew: Crew) -> None:
        self._workload, self._epilogue, self._schedule, self.crew = workload, epilogue, schedule, crew
        self.width = schedule.block_n * workload.n // workload.b_columns
        self.run = gcd(MOST_IN_A_RUN, self.width)
        self.lanes = power_of_two_from(self.width // self.run)
        self.segments = ceil_div(workload.n, self.width)

    def fault(self) -> str | None:
        if self.width % self._epilogue.widest_block:
            return "a tile would end inside one of the epilogue's blocks of columns"
        if self._epilogue.row_reductions and self._workload.batch_invariant and self.width & (self.width - 1):
            return "a row's batch-invariant sum needs tiles whose width is a power of two"
        return None

    @property
    def ahead(self) -> int:
        turns = power_of_two_from(ceil_div(self.crew.staged * self.lanes, self.crew.threads))
        affordable = power_of_two_from(FETCHING_REGISTERS // max(1, _registers(self._epilogue)[0]) + 1) // 2
        return max(1, min(MOST_AHEAD, turns, affordable))

    @property
    def registers(self) -> int:
        fetched, kept = _registers(self._epilogue)
        return min(MOST_REGISTERS, WORKING_REGISTERS + 2 * self.ahead * fetched + kept)

    @property
    def of_a_block(self) -> int:
        """The rows that one block of `finish_whole_rows` takes."""
        return max(1, REDUCE_THREADS // (self.segments * self.lanes))

    @property
    def part_bytes(self) -> int:
        """Of workspace, for each row of A."""
        w = self._workload
        return w.batch * len(self._epilogue.row_reductions) * self.segments * (8 if w.out_dtype == "f64" else 4)

    def constants(self) -> Constants:
        return {
            "WIDTH": self.width,
            "RUN": self.run,
            "LANES": self.lanes,
            "SEGMENTS": self.segments,
            "REDUCTIONS": len(self._epilogue.row_reductions),
            "HAS_OUTPUTS": bool(self._epilogue.row_stores),
            "OF_A_BLOCK": self.of_a_block,
            "CREW": self.crew.threads,
            "LINES": self.crew.lines,
            "STAGED": self.crew.staged,
            "STRIDE": self.crew.stride,
            "AHEAD": self.ahead,
            "STREAMED": self._schedule.stream_d,
            "EARLY": self.crew.early,
        }


def power_of_two_from(number: int) -> int:
    return 1 << (number - 1).bit_length()


@lru_cache(maxsize=256)
def _registers(epilogue: Epilogue) -> tuple[int, int]:
    """For one run's inputs, and for what is the same in every row. D's type is taken to have 16 bits."""
    fetched = sum(
        MOST_IN_A_RUN * (16 if load.tensor.dtype == "out" else DTYPES[load.tensor.dtype].bits) // 32
        if differs_in_a_run(load)
        else 1
        for load in fetched_loads(epilogue)
    )
    return fetched, MOST_IN_A_RUN * sum(map(differs_in_a_run, kept_nodes(epilogue)))

"""How long measuring takes, and so how much of it tuning can afford. It needs no GPU."""

from math import ceil

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.roofline import least_bytes

LONG_US = 1000  # of one launch. It averages over the clock's steps, as many short ones would


def perfect_us(workload: Workload) -> float:
    """About the least that a launch could take on an H100."""
    return max(workload.operations * max(8, DTYPES[workload.a_dtype].bits) / 12e9, least_bytes(workload) / 3e6)


def affordable(rounds: int, workload: Workload) -> int:
    """Long launches get fewer rounds, down to a third, and never fewer than two."""
    return max(2, ceil(rounds * max(1 / 3, min(1, LONG_US / max(1, perfect_us(workload))))))

"""The GPU that a schedule is made for, and what its multiprocessors can hold."""

from dataclasses import dataclass

from gemmsmith.intrins.arch import Arch
from gemmsmith.tuner.workload.operand import round_up

REGISTER_FILE = 65536
MAX_REGISTERS = 255
MAX_CLUSTER = 8  # the most that every Hopper card grants
UNLUCKY_GPCS = (18, 18, 18, 18, 18, 16, 16, 10)  # the multiprocessors in each, of an H100. Cards differ


@dataclass(frozen=True)
class Target:
    arch: Arch
    multiprocessors: int

    @classmethod
    def typical(cls, arch: Arch) -> "Target":
        return cls(arch, arch.multiprocessors)


def usable_multiprocessors(multiprocessors: int, cluster: int) -> int:
    """A cluster lies within one GPC, so large ones leave some idle."""
    if cluster <= 2:
        return multiprocessors
    return sum(size // cluster for size in UNLUCKY_GPCS) * multiprocessors // sum(UNLUCKY_GPCS) * cluster


def even_share(threads: int) -> int:
    """Registers for each thread. They are dealt to a multiprocessor's four quarters, in eights."""
    return min(MAX_REGISTERS, REGISTER_FILE // round_up(threads, 128) // 8 * 8)

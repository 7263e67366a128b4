"""A schedule: every choice that turns a workload into one kernel."""

from dataclasses import dataclass
from typing import Literal

from gemmsmith.intrins.catalogue import MULTIPLY


@dataclass(frozen=True, slots=True)
class Schedule:
    """Sizes are in elements. A field added later needs a default that means what older kernels did."""

    intrinsic: str
    block_m: int
    block_n: int
    block_k: int
    warp_m: int  # the tile of a warp, or of a warpgroup for wgmma
    warp_n: int
    stages: int
    a_offset_factor: int  # that copies rely on; above what the operand has, it is repacked first
    b_offset_factor: int
    d_offset_factor: int
    swap: bool = False  # B feeds the instruction's A side
    padding: int = 0  # bytes after each row in shared memory; 0 swizzles instead
    matrices: int = 4  # moved by one ldmatrix or stmatrix
    store: Literal["direct", "staged", "tma"] = "staged"
    cluster_m: int = 1  # blocks along M that share a tile of B by multicast
    cluster_n: int = 1
    split_k: int = 1  # blocks of a cluster that divide K, and sum in shared memory
    slices_k: int = 1  # parts of K across the whole chip, summed by a second launch
    band: int = 8  # tiles along the instruction's A side that are visited together
    blocks: int = 0  # of a persistent grid; 0 gives each tile its own
    pingpong: bool = False  # two warpgroups take tiles in turn
    stream_b: bool = False  # B is marked to leave L2 first
    stream_d: bool = False
    elastic: bool = False  # tiles are cut shorter than `block_m` where that fills the waves of a call's M
    tma_producer: bool = False  # mma is fed by a warp that runs TMA, as wgmma always is, and not by cp.async

    @property
    def family(self) -> str:
        return MULTIPLY[self.intrinsic].family

    @property
    def tiling(self) -> tuple[int, ...]:
        """Schedules that share it divide the work alike, so their times move together."""
        tile = self.block_m, self.block_n, self.cluster_m, self.cluster_n, self.split_k
        return *tile, self.pingpong, self.elastic, self.tma_producer

    @property
    def unwritten(self) -> set[str]:
        """Fields that stored manifests lack. At their defaults they are left out, so that those keep their text."""
        return set() if self.tma_producer else {"tma_producer"}

    def describe(self) -> str:
        """The schedule in one short line."""
        extras = {
            "swapped": self.swap,
            f"cluster {self.cluster_m}x{self.cluster_n}": self.cluster_m * self.cluster_n > 1,
            f"split {self.split_k}": self.split_k > 1,
            f"{self.slices_k} slices": self.slices_k > 1,
            "ping-pong": self.pingpong,
            "elastic": self.elastic,
            "TMA": self.tma_producer,
        }
        tile = f"{self.family} {self.block_m}x{self.block_n}x{self.block_k}"
        return ", ".join([tile, f"{self.stages} stages", *(text for text, applies in extras.items() if applies)])

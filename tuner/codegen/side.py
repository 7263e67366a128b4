"""An operand as the main loop sees it. X feeds the instruction's A side, and Y its B side."""

from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith.intrins.intrinsic import Multiply
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.operand import Operand
from gemmsmith.tuner.workload.packing import Packing

SWIZZLE_BYTES = 128
LONGEST_SHIFTED_LINE = 32 * 16  # bytes, which one warp copies at once


class Panels(NamedTuple):
    """How a dense tile lies in shared memory, in bytes: its lines are cut into panels, side by side."""

    width: int
    line_stride: int
    stride: int


NO_PANELS = Panels(0, 0, 0)


@dataclass(frozen=True, kw_only=True)
class Side:
    operand: Operand
    extent: int  # the rows of A or of a busy group, or the columns of B
    block: int
    warp: int
    cluster: int  # blocks of a cluster along this side
    clusters: int  # that cover it: with groups, all their rows under a typical routing
    bits: int
    tile_bytes: int
    k_major: bool = True
    width: int = 16  # bytes: the alignment that its copies rely on
    shifted: bool = False  # that is too little for cp.async: see kernels/copy_loader.cuh
    packing: Packing | None = None
    repacked: bool = False  # at the tuned M
    quantised: bool = False  # threads turn it into fragments of a wider type
    gathered: bool = False  # each row comes from its token
    separate: bool = False  # each projection's rows are an array of their own
    gate_run: int = 0  # so many gate columns lie together in a tile, and then their up columns
    lines: int = 0  # a dense tile is `lines` runs of `line_bytes`
    line_bytes: int = 0
    panels: Panels = NO_PANELS

    @property
    def copy_bytes(self) -> int:
        return 16 if self.shifted else self.width

    @property
    def widened(self) -> bool:
        """Whether it is FP8 that threads read as it lies, for a 16-bit instruction."""
        return self.quantised and not self.packing


def stored_bits(workload: Workload, name: str, multiply: Multiply) -> int:
    """Of an element of a dense operand, in shared memory."""
    return 8 if name == "b" and workload.weights_only and not workload.group_size else multiply.bits


def in_halves(workload: Workload) -> bool:
    """Whether a kernel finds B's gate and up columns in separate halves. Packing interleaves them."""
    return workload.gate == "halves" and workload.packed_operand != "b"


def must_repack(operand: Operand, bits: int) -> bool:
    """Whether an instruction on elements of `bits` cannot read this operand where it lies, at any alignment."""
    ends_in_half_a_byte = operand.bits == 4 and operand.length % 2 == 1
    return operand.bits != bits or (bits != 16 and not operand.k_major) or ends_in_half_a_byte

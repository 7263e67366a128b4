"""The constants of the pass that aligns, transposes or widens an operand. `kernels/repack.cuh` is the pass."""

from dataclasses import dataclass
from math import gcd

from gemmsmith.tuner.codegen.side import Side

REPACK_THREADS = 256
PITCH_BYTES = 128  # of the copy: whole cache lines


@dataclass(frozen=True)
class Repacking:
    transpose: bool
    width: int  # bytes of each load
    tile_lines: int
    tile_length: int


def m_multiple(side: Side) -> int:
    """What M must be a multiple of for the operand to be read where it lies, when its alignment follows M."""
    in_place = not side.repacked and not side.packing and side.operand.lines > 0
    return side.width * 8 // side.bits if in_place and side.operand.ld_follows_m else 1


def repacking_of(side: Side) -> Repacking | None:
    """None if no call repacks this operand."""
    operand = side.operand
    if not side.repacked and m_multiple(side) == 1:
        return None
    if side.k_major != operand.k_major:
        edge = 32 if operand.bits == 64 else 64  # the tiles of both operands must fit in 48 KiB
        return Repacking(True, max(1, operand.bits // 8), edge, edge)
    length = 1 if operand.runs_along_m else operand.length  # M may be anything
    width = gcd(operand.aligned_bytes, length * operand.bits // 8) if length * operand.bits % 8 == 0 else 1
    if side.bits != operand.bits:
        width = {2: 1, 16: 8}.get(width, width)
    lines = 16 if width >= 8 else 64  # 4 or 16 loads in flight for each thread
    return Repacking(False, width, lines, 64 * width * 8 // operand.bits)

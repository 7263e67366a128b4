"""The sizes of packed operands. `kernels/packed.cuh` and `kernels/w4a8.cuh` have their layout."""

from dataclasses import dataclass
from typing import Literal

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.operand import ceil_div
from gemmsmith.tuner.workload.rules import GROUP_SIZES

UNIT_ROWS = 64
UNITS_A_STEP = 4  # the most that one step of K may span; each block of rows is padded to a multiple


@dataclass(frozen=True)
class Packing:
    kind: Literal["sparse", "quantised"]
    unit_k: int
    unit_bytes: int
    units: int  # for each block of rows
    group: int  # how much of a unit's K shares a scale
    format: str

    @property
    def block_bytes(self) -> int:
        return self.units * self.unit_bytes


def packing_of(workload: Workload) -> Packing | None:
    if not (name := workload.packed_operand):
        return None
    dtype = workload.operand(name).dtype
    bits, shape = DTYPES[dtype].bits, f"k{workload.k}" + (f"-n{workload.b_columns}" if name == "b" else "")
    shape += "-halves" if name == "b" and workload.gate == "halves" else ""  # which packing interleaves
    kind: Literal["sparse", "quantised"]
    if workload.group_size:
        kind, unit_k = "quantised", 128
        group = workload.group_size if workload.group_size in GROUP_SIZES or workload.scale_dtype else unit_k
        shifts = 0
        if workload.w4a8 and workload.scale_dtype:  # a unit has one scale, and a byte for each of its groups
            group, shifts = unit_k, unit_k // group
        unit_bytes = UNIT_ROWS * (unit_k * bits // 8 + unit_k // group * 2 * (1 + workload.zero_point) + shifts)
        details = f"{workload.a_dtype}-g{workload.group_size}{'-zeros' if workload.zero_point else ''}"
        details += "-ordered" * workload.act_order + f"-e{workload.groups}" * (workload.groups > 1)
    else:
        kind, unit_k, group, details = "sparse", 1024 // bits, 0, name
        unit_bytes = UNIT_ROWS * (64 + (8 if bits == 16 else 16))
    units = ceil_div(workload.k, unit_k * UNITS_A_STEP) * UNITS_A_STEP
    return Packing(kind, unit_k, unit_bytes, units, group, f"{kind}1-{dtype}-{details}-{shape}")


def packed_bytes(workload: Workload) -> int:
    """Of the units of one matrix of B."""
    packing = packing_of(workload)
    return ceil_div(workload.b_columns, UNIT_ROWS) * packing.block_bytes if packing else 0

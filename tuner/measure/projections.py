"""Where each projection's arrays lie within those of the same GEMM with no `widths`, which the reference takes."""

from typing import NamedTuple

from gemmsmith.tuner.workload.arguments import projection_names
from gemmsmith.tuner.workload.fields import Workload


class Slice(NamedTuple):
    """In bytes."""

    whole: str  # the argument that it is a part of
    offset: int
    size: int


def slices_of(w: Workload) -> dict[str, Slice]:
    """By argument. The outputs lie one after another in D's memory, and not side by side."""
    out_bytes, column_bytes = w.operand("d").bits // 8, {}
    if w.separate_weights:
        column_bytes["b"] = w.k * w.operand("b").bits // 8
    if w.separate_weights and w.bias:
        column_bytes["bias"] = out_bytes
    if w.separate_outputs:
        column_bytes["d"] = w.m * out_bytes
    return {
        name: Slice(whole, columns.start * size, len(columns) * size)
        for whole, size in column_bytes.items()
        for name, columns in zip(projection_names(whole, len(w.projections)), w.projections, strict=True)
    }

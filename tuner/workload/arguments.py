"""The arrays that a call takes. Each is declared here once.

Both launchers' checks, the C struct, the kernel's parameters, the PyTorch operator, the tuner's inputs and the table in
the docs all follow from these declarations.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from gemmsmith.intrins.dtype import DTYPES, Type
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.operand import Operand, ceil_div


class Array(NamedTuple):
    """How an argument lies, at its workload's M. Strides count elements, or for a 4-bit type bytes."""

    dtype: Type
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int  # of its address, in bytes
    flat: bool = False  # it is contiguous, and dimensions of 1 may be added or left out


class Alternative(NamedTuple):
    """A second type that an argument may have. The kernel learns of it from `bit` of the call's `types`."""

    flag: str  # in C, after GEMMSMITH_
    bit: int
    dtype: Callable[[Workload], str]  # as array libraries name it
    element_bytes: int


@dataclass(frozen=True)
class Argument:
    name: str
    meaning: str
    applies: Callable[[Workload], bool]
    array: Callable[[Workload], Array]
    c_type: str = "void"  # what it points to in `gemmsmith_args`
    kernel_type: str = "Out"  # and in `Call`
    needed: bool = True  # by every call of a workload that it applies to
    positive: bool = False  # in tests
    alternative: Alternative | None = None


def matrix(operand: Operand, alignment: int | None = None) -> Array:
    length, ld = ceil_div(operand.length, operand.per_byte), operand.ld // operand.per_byte
    order = 1 if operand.layout == "row" else -1
    shape, strides = (operand.lines, length)[::order], (ld, 1)[::order]
    if operand.batch > 1:
        shape, strides = (operand.batch, *shape), (operand.stride // operand.per_byte, *strides)
    return Array(operand.dtype, shape, strides, alignment or operand.promised_bytes)


def dense(dtype: Type, *shape: int) -> Array:
    return Array(dtype, shape, packed_strides(shape), DTYPES[dtype].bits // 8, flat=True)


def packed_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(prod(shape[i + 1 :]) for i in range(len(shape)))


def _for_each(count: int, *shape: int) -> tuple[int, ...]:
    return (count, *shape) if count > 1 else shape


def _scale(w: Workload, extent: int) -> Array:
    return dense("f32", *_for_each(w.batch, extent)) if w.scale == "row" else dense("f32")


OPERANDS = (
    Argument("a", "the left factor", lambda w: True, lambda w: matrix(w.operand("a"))),
    Argument("b", "the right factor", lambda w: True, lambda w: matrix(w.operand("b"))),
    Argument("d", "the output", lambda w: True, lambda w: matrix(w.operand("d"))),
)
# `gemmsmith_args` has them in this order, so a new one goes at the end.
EXTRAS = (
    Argument(
        "c",
        "with add_c: laid out like D, which it may be. Not needed if beta is 0",
        applies=lambda w: w.add_c,
        array=lambda w: matrix(w.operand("d"), DTYPES[w.out_dtype].bits // 8),
        needed=False,
    ),
    Argument(
        "bias",
        "with bias: one for each column of B, and for each group, in D's type",
        applies=lambda w: w.bias,
        array=lambda w: dense(w.out_dtype, *_for_each(w.groups, w.b_columns)),
    ),
    Argument(
        "a_scale",
        "with scale: one f32, or one for each row of A",
        applies=lambda w: w.scale != "none",
        array=lambda w: _scale(w, w.m),
        c_type="float",
        kernel_type="float",
        positive=True,
    ),
    Argument(
        "b_scale",
        "with scale: one f32, or one for each column of B",
        applies=lambda w: w.scale != "none",
        array=lambda w: _scale(w, w.b_columns),
        c_type="float",
        kernel_type="float",
        positive=True,
    ),
    Argument(
        "offsets",
        "with groups and no top_k: int32 [groups], the row at which each group ends",
        applies=lambda w: w.groups > 1 and not w.top_k,
        array=lambda w: dense("s32", w.groups),
        c_type="int32_t",
        kernel_type="int",
    ),
    Argument(
        "ids",
        "with top_k: int32 or int64 [m, top_k], each token's experts. One outside 0..groups-1 adds nothing",
        applies=lambda w: bool(w.top_k),
        array=lambda w: dense("s32", w.m, w.top_k or 0),
        kernel_type="void",
        alternative=Alternative("IDS_INT64", 1 << 1, lambda w: "int64", 8),
    ),
    Argument(
        "weights",
        "with top_k: [m, top_k] in f32 or A's type, what each of those experts counts for",
        applies=lambda w: bool(w.top_k),
        array=lambda w: dense("f32", w.m, w.top_k or 0),
        kernel_type="void",
        positive=True,
        alternative=Alternative("WEIGHTS_LIKE_A", 1 << 2, lambda w: DTYPES[w.a_dtype].array, 2),
    ),
    Argument(
        "down",
        "with top_k: [groups, n, k], each expert's second matrix, laid out like B",
        applies=lambda w: bool(w.top_k),
        array=lambda w: matrix(w.down.operand("b")),
        kernel_type="void",
    ),
    Argument(
        "down_bias",
        "with top_k and bias: [groups, k], in D's type",
        applies=lambda w: bool(w.top_k) and w.bias,
        array=lambda w: dense(w.out_dtype, w.groups, w.k),
    ),
)
ARGUMENTS = (*OPERANDS, *EXTRAS)


def arrays_of(workload: Workload) -> dict[str, Array]:
    """Of each argument that applies. A packed operand is given as `pack` takes it."""
    return {each.name: each.array(workload) for each in ARGUMENTS if each.applies(workload)}

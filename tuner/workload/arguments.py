"""The arrays that a call takes. Each is declared here once.

Both launchers' checks, the kernel's parameters, the tuner's inputs and the table in the docs all follow from these
declarations.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from gemmsmith.intrins.dtype import DTYPES, Type
from gemmsmith.tuner.epilogue.functions import ACTIVATIONS
from gemmsmith.tuner.epilogue.graph import Tensor
from gemmsmith.tuner.workload.fields import MAX_PROJECTIONS, SCALE_BLOCK, Workload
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
    kernel_type: str = "Out"  # what it points to in `Call`
    needed: bool = True  # by every call of a workload that it applies to
    positive: bool = False  # in tests
    alternative: Alternative | None = None
    output: bool = False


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


def _a_scale(w: Workload) -> Array:
    shapes = {"row": _for_each(w.batch, w.m), "block": (w.m, ceil_div(w.k, SCALE_BLOCK))}
    return dense("f32", *shapes.get(w.scale, ()))


def _b_scale(w: Workload) -> Array:
    if w.scale == "block":
        blocks = ceil_div(w.k, SCALE_BLOCK), ceil_div(w.b_columns, SCALE_BLOCK)
        return matrix(Operand("b", "f32", *blocks, w.b_layout, None, w.groups, None, None), alignment=4)
    return dense("f32", *(_for_each(w.batch * w.groups, w.b_columns) if w.scale == "row" else _for_each(w.groups)))


def _b(w: Workload, projection: int = 0) -> Array:
    b = w.operand("b")
    return matrix(replace(b, columns=len(w.projections[projection])) if w.separate_weights else b)


def _bias(w: Workload, projection: int = 0) -> Array:
    return dense(
        w.out_dtype, *_for_each(w.groups, len(w.projections[projection]) if w.separate_weights else w.b_columns)
    )


def _d(w: Workload, projection: int = 0) -> Array:
    d = w.operand("d")
    return matrix(replace(d, columns=len(w.projections[projection])) if w.separate_outputs else d)


def _of_projection(index: int) -> tuple[Argument, ...]:
    """The first projection's are `b`, `bias` and `d`."""
    ordinal = ("first", "second", "third")[index]

    def has_weights(w: Workload) -> bool:
        return w.separate_weights and index < len(w.projections)

    return (
        Argument(
            f"b{index}",
            f"with widths and weights of 16 bits or more: the {ordinal} projection's B",
            applies=has_weights,
            array=lambda w: _b(w, index),
            kernel_type="char",
        ),
        Argument(
            f"bias{index}",
            f"with b{index} and bias: its bias",
            applies=lambda w: has_weights(w) and w.bias,
            array=lambda w: _bias(w, index),
        ),
        Argument(
            f"d{index}",
            f"with widths and no gate: the {ordinal} projection's D",
            applies=lambda w: w.separate_outputs and index < len(w.projections),
            array=lambda w: _d(w, index),
            output=True,
        ),
    )


def _of_activation(tensor: Tensor) -> Argument:
    def array(w: Workload) -> Array:
        dtype: Type = w.out_dtype if tensor.dtype == "out" else tensor.dtype
        if tensor.like_d:
            return matrix(replace(w.operand("d"), dtype=dtype), DTYPES[dtype].bits // 8)
        sizes = {"member": w.batch, "group": w.groups, "m": w.m, "n": w.b_columns}
        return dense(dtype, *(sizes[axis] for axis in tensor.axes if sizes[axis] > 1 or axis in ("m", "n")))

    return Argument(
        tensor.name,
        f"with an activation that takes it: [{', '.join(tensor.axes)}]",
        applies=lambda w: tensor in ACTIVATIONS[w.activation].tensors,
        array=array,
        kernel_type="Out" if tensor.dtype == "out" else "float",
    )


OPERANDS = (
    Argument("a", "the left factor", lambda w: True, lambda w: matrix(w.operand("a"))),
    Argument("b", "the right factor", lambda w: True, _b),
    Argument("d", "the output", lambda w: True, _d, output=True),
)
# Each of these is a field of `gemmsmith_args`.
FIELD_EXTRAS = (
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
        array=_bias,
    ),
    Argument(
        "a_scale",
        "with scale and an 8- or 4-bit A: one f32, [m], or [m, ceil(k/128)]. With a_from, only for scale=tensor",
        applies=lambda w: w.scales_a and (w.a_from == "none" or w.scale == "tensor"),
        array=_a_scale,
        kernel_type="float",
        positive=True,
    ),
    Argument(
        "b_scale",
        "with scale, for each group: one f32, [n], or [ceil(k/128), ceil(n/128)] laid out like B",
        applies=lambda w: w.scale != "none",
        array=_b_scale,
        kernel_type="float",
        positive=True,
    ),
    Argument(
        "offsets",
        "with groups and no top_k: int32 [groups], the row at which each group ends",
        applies=lambda w: w.groups > 1 and not w.top_k,
        array=lambda w: dense("s32", w.groups),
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
        alternative=Alternative("WEIGHTS_LIKE_A", 1 << 2, lambda w: DTYPES[w.given_a_dtype].array, 2),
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
    Argument(
        "down_scale",
        "with top_k and scale: as b_scale, for down",
        applies=lambda w: bool(w.top_k) and w.scale != "none",
        array=lambda w: _b_scale(w.down),
        kernel_type="float",
        positive=True,
    ),
)
# C callers give these, and any that is added later, by name in the struct's table of tensors.
NAMED_EXTRAS = (
    *(argument for index in range(1, MAX_PROJECTIONS) for argument in _of_projection(index)),
    *map(_of_activation, dict.fromkeys(tensor for activation in ACTIVATIONS.values() for tensor in activation.tensors)),
)
EXTRAS = (*FIELD_EXTRAS, *NAMED_EXTRAS)
ARGUMENTS = (*OPERANDS, *EXTRAS)
FACTORS = ("a", "b", "b1", "b2")  # which no output may be, since other tiles still read them


def arrays_of(workload: Workload) -> dict[str, Array]:
    """Of each argument that applies. A packed operand is given as `pack` takes it."""
    return {argument.name: argument.array(workload) for argument in ARGUMENTS if argument.applies(workload)}


def outputs_of(workload: Workload) -> list[str]:
    """In the order that a call returns them."""
    return [argument.name for argument in ARGUMENTS if argument.output and argument.applies(workload)]


def projection_names(name: str, count: int) -> list[str]:
    """The arguments that hold `b`, `bias` or `d` for so many projections."""
    return [f"{name}{index or ''}" for index in range(count)]

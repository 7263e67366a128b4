"""The arrays that a call takes. Each is declared here once.

Both launchers' checks, the kernel's parameters, the tuner's inputs and the table in the docs all follow from these
declarations.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import combinations, product
from math import prod
from typing import NamedTuple

from gemmsmith.intrins.dtype import DTYPES, Type
from gemmsmith.tuner.epilogue.graph import MOST_IN_A_RUN, Epilogue, Tensor
from gemmsmith.tuner.workload.fields import MAX_PROJECTIONS, SCALE_BLOCK, SCALE_WINDOW, Workload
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
    name: str  # in kernels and manifests
    meaning: str
    applies: Callable[[Workload], bool]
    array: Callable[[Workload], Array]
    kernel_type: str = "Out"  # what it points to in `Call`
    needed: bool = True  # by every call of a workload that it applies to
    positive: bool = False  # in tests
    alternative: Alternative | None = None
    output: bool = False
    tensor: Tensor | None = None  # if it is an epilogue's own

    @property
    def keyword(self) -> str:
        """What a caller in Python names it."""
        return self.tensor.name if self.tensor else "out" if self.name == "d" else self.name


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
    array = dense("f32", *shapes.get(w.scale, ()))
    by_tma = w.scale == "block" and array.shape[1] % SCALE_WINDOW == 0  # its rows are then aligned like its start
    return array._replace(alignment=16) if by_tma else array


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


def tensor_dtype(w: Workload, tensor: Tensor) -> Type:
    return w.out_dtype if tensor.dtype == "out" else tensor.dtype


def _of_epilogue(w: Workload, tensor: Tensor) -> Array:
    """What runs along the columns is read and written in runs, so it is aligned to as many elements as D is."""
    dtype, d = tensor_dtype(w, tensor), w.gemms[0].operand("d")
    run = (
        min(MOST_IN_A_RUN, d.promised_bytes * 8 // d.bits) if "n" in tensor.axes and tensor.columns.divisor == 1 else 1
    )
    alignment = min(16, DTYPES[dtype].bytes(run))
    if tensor.like_d and not w.top_k:
        return matrix(replace(d, dtype=dtype), alignment)
    sizes = {"member": w.batch, "group": w.groups, "m": tensor.rows.extent(w.m), "n": tensor.columns.extent(w.n)}
    shape = (sizes[axis] for axis in tensor.axes if sizes[axis] > 1 or axis in ("m", "n"))
    return dense(dtype, *shape)._replace(alignment=alignment)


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
# C callers give these, and an epilogue's own, by name in the struct's table of tensors.
NAMED_EXTRAS = tuple(argument for index in range(1, MAX_PROJECTIONS) for argument in _of_projection(index))
EXTRAS = (*FIELD_EXTRAS, *NAMED_EXTRAS)
STANDARD_ARGUMENTS = (*OPERANDS, *EXTRAS)
FACTORS = ("a", "b", "b1", "b2")  # which no output may be, since other tiles still read them


@lru_cache(maxsize=1024)
def epilogue_arguments(epilogue: Epilogue) -> tuple[Argument, ...]:
    """The arrays that it names."""
    return tuple(
        Argument(
            slot,
            f"the epilogue's {'input' if tensor in epilogue.inputs else 'output'}",
            applies=lambda w: True,
            array=partial(_of_epilogue, tensor=tensor),
            kernel_type="void",
            positive=tensor in epilogue.positive_inputs,
            output=tensor not in epilogue.inputs,
            tensor=tensor,
        )
        for tensor, slot in epilogue.tensor_slots.items()
    )


def arguments_of(workload: Workload) -> list[Argument]:
    """Every array that its calls take."""
    standard = (argument for argument in STANDARD_ARGUMENTS if argument.applies(workload))
    return [*standard, *epilogue_arguments(workload.epilogue_graph)]


def extras_of(workload: Workload) -> list[Argument]:
    """Those besides A, B and D."""
    return arguments_of(workload)[len(OPERANDS) :]


def arrays_of(workload: Workload) -> dict[str, Array]:
    """Of each argument. A packed operand is given as `pack` takes it."""
    return {argument.name: argument.array(workload) for argument in arguments_of(workload)}


def output_arguments(workload: Workload) -> list[Argument]:
    """In the order that a call returns them. Each projection's D takes D's place."""
    outputs = [argument for argument in arguments_of(workload) if argument.output]
    stored = (None if store.tensor.standard else store.tensor for store in workload.epilogue_graph.stores)
    return [argument for tensor in stored for argument in outputs if argument.tensor == tensor]


def outputs_of(workload: Workload) -> list[str]:
    return [argument.name for argument in output_arguments(workload)]


def overwritable(workload: Workload) -> list[tuple[str, str]]:
    """Each output with each input of the epilogue that it may be: a thread reads an element before it writes there."""
    arrays = arrays_of(workload)
    matrices = [argument for argument in arguments_of(workload) if argument.tensor and argument.tensor.like_d]
    outputs = [argument.name for argument in matrices if argument.output]
    outputs += ["d"] * (not workload.top_k and not workload.separate_outputs)
    inputs = [argument.name for argument in matrices if not argument.output]
    return [(output, name) for output in outputs for name in inputs if arrays[output].dtype == arrays[name].dtype]


def distinct_pairs(workload: Workload) -> list[tuple[str, str]]:
    """Each output, with each other argument that it must not be."""
    outputs, allowed = outputs_of(workload), overwritable(workload)
    arguments = arguments_of(workload)
    read = [argument.name for argument in arguments if argument.tensor]
    read += [argument.name for argument in arguments if workload.k and argument.name in FACTORS]
    pairs = [*product(outputs, (name for name in read if name not in outputs))]
    further = [argument.name for argument in output_arguments(workload) if argument.tensor]
    pairs += product(further, (extra.name for extra in extras_of(workload) if extra.name not in (*read, *outputs)))
    return [*(pair for pair in pairs if pair not in allowed), *combinations(outputs, 2)]


def projection_names(name: str, count: int) -> list[str]:
    """The arguments that hold `b`, `bias` or `d` for so many projections."""
    return [f"{name}{index or ''}" for index in range(count)]

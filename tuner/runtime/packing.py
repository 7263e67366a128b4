"""`Function.pack`: checks a sparse or quantised operand, runs the kernel that packs it, and explains a fault."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.runtime.arrays import View, library_of, stream_handle, view_of
from gemmsmith.tuner.runtime.calls import Calls
from gemmsmith.tuner.runtime.signature import Expected, array_types, check_all, expected_of, lies_as
from gemmsmith.tuner.workload.arguments import dense
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.operand import ceil_div

_BYTE_SCALES = {"e8m0": "float8_e8m0fnu", "e4m3": "float8_e4m3fn"}


@dataclass(frozen=True)
class Packed:
    """An operand from `pack`. It serves every kernel of the same `pack_format`, and may be saved and rebuilt."""

    data: Any  # a flat array of bytes
    pack_format: str
    shape: tuple[int, ...]  # of the values


def pack(calls: Calls, operand: str | None, arrays: Mapping[str, Any], stream: Any) -> Packed:
    """`arrays` has `values`, and whichever of `scales`, `zeros` and `order` were given."""
    if not (packed := calls.packed_operands):
        raise InvalidInput("pack", f"{calls.name} has no operand to pack; pass its arrays as they are")
    if operand not in (None, *packed):
        raise InvalidInput("operand", f"{calls.name} packs {' and '.join(map(repr, packed))}, not {operand!r}")
    w = calls.workload.down if operand == "down" else calls.workload
    library = library_of(arrays["values"])
    handle = library.streams("values", arrays["values"])() if stream is None else stream_handle(stream)
    views = {name: view_of(name, array, handle) for name, array in arrays.items()}
    values = views["values"]
    m = values.shape[0] if w.packed_operand == "a" and values.shape else 1
    launcher = calls.launcher(values.device, m)
    job, pack_format = launcher.manifest.packs[operand or packed[0]]

    pack_signature(w, m)["values"].check("values", values, values.device)
    row_stride, k_stride = _strides(w, values)
    check_all(pack_signature(w, m, k_major=k_stride == 1), views, values.device)
    arguments = {"source" if name == "values" else name: view.address for name, view in views.items()}
    arguments |= {"row_stride": row_stride, "k_stride": k_stride}
    with driver.current(values.device):
        if w.act_order:
            _check_order(views["order"], handle)
        with library.on_stream(handle, values.device):
            data = library.allocator((job.bytes(m),), (1,), "uint8", values.device)()
        if fault := launcher.pack(m, arguments | {"packed": library.new_address(data)}, handle, operand):
            raise _unpackable(w, *fault)
    return Packed(data, pack_format, tuple(values.shape))


def pack_signature(w: Workload, m: int, k_major: bool = True) -> dict[str, Expected]:
    """Scales of one byte lie as their values do, which `k_major` tells."""
    assert w.packed_operand
    operand, stack = w.operand(w.packed_operand).at(m), (w.groups,) * (w.groups > 1)
    if w.scale_dtype and w.group_size:
        rows, n = ceil_div(w.k, w.group_size), w.b_columns
        strides = (*[rows * n] * len(stack), *((1, rows) if k_major else (n, 1)))
        remedy = "lay the scales out like the values, with no gaps: transpose both or neither"
        floats = "float4_e2m1fn_x2" if w.b_dtype == "e2m1" else "float8_e4m3fn"
        return {
            "values": Expected(("uint8", floats), (*stack, w.k // operand.per_byte, n), None, 1),
            "scales": Expected(("uint8", _BYTE_SCALES[w.scale_dtype]), (*stack, rows, n), strides, 1, remedy=remedy),
        }
    dtypes = ("int8",) if operand.dtype == "s4" else array_types(operand.dtype)  # one value to an element
    signature = {"values": Expected(dtypes, (*stack, operand.rows, operand.columns), None, 1)}
    if w.group_size:
        scales = expected_of(dense(w.given_a_dtype, *stack, ceil_div(w.k, w.group_size), w.b_columns))
        signature |= dict.fromkeys(("scales", "zeros") if w.zero_point else ("scales",), scales)
    if w.act_order:
        signature["order"] = expected_of(dense("s32", w.k))
    return signature


def _strides(w: Workload, values: View) -> tuple[int, ...]:
    """From one row of the packed matrix to the next, and along K. The kernel takes none from group to group."""
    if w.groups == 1:
        return values.strides if w.packed_operand == "a" else values.strides[::-1]
    _, k, n = values.shape
    for row_stride, k_stride in ((k, 1), (1, n)):
        if lies_as(values.shape, values.strides, (k * n, k_stride, row_stride)):
            return row_stride, k_stride
    problem = f"has strides {tuple(values.strides)}, but each group's matrix must be dense and follow the one before"
    raise InvalidInput("values", f"{problem}: {(k * n, 1, k)} or {(k * n, n, 1)}; copy it")


def _check_order(view: View, stream: int) -> None:
    """The kernel cannot see a repeated index, which is what `g_idx` in the place of `order` would give."""
    order = np.empty(view.shape, np.int32)
    driver.call("cuMemcpyDtoHAsync_v2", order.ctypes.data, view.address, order.nbytes, stream)
    driver.call("cuStreamSynchronize", stream)
    if len(missing := np.setdiff1d(np.arange(order.size), order)):
        problem = f"should hold each of 0..{order.size - 1} once, but lacks {missing[0]}"
        raise InvalidInput("order", f"{problem}; it is the stable argsort of g_idx")


def _unpackable(w: Workload, row: int, k: int) -> InvalidInput:
    if w.packed_operand == "a":
        dtype, place = w.a_dtype, [row, k]
    else:
        group, column = divmod(row, w.b_columns)
        dtype, place = w.b_dtype, [*[group] * (w.groups > 1), k, column]
    if w.scale_dtype and w.group_size:
        nan = f"the value at {place} is NaN"
        if k % w.group_size:  # a scale is refused at its group's start
            return InvalidInput("values", nan)
        place[-2] //= w.group_size
        limit = "2^33 or more" if w.given_a_dtype == "bf16" else "out of range with an f16 A; use bf16"
        return InvalidInput("scales", f"the scale at {place} is NaN, or {limit}" + f"; or {nan}" * (dtype == "e4m3"))
    out_of_range = f"the value at {place} is outside the range of {dtype}"
    if w.group_size:
        with_zero = w.w4a8 and w.zero_point and k % w.group_size == 0
        problem = out_of_range + ", or its group's zero is no whole number in that range" * with_zero
    elif DTYPES[dtype].bits == 4:
        problem = f"more than 2 of the 4 pairs along K from {place} are not zero, or {out_of_range}"
    else:
        problem = f"is not 2:4: more than 2 of the 4 values along K from {place} are not zero; prune it first"
    return InvalidInput("values", problem)

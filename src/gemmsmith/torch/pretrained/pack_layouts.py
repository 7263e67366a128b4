"""The inverse of `pack`, in PyTorch, so that packed weights need no second copy. docs/formats.md has the layout."""

from typing import NamedTuple

import torch

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.tuner.runtime.packed_integers import nibbles
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.operand import ceil_div
from gemmsmith.tuner.workload.packing import UNIT_ROWS, packed_bytes, packing_of

_WIDENED = {"e2m1": 2.0**94, "e4m3": 2.0**88}  # what `pack` multiplies their scales by, for a bf16 A


class Layout(NamedTuple):
    """Of one packed matrix. It is made in advance, as torch.compile cannot read a Workload."""

    n: int
    k: int
    b_dtype: str
    a_dtype: torch.dtype
    scale_dtype: str | None
    bits: int
    groups: int  # of scales, along K
    zero_point: bool
    halves: bool
    size: int  # in bytes, without an order
    units: int
    unit_k: int
    unit_bytes: int
    w4a8: bool = False  # of integers, which are all that a checkpoint asks that for


def layout_of(w: Workload) -> Layout | None:
    if not (packing := packing_of(w)) or not w.group_size:
        return None
    return Layout(
        n=w.b_columns,
        k=w.k,
        b_dtype=w.b_dtype,
        a_dtype=getattr(torch, DTYPES[w.given_a_dtype].array),
        scale_dtype=w.scale_dtype,
        bits=DTYPES[w.b_dtype].bits,
        groups=ceil_div(w.k, w.group_size),
        zero_point=w.zero_point,
        halves=w.gate == "halves",
        size=packed_bytes(w),
        units=packing.units,
        unit_k=packing.unit_k,
        unit_bytes=packing.unit_bytes,
        w4a8=w.w4a8,
    )


def unpacked(data: Tensor, layout: Layout) -> tuple[dict[str, Tensor], Tensor | None]:
    """The arrays and the order of a `QuantisedMatrix`."""
    units = data[: layout.size].view(-1, layout.units, layout.unit_bytes)
    value_bytes = UNIT_ROWS * layout.unit_k * layout.bits // 8
    values = _values(units[..., :value_bytes], layout)[: layout.n, : layout.k]
    order = data[layout.size :].view(torch.int32) if len(data) > layout.size else None
    if order is not None:
        values = values[:, order.argsort()]

    # [block, unit, scale or zero, group, strip, row of 8, half of the strip]
    words = units[..., value_bytes:].contiguous().view(layout.a_dtype)
    words = words.view(len(units), layout.units, 1 + layout.zero_point, -1, 4, 8, 2)
    tables = words.permute(2, 0, 4, 6, 5, 1, 3).flatten(5).flatten(1, 4)[:, : layout.n, : layout.groups]
    arrays = {"values": values, "scales": tables[0]}
    if layout.zero_point:
        arrays["zeros"] = tables[1]
    if layout.w4a8:
        arrays["scales"] = tables[0] / 2**9
    if layout.w4a8 and layout.zero_point:
        arrays["zeros"] = (tables[1].view(torch.int16) % 16 - 8 * (layout.b_dtype == "s4")).to(layout.a_dtype)
    if layout.scale_dtype:
        arrays["scales"] = _narrowed(tables[0], layout)
    if layout.b_dtype == "e2m1":
        arrays["values"] = values[:, 0::2] | values[:, 1::2] << 4
    if layout.halves:
        arrays = {name: torch.cat((array[0::2], array[1::2])) for name, array in arrays.items()}
    return arrays, order


def _values(data: Tensor, layout: Layout) -> Tensor:
    """One to a byte, with the padding."""
    blocks, planes = len(data), layout.bits // 4
    if layout.w4a8:
        return _w4a8_integers(data, layout)
    if layout.b_dtype == "e4m3":
        # [block, unit, strip, step / 4, k / 8 % 2, lane / 4, lane % 4, step % 4, half of the strip, k % 2]
        fields = data.reshape(blocks, layout.units, 4, 2, 2, 8, 4, 4, 2, 2)
        return fields.permute(0, 2, 8, 5, 1, 3, 7, 4, 6, 9).reshape(blocks * UNIT_ROWS, -1)
    fields = _e2m1(data) if layout.scale_dtype else nibbles(torch, data)
    # [block, unit, strip, step / 4, plane, lane / 4, lane % 4, step % 4, k % 2, k / 8 % 2, half of the strip]
    fields = fields.reshape(blocks, layout.units, 4, 2, planes, 8, 4, 4, 2, 2, 2)
    fields = fields.permute(4, 0, 2, 10, 5, 1, 3, 7, 9, 6, 8).reshape(planes, blocks * UNIT_ROWS, -1)
    values = fields[0] if planes == 1 else fields[0] | fields[1] << 4
    return (values - 2 ** (layout.bits - 1)).view(torch.int8) if layout.b_dtype[0] == "s" else values


def _w4a8_integers(data: Tensor, layout: Layout) -> Tensor:
    """As `W4a8Unit::placed` has them."""
    words = data.contiguous().view(*data.shape[:2], -1, 4)
    low, high = words & 15, words >> 4
    if layout.b_dtype == "s4" and not layout.zero_point:
        signs = high >> 3, (low >> 3).roll(-1, -1)
        low, high = ((size & 7 ^ 8) ^ sign * 15 for size, sign in zip((low, high), signs, strict=True))
    # [k / 16 % 2, block, unit, strip, step / 2, lane / 4, lane % 4, step % 2, half of the strip, k % 4]
    fields = torch.stack((low, high)).view(2, len(data), layout.units, 4, 2, 8, 4, 2, 2, 4)
    values = fields.permute(1, 3, 8, 5, 2, 4, 7, 0, 6, 9).reshape(len(data) * UNIT_ROWS, -1)
    return (values - 8).view(torch.int8) if layout.b_dtype == "s4" else values


def _e2m1(data: Tensor) -> Tensor:
    """Each 16 bits hold four values, scattered as `placed_e2m1` has it."""
    half = data.contiguous().view(torch.int16)
    values = [(half >> 12 - shift & 8) | (half >> 6 - shift & 7) for shift in (0, 3, 6)]
    last = (half >> 11 & 12) | (half >> 10 & 3)
    return torch.stack([*values, last], -1).to(torch.uint8)


def _narrowed(scales: Tensor, layout: Layout) -> Tensor:
    scales = scales.float() / (_WIDENED[layout.b_dtype] if layout.a_dtype == torch.bfloat16 else 1)
    if layout.scale_dtype == "e8m0":
        return (scales.view(torch.int32) >> 23).to(torch.uint8)
    return scales.to(torch.float8_e4m3fn).view(torch.uint8)

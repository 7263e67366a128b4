"""Quantised weights as one function takes them: the only copy that a model holds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import is_grad_enabled

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.torch.operators.dispatch import autocast_type
from gemmsmith.torch.operators.library import listed, traced, unlisted
from gemmsmith.torch.operators.quantised import constants_of, multiply
from gemmsmith.torch.operators.registry import Tensor, register
from gemmsmith.torch.pretrained.matrix import QuantisedMatrix
from gemmsmith.torch.pretrained.pack_layouts import layout_of, unpacked
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.runtime.arrays import TORCH
from gemmsmith.tuner.runtime.function import Function, calls_of
from gemmsmith.tuner.workload.fields import SCALE_BLOCK

OPERANDS = ("b", "down")
_BIASES = {"b": "bias", "down": "down_bias"}


@dataclass(frozen=True)
class _Kept:
    """A function that deep copies share, and that a pickle takes along, since no stock layer could stand in."""

    function: Function

    def __post_init__(self) -> None:
        register(self.function)

    def __deepcopy__(self, memo: object) -> "_Kept":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return _Kept, (self.function,)


class Operands(torch.nn.Module):  # type: ignore[misc]
    """Fused layers share one. Its buffers follow the model to any device, but keep their types."""

    def __init__(self, function: Function, matrix_of: Callable[[str], QuantisedMatrix]) -> None:
        super().__init__()
        w = calls_of(function).workload
        self.key, self._kept, self.usable = register(function), _Kept(function), True
        self.dtype = getattr(torch, DTYPES[w.given_a_dtype].array)
        self.b_dtype, self.group_size, self.scale, self.groups = w.b_dtype, w.group_size, w.scale, w.groups
        self.rows = {name: part.b_columns for name, part in zip(OPERANDS, w.parts, strict=False)}
        self.layouts = {name: layout_of(part) for name, part in zip(OPERANDS, w.parts, strict=False)}
        arrays = {name: array for row in self.rows for name, array in _given(function, row, matrix_of(row)).items()}
        for name in constants_of(w):  # a copy, since a view would keep all that it was cut from
            self.register_buffer(name, arrays.pop(name).clone(memory_format=torch.contiguous_format))

    def multiply(self, x: Tensor, *routing: Tensor) -> Tensor | None:
        """D, or None for a call that no kernel can make: off the GPU, or with gradients."""
        if not self.usable or (is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *routing))):
            return None
        if x.dtype is not self.dtype:
            return self._converted(x, routing)
        if traced():
            return unlisted(torch.ops.gemmsmith.quantised.default(self.key, [x, *routing, *self._buffers.values()]))
        return multiply(self.key, (x, *routing, *self._buffers.values()))

    def _converted(self, x: Tensor, routing: tuple[Tensor, ...]) -> Tensor:
        if not x.is_floating_point():
            raise InvalidInput("input", f"has type {x.dtype}, but a quantised layer takes floating point")
        dtype = x.dtype if routing else autocast_type(x) or x.dtype
        return unlisted([d.to(dtype) for d in listed(self.multiply(x.to(self.dtype), *routing))])

    def matrix(self, operand: str = "b", group: int = 0) -> QuantisedMatrix:
        """What was given, made anew."""
        own = {name: buffer.view(self.groups, -1)[group] for name, buffer in self._buffers.items()}
        rows, layout = self.rows[operand], self.layouts[operand]
        arrays, order = unpacked(own[operand], layout) if layout else ({"values": own[operand].view(rows, -1)}, None)
        if self.scale != "none":
            step = SCALE_BLOCK if self.scale == "block" else rows if self.scale == "tensor" else 1
            factors = own[f"{operand}_scale"].view(-(-rows // step), -1)
            arrays["factors"] = factors.repeat_interleave(step, 0)[:rows]
        if _BIASES[operand] in own:
            arrays["bias"] = own[_BIASES[operand]][:, None]
        return QuantisedMatrix(self.b_dtype, self.group_size, arrays, order)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        device = fn(self.b.new_empty(0)).device
        super()._apply(lambda buffer: buffer.to(device), recurse)
        return self._placed()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        super().__setstate__(state)
        self._placed()  # `torch.load` may have moved the buffers

    def _placed(self) -> Any:
        try:
            self.usable = not self.b.is_meta and TORCH.device("b", self.b) >= 0
        except InvalidInput:
            self.usable = False
        return self

    def extra_repr(self) -> str:
        return f"gemmsmith={self.key}"


def _given(function: Function, operand: str, matrix: QuantisedMatrix) -> dict[str, Tensor]:
    """A matrix, or a stack of them, by the names of the function's arguments."""
    w, arrays = calls_of(function).workload, matrix.arrays
    given = {operand: packed(function, operand, matrix) if w.group_size else arrays["values"]}
    if w.scale == "block":
        given[f"{operand}_scale"] = arrays["factors"][..., ::SCALE_BLOCK, :]
    elif w.scale != "none":
        given[f"{operand}_scale"] = arrays["factors"][..., : 1 if w.scale == "tensor" else None, 0]
    if w.bias:
        given[_BIASES[operand]] = arrays["bias"][..., 0]
    return given


def packed(function: Function, operand: str, matrix: QuantisedMatrix) -> Tensor:
    arrays = matrix.arrays
    if matrix.b_dtype == "e2m1":
        tables = {"scales": arrays["scales"].contiguous().mT}
    else:
        tables = {name: arrays[name].mT.contiguous() for name in ("scales", "zeros") if name in arrays}
    return function.pack(arrays["values"].contiguous().mT, **tables, order=matrix.order, operand=operand).data

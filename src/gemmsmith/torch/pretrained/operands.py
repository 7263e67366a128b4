"""Quantised weights as one function takes them: the only copy that a model holds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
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
from gemmsmith.tuner.workload.rules import BYTE_SCALES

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

    widths: tuple[int, ...] = ()  # of the linear layers whose rows it holds
    parts_key: str | None = None  # of the function that gives their results with no activation, if there is one

    def __init__(self, function: Function, matrix_of: Callable[[str], QuantisedMatrix]) -> None:
        super().__init__()
        w = calls_of(function).workload
        self.key, self._kept, self.usable = register(function), _Kept(function), True
        self.dtype = getattr(torch, DTYPES[w.given_a_dtype].array)
        self.b_dtype, self.group_size, self.scale, self.groups = w.b_dtype, w.group_size, w.scale, w.groups
        self.weights_only = w.weights_only
        self.rows = {name: part.b_columns for name, part in zip(OPERANDS, w.parts, strict=False)}
        self.layouts = {name: layout_of(part) for name, part in zip(OPERANDS, w.parts, strict=False)}
        arrays = {name: array for row in self.rows for name, array in _given(function, row, matrix_of(row)).items()}
        for name in constants_of(w):  # a copy, since a view would keep all that it was cut from
            self.register_buffer(name, arrays.pop(name).clone(memory_format=torch.contiguous_format))

    def serve_parts(self, widths: Sequence[int], function: Function) -> None:
        """The function is its own or, if that has an activation, one for a single layer with all the rows."""
        self.widths, self.parts_key, self._kept_for_parts = tuple(widths), register(function), _Kept(function)

    def multiply(self, x: Tensor, *routing: Tensor) -> Tensor | None:
        """D, or None for a call that no kernel can make: off the GPU, or with gradients."""
        if not self.usable or (is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *routing))):
            return None
        return self._launch(self.key, x, routing, self._buffers.values())

    def parts(self, x: Tensor) -> Sequence[Tensor] | None:
        """Each layer's result before any activation, from one launch, or None as in `multiply`."""
        if self.parts_key is None or not self.usable or (is_grad_enabled() and x.requires_grad):
            return None
        if self.parts_key == self.key:
            return listed(self._launch(self.key, x, (), self._buffers.values()))
        if not ((layout := self.layouts["b"]) and layout.halves):
            return self.split(self._launch(self.parts_key, x, (), self._buffers.values()))
        # Packing has interleaved the gate's rows with the up's, and the other function takes them as they lie.
        by_row = ("bias", "b_scale") if self.scale == "row" else ("bias",)
        constants = [
            buffer.view(2, -1).T.flatten() if name in by_row else buffer for name, buffer in self._buffers.items()
        ]
        d = self._launch(self.parts_key, x, (), constants)
        halves = d[..., ::2], d[..., 1::2]
        return [half.contiguous() for half in halves] if len(self.widths) == 2 else [torch.cat(halves, -1)]

    def split(self, d: Tensor) -> Sequence[Tensor]:
        """Each layer's columns, as a dense tensor."""
        return [part.contiguous() for part in d.tensor_split(list(accumulate(self.widths[:-1])), -1)]

    def _launch(self, key: str, x: Tensor, routing: tuple[Tensor, ...], constants: Iterable[Tensor]) -> Tensor:
        if x.dtype is not self.dtype:
            if not x.is_floating_point():
                raise InvalidInput("input", f"has type {x.dtype}, but a quantised layer takes floating point")
            dtype = x.dtype if routing else autocast_type(x) or x.dtype
            return unlisted([d.to(dtype) for d in listed(self._launch(key, x.to(self.dtype), routing, constants))])
        if traced():
            return unlisted(torch.ops.gemmsmith.quantised.default(key, [x, *routing, *constants]))
        return multiply(key, (x, *routing, *constants))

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
    if matrix.b_dtype in BYTE_SCALES:
        tables = {"scales": arrays["scales"].contiguous().mT}
    else:
        tables = {name: arrays[name].mT.contiguous() for name in ("scales", "zeros") if name in arrays}
    return function.pack(arrays["values"].contiguous().mT, **tables, order=matrix.order, operand=operand).data

"""What a call's arrays must look like at one M, and the error for each way that one may not."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from gemmsmith.intrins.dtype import DTYPES, FP8_TYPES, Type
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.runtime.arrays import View
from gemmsmith.tuner.workload.arguments import ARGUMENTS, EXTRAS, Array, dense, packed_strides
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.operand import ceil_div

EXTRA_NAMES = tuple(each.name for each in EXTRAS)


@dataclass(frozen=True)
class Expected:
    dtypes: tuple[str, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None for any
    alignment: int
    flat: bool = False  # dimensions of 1 may be added or left out
    type_bit: int = 0  # of the call's `types`

    def check(self, name: str, view: View, device: int) -> None:
        address, shape, strides, dtype, where, _ = view
        if dtype not in self.dtypes:
            raise InvalidInput(name, f"has type {dtype}, but the kernel takes {' or '.join(self.dtypes)}")
        if where != device:
            raise InvalidInput(name, f"is on device {where}, but the other arrays are on device {device}")
        if shape != self.shape or strides != self.strides:
            self._check_geometry(name, tuple(shape), strides)
        if address % self.alignment and prod(shape):
            remedy = "copy it, or tune with a smaller offset factor"
            raise InvalidInput(name, f"its address lacks the {self.alignment}-byte alignment of the kernel; {remedy}")

    def _check_geometry(self, name: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
        if shape != self.shape and not (self.flat and _squeezed(shape) == _squeezed(self.shape)):
            raise InvalidInput(name, f"has shape {shape}, but the kernel takes {self.shape}")
        if self.strides is None or not prod(shape):
            return
        if _squeezed(shape, strides) != _squeezed(self.shape, self.strides):
            remedy = "make it contiguous" if self.flat else "pass weight.T for a linear layer, or tune for this layout"
            raise InvalidInput(name, f"has strides {tuple(strides)}, but the kernel takes {self.strides}; {remedy}")


def _squeezed(shape: tuple[int, ...], values: tuple[int, ...] | None = None) -> list[int]:
    return [value for extent, value in zip(shape, values or shape, strict=True) if extent != 1]


def _dtypes(dtype: Type) -> tuple[str, ...]:
    """CuPy has no FP8, so bytes stand in for it."""
    return (DTYPES[dtype].array, *(["uint8"] if dtype in FP8_TYPES else []))


def _expected(array: Array) -> Expected:
    return Expected(_dtypes(array.dtype), array.shape, array.strides, array.alignment, array.flat)


def call_signature(w: Workload, m: int, views: Mapping[str, View]) -> dict[str, Expected]:
    """The arrays that a call takes, but for the packed one. `views` decide among those with a choice."""
    signature, w = {}, w.replace(m=m)
    for each in ARGUMENTS:
        view = views.get(each.name)
        if each.applies(w) and each.name != w.packed_operand and (view or each.needed):
            expected = _expected(each.array(w))
            if other := each.alternative:
                expected = replace(expected, dtypes=(*expected.dtypes, other.dtype(w)))
                if view and view.dtype == other.dtype(w):
                    expected = replace(expected, alignment=other.element_bytes, type_bit=other.bit)
            signature[each.name] = expected
    return signature


def with_extras(function: Callable[..., Any]) -> None:
    """Shows each optional argument in the signature of a function that takes them as `**extras`."""
    stated = inspect.signature(function)
    *parameters, _ = stated.parameters.values()
    parameters += (inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in EXTRA_NAMES)
    vars(function)["__signature__"] = stated.replace(parameters=parameters)


def check_keywords(extras: Iterable[str]) -> None:
    for name in extras:
        if name not in EXTRA_NAMES:
            raise TypeError(f"unexpected keyword argument {name!r}; the optional arrays are {', '.join(EXTRA_NAMES)}")


def pack_signature(w: Workload, m: int) -> dict[str, Expected]:
    assert w.packed_operand
    operand = w.operand(w.packed_operand).at(m)
    dtypes = _dtypes(operand.dtype) if operand.bits > 4 else ("int8" if operand.dtype == "s4" else "uint8",)
    signature = {"values": Expected(dtypes, (operand.rows, operand.columns), None, 1)}
    if w.group_size:
        names = ("scales", "zeros") if w.zero_point else ("scales",)
        signature |= dict.fromkeys(names, _expected(dense(w.a_dtype, ceil_div(w.k, w.group_size), w.b_columns)))
    return signature


def workspace_signature(view: View, needed: int) -> Expected:
    """A dense array of any type will do."""
    bits = re.search(r"\d+", view.dtype)
    size = prod(view.shape) * (int(bits[0]) if bits else 8) // 8
    if size < needed:
        raise InvalidInput("workspace", f"has {size} bytes, but this call needs {needed}; see workspace_bytes(m)")
    return Expected((view.dtype,), view.shape, packed_strides(view.shape), 16, flat=True)


def check_all(signature: Mapping[str, Expected], views: Mapping[str, View], device: int) -> None:
    for name in (*views, *signature):
        if name not in views:
            raise InvalidInput(name, "is needed by this workload")
        if name not in signature:
            raise InvalidInput(name, "is not part of this workload; tune one that has it")
    for name, view in views.items():
        signature[name].check(name, view, device)

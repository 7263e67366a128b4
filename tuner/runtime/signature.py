"""What a call's arrays must look like at one M, and the error for each way that one may not."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from math import prod
from numbers import Real
from typing import Any, NamedTuple

from gemmsmith.intrins.dtype import DTYPES, FP8_TYPES, Type
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.runtime.arrays import View
from gemmsmith.tuner.workload.arguments import EXTRAS, Array, arguments_of, packed_strides
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.operand import MAX_SIZE

EXTRA_NAMES = tuple(extra.name for extra in EXTRAS)


class Expected(NamedTuple):
    dtypes: tuple[str, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None for any
    alignment: int
    flat: bool = False  # dimensions of 1 may be added or left out
    type_bit: int = 0  # of the call's `types`
    remedy: str = "pass weight.T for a linear layer, or tune for this layout"  # for other strides

    def check(self, name: str, view: View, device: int) -> None:
        address, shape, strides, dtype, where, _ = view
        if dtype not in self.dtypes:
            raise InvalidInput(name, f"has type {dtype}, but the kernel takes {' or '.join(self.dtypes)}")
        if where != device:
            raise InvalidInput(name, f"is on device {where}, but the other arrays are on device {device}")
        if shape != self.shape or strides != self.strides:
            self._check_geometry(name, tuple(shape), strides)
        if address % self.alignment and prod(shape):
            remedy = "copy it" if name.endswith("_scale") else "copy it, or tune with a smaller offset factor"
            raise InvalidInput(name, f"its address lacks the {self.alignment}-byte alignment of the kernel; {remedy}")

    def _check_geometry(self, name: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
        if shape != self.shape and not (self.flat and _squeezed(shape) == _squeezed(self.shape)):
            raise InvalidInput(name, f"has shape {shape}, but the kernel takes {self.shape}")
        if self.strides is None or not prod(shape):
            return
        if _squeezed(shape, strides) != _squeezed(self.shape, self.strides):
            remedy = "make it contiguous" if self.flat else self.remedy
            raise InvalidInput(name, f"has strides {tuple(strides)}, but the kernel takes {self.strides}; {remedy}")


def lies_as(shape: tuple[int, ...], strides: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """The stride of a dimension of 1 means nothing."""
    return _squeezed(shape, strides) == _squeezed(shape, wanted)


def _squeezed(shape: tuple[int, ...], values: tuple[int, ...] | None = None) -> list[int]:
    return [value for extent, value in zip(shape, values or shape, strict=True) if extent != 1]


def array_types(dtype: Type) -> tuple[str, ...]:
    """CuPy has no FP8, so bytes stand in for it."""
    return (DTYPES[dtype].array, *(["uint8"] if dtype in FP8_TYPES else []))


def expected_of(array: Array) -> Expected:
    return Expected(array_types(array.dtype), array.shape, array.strides, array.alignment, array.flat)


def packed_operands(w: Workload) -> tuple[str, ...]:
    """The arguments that go through `pack`."""
    if not w.packed_operand:
        return ()
    return (w.packed_operand, "down") if w.top_k else (w.packed_operand,)


def call_signature(w: Workload, m: int, views: Mapping[str, View]) -> dict[str, Expected]:
    """The arrays that a call takes, by keyword, but for packed ones. `views` decide among those with a choice."""
    signature, w, packed = {}, w.replace(m=m), packed_operands(w)
    for argument in arguments_of(w):
        view = views.get(argument.keyword)
        if argument.name not in packed and (view or argument.needed):
            expected = expected_of(argument.array(w))
            if argument.tensor:
                expected = expected._replace(remedy="lay it out like D")
            if other := argument.alternative:
                expected = expected._replace(dtypes=(*expected.dtypes, other.dtype(w)))
                if view and view.dtype == other.dtype(w):
                    expected = expected._replace(alignment=other.element_bytes, type_bit=other.bit)
            signature[argument.keyword] = expected
    return signature


class Signatures:
    """`call_signature` at any M, for views that have these ones' names and types.

    In most workloads M is only the first size of some arrays, which is quick to fill in. No size or stride falls as M
    rises, so one that is the same at both ends of M's range is constant. And one that equals M at both ends is M, since
    to divide, round or limit M would change one of them.
    """

    def __init__(self, w: Workload, views: Mapping[str, View]) -> None:
        self._workload, self._least, most = w, call_signature(w, 1, views), call_signature(w, MAX_SIZE, views)
        self.with_m_rows = [name for name, expected in most.items() if expected.shape[:1] == (MAX_SIZE,)]
        self.only_rows_vary = self._with_rows(1) == self._least and self._with_rows(MAX_SIZE) == most

    def at(self, m: int, views: Mapping[str, View]) -> dict[str, Expected]:
        return self._with_rows(m) if self.only_rows_vary else call_signature(self._workload, m, views)

    def _with_rows(self, m: int) -> dict[str, Expected]:
        signature = self._least.copy()
        for name in self.with_m_rows:
            signature[name] = signature[name]._replace(shape=(m, *signature[name].shape[1:]))
        return signature


def with_extras(function: Callable[..., Any]) -> None:
    """Shows each optional argument in the signature of a function that takes them as `**extras`."""
    stated = inspect.signature(function)
    *parameters, epilogues = stated.parameters.values()
    parameters += (inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in EXTRA_NAMES)
    vars(function)["__signature__"] = stated.replace(parameters=[*parameters, epilogues])


class Keywords:
    """Those that the calls of one workload take."""

    def __init__(self, w: Workload) -> None:
        own = [tensor.name for tensor in w.epilogue_graph.tensor_slots]
        self.numbers = tuple(w.epilogue_graph.number_slots)
        self._known = dict.fromkeys((*own, *self.numbers, *EXTRA_NAMES))

    def check(self, extras: Iterable[str]) -> None:
        for name in extras:
            if name not in self._known:
                raise TypeError(f"unexpected keyword argument {name!r}; the further ones are {', '.join(self._known)}")

    def take_numbers(self, extras: dict[str, Any]) -> list[float]:
        """Removes the epilogue's numbers from a call's keywords."""
        numbers = [extras.pop(name, None) for name in self.numbers]
        for name, number in zip(self.numbers, numbers, strict=True):
            if number is None:
                raise InvalidInput(name, "is needed by this workload's epilogue, as a number")
            if not isinstance(number, Real):
                raise InvalidInput(name, f"should be a number, not {type(number).__name__}; an array has indices")
        return list(map(float, numbers))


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

"""The function under a method's decorators, and the same decorators around another function."""

import inspect
from collections.abc import Callable
from functools import update_wrapper
from types import CellType, FunctionType
from typing import Any

Method = Callable[..., Any]


def undecorated(method: Method) -> Method:
    """Goes only through the decorators that `redecorated` can copy."""
    return undecorated(method.__wrapped__) if _cells_of_wrapped(method) else method  # type: ignore[attr-defined]


def redecorated(method: Any, body: Method) -> Method:
    """A copy of each wrapper, which shares the original's state, with `body` in place of the innermost function."""
    if not (places := _cells_of_wrapped(method)):
        return body
    inner = CellType(redecorated(method.__wrapped__, body))
    closure = tuple(inner if index in places else cell for index, cell in enumerate(method.__closure__))
    wrapper = FunctionType(method.__code__, method.__globals__, method.__name__, method.__defaults__, closure)
    wrapper.__kwdefaults__ = method.__kwdefaults__
    return update_wrapper(wrapper, method)


def _cells_of_wrapped(method: Method) -> list[int]:
    """Where a wrapper's closure holds the function that it wraps."""
    if not inspect.isfunction(method) or not inspect.isfunction(wrapped := getattr(method, "__wrapped__", None)):
        return []
    return [index for index, cell in enumerate(method.__closure__ or ()) if _contents(cell) is wrapped]


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # its variable was never assigned
        return None

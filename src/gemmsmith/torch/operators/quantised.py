"""The operator `gemmsmith::quantised`: a function with all its arguments given, which nothing can stand in for."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NoReturn

from gemmsmith.torch.operators.call_counts import Route
from gemmsmith.torch.operators.launch_cache import remembered, remembered_launch, routes, with_copies
from gemmsmith.torch.operators.library import define, listed
from gemmsmith.torch.operators.registry import Tensor, function_of, workload_of
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.runtime.arrays import TORCH
from gemmsmith.tuner.runtime.function import calls_of
from gemmsmith.tuner.workload.arguments import arrays_of, outputs_of
from gemmsmith.tuner.workload.fields import Workload


def inputs_of(w: Workload) -> tuple[str, ...]:
    return ("a", "ids", "weights") if w.top_k else ("a",)


@lru_cache(maxsize=1024)
def constants_of(w: Workload) -> tuple[str, ...]:
    return tuple(name for name in arrays_of(w) if name not in (*inputs_of(w), *outputs_of(w)))


def multiply(key: str, tensors: Sequence[Tensor]) -> Tensor:
    """`tensors` are the inputs, with any leading dimensions, and then the constants, each with a row for an output."""
    for matches, route in routes.get(key, ()):
        if matches(*tensors):
            return route(*tensors)
    for matches, route in routes.get((key, tensors[0].shape), ()):
        if matches(*tensors):
            return route(*tensors)
    return _new_route(key, tensors)(*tensors)


def _new_route(key: str, tensors: Sequence[Tensor]) -> Route:
    calls = calls_of(function_of(key))
    w, packed = calls.workload, calls.packed_operands
    inputs = inputs_of(w)
    copying = partial(with_copies, len(inputs), lambda *copies: multiply(key, copies), _refused)
    if not all(tensor.is_contiguous() for tensor in tensors[: len(inputs)]):
        return remembered((key, tensors[0].shape), tensors, copying)
    views = {}
    for name, tensor in zip((*inputs, *constants_of(w)), tensors, strict=True):
        if name in inputs:
            tensor = tensor.view(tensor.shape[:-1].numel(), tensor.shape[-1])
        elif (name in ("b", "down") and not packed) or (name.endswith("_scale") and w.scale == "block"):
            tensor = tensor.mT
        views[name] = TORCH.view(name, tensor, 0)._replace(address=0)
    return remembered_launch(key, calls, views, tensors, copying)


def _refused() -> NoReturn:
    raise InvalidInput("b", "a quantised layer's buffers have been replaced by ones that are not aligned")


def quantised(key: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    return listed(multiply(key, tensors))


def _fake(key: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    w, x = workload_of(key), tensors[0]
    widths = map(len, w.projections) if w.separate_outputs else [w.k if w.top_k else w.n]
    return [x.new_empty((*x.shape[:-1], width)) for width in widths]


define(quantised, _fake, "str key, Tensor[] tensors", "Tensor[]")

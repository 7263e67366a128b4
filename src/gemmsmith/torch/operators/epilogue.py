"""The operator `gemmsmith::epilogue`, which the compile backend puts in the place of a GEMM and its neighbours.

Its tensors are the function's inputs, in the order of `keywords_of`. Each is contiguous, as a layer holds it.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import NoReturn

import torch

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.torch.operators.call_counts import Route
from gemmsmith.torch.operators.launch_cache import remembered, remembered_launch, routes, with_copies
from gemmsmith.torch.operators.library import define, listed
from gemmsmith.torch.operators.registry import Tensor, function_of, workload_of
from gemmsmith.tuner.runtime.arrays import TORCH
from gemmsmith.tuner.runtime.function import calls_of
from gemmsmith.tuner.workload.arguments import arguments_of, output_arguments
from gemmsmith.tuner.workload.fields import Workload


def keywords_of(w: Workload) -> list[str]:
    return [argument.keyword for argument in arguments_of(w) if not argument.output]


def epilogue(key: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    label = key, len(tensors), "epilogue"
    for matches, route in routes.get(label, ()):
        if matches(*tensors):
            return listed(route(*tensors))
    for matches, route in routes.get((label, tensors[0].shape), ()):
        if matches(*tensors):
            return listed(route(*tensors))
    return listed(_new_route(key, label, tensors)(*tensors))


def _new_route(key: str, label: Hashable, tensors: Sequence[Tensor]) -> Route:
    calls = calls_of(function_of(key))
    copying = partial(with_copies, len(tensors), lambda *copies: tuple(epilogue(key, copies)), _refused)
    if not all(tensor.is_contiguous() for tensor in tensors):
        return remembered((label, tensors[0].shape), tensors, copying)
    w, packed, views = calls.workload, calls.packed_operands, {}
    by_columns = {"b", "b1", "b2"}.difference(packed) if w.b_layout == "col" else set()
    for keyword, tensor in zip(keywords_of(w), tensors, strict=True):
        turned = keyword in by_columns or (keyword == "b_scale" and w.scale == "block")
        views[keyword] = TORCH.view(keyword, tensor.mT if turned else tensor, 0)._replace(address=0)
    return remembered_launch(label, calls, views, tensors, copying)


def _refused() -> NoReturn:
    raise AssertionError("a launch was refused, though every array is aligned and every output is new")


def _fake(key: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    w, a = workload_of(key), tensors[0]
    arrays = (argument.array(w.replace(m=2)) for argument in output_arguments(w))
    shapes = (((a.shape[0], *array.shape[1:]), getattr(torch, DTYPES[array.dtype].array)) for array in arrays)
    return [a.new_empty(shape, dtype=dtype) for shape, dtype in shapes]


define(epilogue, _fake, "str key, Tensor[] tensors", "Tensor[]", torch.Tag.needs_contiguous_strides)

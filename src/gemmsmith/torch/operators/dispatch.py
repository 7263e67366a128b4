"""Eager dispatch, from a swapped layer's tensors to its kernel. Every line of `launched` counts towards host time."""

import logging
from collections.abc import Sequence
from functools import cache, partial
from math import prod

import torch
from torch import is_grad_enabled
from torch.autograd import forward_ad

from gemmsmith.torch.operators.call_counts import Route
from gemmsmith.torch.operators.fallbacks import GRADIENTS, NOT_PLAIN, OFF_GPU, UNFIT, decline, is_invariant, mismatch
from gemmsmith.torch.operators.launch_cache import launching_route, remembered, routes, with_copies
from gemmsmith.torch.operators.library import wants_gradients
from gemmsmith.torch.operators.registry import Tensor, choose, loaded, workload_of
from gemmsmith.tuner.errors import GemmsmithError, InvalidInput
from gemmsmith.tuner.runtime.arrays import TORCH, View
from gemmsmith.tuner.runtime.function import calls_of
from gemmsmith.tuner.runtime.torch_internals import is_functorch_wrapped_tensor
from gemmsmith.tuner.workload.arguments import packed_strides, projection_names
from gemmsmith.tuner.workload.fields import Workload

_log = logging.getLogger("gemmsmith.torch")


def launched(key: str, *tensors: Tensor) -> Tensor | None:
    """D, or a tuple with each projection's, or None for a call that the stock layers are to make.

    Linear layers give x, their weights and their biases. Experts give x, ids, weights, their matrices and their biases.
    """
    if (is_grad_enabled() and wants_gradients(*tensors)) or forward_ad._current_level >= 0:
        decline(GRADIENTS, is_invariant(key))
        return None
    form = key, len(tensors), tensors[0].shape
    for matches, route in routes.get(form, ()):
        if matches(*tensors):
            return route(*tensors)
    if not loaded(key):
        _warn_of_missing(key)
        return None
    return remembered(form, tensors, _supervised(key, tensors))(*tensors)


def must_launch(key: str, *tensors: Tensor) -> Tensor:
    """For a race, which must not time a call that was left to PyTorch."""
    if (d := launched(key, *tensors)) is None:
        raise GemmsmithError("the kernel did not take the call")
    return d


def _supervised(key: str, tensors: Sequence[Tensor]) -> Route:
    """The route, which says so if it leaves a call for any reason but its M. In the usual case it is bare."""
    w, route, x = workload_of(key), _route(key, tensors), tensors[0]
    dtype, obstacle = tensors[3 if w.top_k else 1].dtype, _obstacle(tensors)
    device = x.device.type if autocast_type(x) else None
    may_change = device or dtype == torch.float32  # a guard sees neither autocast's type nor the TF32 setting
    if x.is_meta or not (obstacle or may_change or w.batch_invariant or mismatch(w, dtype, None)):
        return route

    def supervised(*tensors: Tensor) -> Tensor | None:
        reason = obstacle or mismatch(w, dtype, device and torch.get_autocast_dtype(device))
        d = None if reason else route(*tensors)
        if d is None and (reason or w.batch_invariant):
            decline(reason or UNFIT, w.batch_invariant)
        return d

    return supervised


def _obstacle(tensors: Sequence[Tensor]) -> str:
    if not all(map(is_plain, tensors)):
        return NOT_PLAIN
    try:
        TORCH.device("b", tensors[-1])
    except InvalidInput:
        return OFF_GPU
    return ""


def autocast_type(x: Tensor) -> torch.dtype | None:
    """The type that autocast gives x as the input of a linear layer, if it is on."""
    device = x.device.type
    if x.is_meta or not torch.is_autocast_enabled(device) or not x.is_floating_point() or x.dtype == torch.float64:
        return None
    return torch.get_autocast_dtype(device)


def is_plain(tensor: Tensor) -> bool:
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return ordinary and not is_functorch_wrapped_tensor(tensor)


def _route(key: str, tensors: Sequence[Tensor]) -> Route:
    """What to do with tensors of this form. A guard notices whether autocast is on, but not its type."""
    w, x = workload_of(key), tensors[0]
    names = _argument_names(w)
    if len(names) != len(tensors) or not all(map(is_plain, tensors)) or not x.ndim:
        return partial(_unfit, key)
    if not autocast_type(x):
        return _plain_route(key, names, tensors)
    device, dtype = x.device.type, tensors[names.index("b")].dtype
    if x.dtype == dtype:
        route = _plain_route(key, names, tensors)
    else:  # experts give the type that they were given
        route = partial(_unfit, key) if w.top_k else lambda x, *others: launched(key, x.to(dtype), *others)
    return lambda *tensors: route(*tensors) if torch.get_autocast_dtype(device) == dtype else None


def _plain_route(key: str, names: list[str], tensors: Sequence[Tensor]) -> Route:
    w, inputs = workload_of(key), names.index("b")
    try:
        # The weights are checked first: if they have been moved or cast, it is no error.
        order = sorted(zip(names, tensors, strict=True), key=lambda named: named[0] != "b")
        views = {name: _view(w, name, tensor) for name, tensor in order}
        function, pays, _ = choose(key, views["a"].device, views["a"].shape[0])
        if not pays:
            return _leave
        call = calls_of(function).prepared(views)
    except InvalidInput as error:
        if error.field == "arch" or (error.field == "a" and not w.top_k):
            raise
        return partial(_unfit, key)
    copying = partial(with_copies, inputs, partial(launched, key), partial(_unfit, key))
    if not all(tensor.is_contiguous() for tensor in tensors[:inputs]):
        return copying
    return launching_route(call, list(map(names.index, views)), tensors, copying)


def _argument_names(w: Workload) -> list[str]:
    """In the order that `launched` takes them."""
    if w.top_k:
        return ["a", "ids", "weights", "b", "down", *["bias", "down_bias"] * w.bias]
    layers = len(w.projections)
    return ["a", *projection_names("b", layers), *projection_names("bias", layers * w.bias)]


def _view(w: Workload, name: str, tensor: Tensor) -> View:
    """With no address, since a route serves any."""
    view, shape = TORCH.view(name, tensor, 0), tuple(tensor.shape)
    if name in ("a", "ids", "weights"):  # which are copied if need be
        shape = (prod(shape[:-1]), shape[-1])
    elif not tensor.is_contiguous():
        raise InvalidInput(name, "is not contiguous")
    strides = packed_strides(shape)
    if "bias" not in name and name.startswith(("b", "down")) and w.b_layout == "col":
        shape, strides = ((*values[:-2], *values[-2:][::-1]) for values in (shape, strides))
    return view._replace(address=0, shape=shape, strides=strides)


def _leave(*tensors: Tensor) -> None:
    """The route of an M at which the kernel does not pay."""


def _unfit(key: str, *tensors: Tensor) -> None:
    decline(UNFIT, is_invariant(key))


@cache
def _warn_of_missing(key: str) -> None:
    _log.warning("%s is not loaded in this process, so PyTorch runs its layers; call swap or tune again", key)

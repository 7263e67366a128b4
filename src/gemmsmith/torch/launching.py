"""The shortest way from a swapped layer's tensors to its kernel. Every line of `launched` counts towards host time.

A form of call is checked once. After that a guard recognises it, and no tensor is made but D, in its final shape, and
any workspace. Nothing is kept of a layer's tensors, so none can go stale.
"""

import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from math import prod

import torch
from torch import is_grad_enabled
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.autograd import forward_ad

from gemmsmith.torch.fallbacks import GRADIENTS, NOT_PLAIN, OFF_GPU, UNFIT, decline, is_invariant, mismatch
from gemmsmith.torch.joining import joined_linear
from gemmsmith.torch.operators import Tensor, choose, loaded, wants_gradients, workload_of
from gemmsmith.torch.policy import EXPERTS, FUSED, PLAIN, Policy
from gemmsmith.torch.tally import counted
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.runtime.arrays import TORCH, View
from gemmsmith.tuner.runtime.calls import REMEMBERED_FORMS, Call
from gemmsmith.tuner.runtime.closures import closure
from gemmsmith.tuner.runtime.function import calls_of
from gemmsmith.tuner.workload.arguments import packed_strides
from gemmsmith.tuner.workload.fields import Workload

Route = Callable[..., Tensor | None]
Parts = dict[str, range]  # where each argument is among a call's tensors. Several that lie end to end make one array

_FORMS_OF_A_SHAPE = 16  # they differ in device, strides, type or mode
_RUN = """
def run({tensors}):
    {addresses}
    if {apart}:
        return None
    d, workspace = allocate(), {workspace}
    if launch(stream(), 1.0, 0.0, {arguments}):
        return d
    return realigned({tensors})
"""

_routes: dict[object, tuple[tuple[Callable[..., bool], Route], ...]] = {}
_log = logging.getLogger("gemmsmith.torch")


def launched(key: str, *tensors: Tensor) -> Tensor | None:
    """D, or None for a call that the stock layers are to make.

    A linear layer gives x, its weights and its biases. Experts give x, ids, weights, their matrices and their biases.
    """
    if (is_grad_enabled() and wants_gradients(*tensors)) or forward_ad._current_level >= 0:
        decline(GRADIENTS, is_invariant(key))
        return None
    form = key, len(tensors), tensors[0].shape
    for matches, route in _routes.get(form, ()):
        if matches(*tensors):
            return route(*tensors)
    if not loaded(key):
        _warn_of_missing(key)
        return None
    route = counted(_supervised(key, tensors))
    if len(_routes) >= REMEMBERED_FORMS:
        _routes.clear()
    _routes[form] = ((TORCH.guard(*tensors), route), *_routes.get(form, ()))[:_FORMS_OF_A_SHAPE]
    return route(*tensors)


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


def policy_of(w: Workload, tensors: int) -> Policy:
    if w.top_k:
        return EXPERTS
    return FUSED if w.activation != "none" or tensors > 2 + w.bias else PLAIN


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
    parts = _parts(w, len(tensors))
    if not parts or not all(map(is_plain, tensors)) or not x.ndim:
        return _leave
    if not autocast_type(x):
        return _plain_route(key, parts, tensors)
    device, dtype = x.device.type, tensors[parts["b"].start].dtype
    if x.dtype == dtype:
        route = _plain_route(key, parts, tensors)
    else:  # experts give the type that they were given
        route = _leave if w.top_k else lambda x, *others: launched(key, x.to(dtype), *others)
    return lambda *tensors: route(*tensors) if torch.get_autocast_dtype(device) == dtype else None


def _plain_route(key: str, parts: Parts, tensors: Sequence[Tensor]) -> Route:
    w, inputs = workload_of(key), parts["b"].start
    try:
        views = {name: _view(w, name, tensors[each.start : each.stop]) for name, each in parts.items()}
        function, pays, _ = choose(key, views["a"].device, views["a"].shape[0], policy_of(w, len(tensors)))
        if not pays:
            layers, whole = len(parts["b"]), views["b"].shape == (w.k, w.n)
            joins = layers > 1 and whole and w.gate == w.activation == "none"
            return partial(joined_linear, layers) if joins else _leave
        call = calls_of(function).prepared(views)
    except InvalidInput as error:  # the weights are checked first: if they have been moved or cast, it is no error
        if error.field == "arch" or (error.field == "a" and not w.top_k):
            raise
        return _leave
    if not all(each.is_contiguous() for each in tensors[:inputs]):
        return partial(_with_copies, key, inputs)
    return runner(call, parts, tensors, partial(_with_copies, key, inputs))


def _parts(w: Workload, tensors: int) -> Parts | None:
    if w.top_k:
        counts = dict.fromkeys(["a", "ids", "weights", "b", "down", *["bias", "down_bias"] * w.bias], 1)
    else:
        counts = {"a": 1} | dict.fromkeys(["b", *["bias"] * w.bias], (tensors - 1) // (1 + w.bias))
    ends = accumulate(counts.values())
    parts = {name: range(end - count, end) for (name, count), end in zip(counts.items(), ends, strict=True)}
    return {"b": parts["b"]} | parts if counts["b"] and sum(counts.values()) == tensors else None


def _view(w: Workload, name: str, tensors: Sequence[Tensor]) -> View:
    """With no address, since a route serves any."""
    first = tensors[0]
    view, shape = TORCH.view(name, first, 0), tuple(first.shape)
    if name in ("a", "ids", "weights"):  # which are copied if need be
        shape = (prod(shape[:-1]), shape[-1])
    elif len({(each.dtype, each.device, each.shape[1:]) for each in tensors}) > 1 or not all(
        each.ndim and each.is_contiguous() for each in tensors
    ):
        raise InvalidInput(name, "cannot be read as one array")
    else:
        shape = (sum(map(len, tensors)), *shape[1:])
    strides = packed_strides(shape)
    if name in ("b", "down") and w.b_layout == "col":
        shape, strides = ((*each[:-2], *each[-2:][::-1]) for each in (shape, strides))
    return view._replace(address=0, shape=shape, strides=strides)


def runner(call: Call, parts: Parts, tensors: Sequence[Tensor], realigned: Route) -> Route:
    shape, scratch = (*tensors[0].shape[:-1], call.d.shape[1]), call.missing_workspace_bytes
    apart = [
        f"address(t{index}) != {name} + {sum(each.nbytes for each in tensors[places.start : index])}"
        for name, places in parts.items()
        for index in places[1:]
    ]
    source = _RUN.format(
        tensors=", ".join(f"t{index}" for index in range(len(tensors))),
        addresses="; ".join(f"{name} = address(t{places.start})" for name, places in parts.items()),
        apart=" or ".join(apart) or "False",
        workspace="allocate_workspace()" if scratch else "None",
        arguments=", ".join([*parts, "address(d)", *["address(workspace)"] * bool(scratch)]),
    )
    constants = {
        "launch": call.run,
        "address": TORCH.address,
        "stream": TORCH.streams("a", tensors[0]),
        "allocate": TORCH.allocator(shape, packed_strides(shape), call.d.dtypes[0], call.device),
        "allocate_workspace": TORCH.allocator((scratch,), (1,), "uint8", call.device),
        "realigned": realigned,
    }
    return closure(source, constants)


def _with_copies(key: str, inputs: int, *tensors: Tensor) -> Tensor | None:
    """Copies each input that is strided or misaligned. If none is, the fault is a weight's."""
    fit = [each.is_contiguous() and not each.data_ptr() % 16 for each in tensors[:inputs]]
    if all(fit):
        return None
    copy = partial(torch.clone, memory_format=torch.contiguous_format)
    copies = [each if fits else copy(each) for each, fits in zip(tensors, fit, strict=False)]
    return launched(key, *copies, *tensors[inputs:])


def _leave(*tensors: Tensor) -> None:
    return None


@cache
def _warn_of_missing(key: str) -> None:
    _log.warning("%s is not loaded in this process, so PyTorch runs its layers; call swap or tune again", key)

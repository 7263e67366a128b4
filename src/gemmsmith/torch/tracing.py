"""The custom operator `gemmsmith::linear`, behind a swapped layer.

What depends on M or on an address is decided in here, where it cannot split a compiled graph. Once a form of call is
known, it makes no tensor but D, in its final shape, and any workspace.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from gemmsmith.torch.operators import Tensor, choose, define, refuse_gradients
from gemmsmith.tuner.runtime.arrays import TORCH
from gemmsmith.tuner.runtime.binding import UNBOUND, Binding, Caller, allocation, caller
from gemmsmith.tuner.runtime.calls import REMEMBERED_FORMS, Call
from gemmsmith.tuner.runtime.function import calls_of
from gemmsmith.tuner.runtime.prepared import Run
from gemmsmith.tuner.workload.arguments import packed_strides

# A binding's label is whether the layer lacks a bias.
_latest: dict[str, Binding] = {}
_by_form: dict[object, Binding] = {}


def linear(key: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.is_grad_enabled():
        refuse_gradients(x, weight, bias)
    tensors = (x, weight) if bias is None else (x, weight, bias)
    binding = _latest.get(key, UNBOUND)
    if binding.label is not (bias is None) or not binding.matches(*tensors):
        binding = _by_form.get(_form(key, x, bias), UNBOUND)
        if not binding.matches(*tensors):
            return _bind_and_call(key, x, weight, bias)
        _latest[key] = binding
    d = binding.call(tensors, 1.0, 0.0, None)
    return _bind_and_call(key, x, weight, bias) if d is None else d


def autocasts(x: Tensor, weight: Tensor) -> bool:
    """Whether PyTorch's own layer would work in another type."""
    device = x.device.type
    enabled = not x.is_meta and torch.is_autocast_enabled(device)
    return enabled and not x.dtype == weight.dtype == torch.get_autocast_dtype(device)


def _form(key: str, x: Tensor, bias: Tensor | None) -> object:
    return key, x.shape, x.stride(), bias is None


def _bind_and_call(key: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not x.is_contiguous() or x.data_ptr() % 16:
        return linear(key, x.clone(memory_format=torch.contiguous_format), weight, bias)
    tensors = (x, weight) if bias is None else (x, weight, bias)
    arrays = {"a": x.view(-1, x.shape[-1]), "b": weight.t(), "bias": bias}
    views = {name: TORCH.view(name, array, 0) for name, array in arrays.items() if array is not None}
    function, pays, _ = choose(key, views["a"].device, views["a"].shape[0])
    ours = pays and not autocasts(x, weight)  # a guard also notices whether autocast is on
    call = _caller(calls_of(function).prepared(views), list(views), x) if ours else _in_pytorch
    if len(_by_form) >= REMEMBERED_FORMS:
        _by_form.clear()
    _latest[key] = _by_form[_form(key, x, bias)] = Binding(bias is None, TORCH.guard(*tensors), call)
    d = call(tensors, 1.0, 0.0, None)
    return calls_of(function).refuse(views) if d is None else d


def _caller(call: Call, names: list[str], x: Tensor) -> Caller:
    shape, launch = (*x.shape[:-1], call.d.shape[1]), call.run
    if size := call.missing_workspace_bytes:
        launch = partial(_with_workspace, launch, TORCH.allocator((size,), (1,), "uint8", call.device))
    return caller(launch, names, TORCH, TORCH.streams("a", x), **allocation(TORCH, call, shape, packed_strides(shape)))


def _with_workspace(run: Run, allocate: Callable[[], Tensor], *inputs: Any) -> bool:
    workspace = allocate()
    return run(*inputs, workspace.data_ptr())


def _in_pytorch(tensors: Any, *_: Any) -> Tensor:
    return torch.nn.functional.linear(*tensors)


def _fake(key: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    refuse_gradients(x, weight, bias)
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


define(linear, _fake, "str key, Tensor x, Tensor weight, Tensor? bias")

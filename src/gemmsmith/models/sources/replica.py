"""A copy of a PyTorch module that is safe to run: it has no hooks, and random f32 tensors on the CPU for weights.

So the original may be on any device, or have no values at all. The copy records which attributes its code reads.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from math import prod
from types import MethodType
from typing import Any

Module = Any  # a torch.nn.Module
Tensor = Any
Path = tuple[str, ...]  # the names that lead from a module to an attribute

PLAIN_VALUES = (type(None), int, float, str, tuple, list, dict, set)
_CONTENTS = ("_parameters", "_buffers", "_modules")
_STEP = 16  # numbers from one matrix of a stack to the next, which keeps them aligned


@contextmanager
def replica(module: Module, reads: set[Path], stand_ins: Mapping[str, object] = {}) -> Iterator[Module]:
    """`stand_ins` take the place of attributes. Inside, random numbers repeat, and the caller's are kept."""
    import torch

    on_cpu = torch.device("cpu")
    with torch.random.fork_rng(devices=[]), torch.no_grad(), on_cpu, torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        yield _copy(module, (), reads, stand_ins)


def random_like(shape: tuple[int, ...]) -> Tensor:
    """The matrices of a stack overlap, so that all of a layer's experts take the memory of one."""
    import torch

    if len(shape) < 2:
        return torch.randn(shape, dtype=torch.float32)
    stacked, (rows, columns) = prod(shape[:-2]), shape[-2:]
    numbers = torch.empty(rows * columns + _STEP * stacked, dtype=torch.float32)
    bound = 2 / max(rows, columns, 1) ** 0.5
    return numbers.uniform_(-bound, bound).as_strided((stacked, rows, columns), (_STEP, columns, 1)).view(shape)


def has_own_forward(module: Module) -> bool:
    """Whether `forward` has been replaced on this one module, by anything but a kernel from the Hugging Face Hub.

    transformers puts those into activations and norms by default. Each is a GPU version of its class's `forward`.
    """
    own = vars(module)
    hub_layer = getattr(own.get("_kernel_repo"), "layer_name", None)
    return "forward" in own and getattr(own["forward"], "__qualname__", None) != f"{hub_layer}.forward"


def _copy(module: Module, path: Path, reads: set[Path], stand_ins: Mapping[str, object]) -> Module:
    copied: Module = object.__new__(_recording(type(module)))  # type: ignore[arg-type]
    state = {name: copy.copy(value) if type(value) in PLAIN_VALUES else value for name, value in vars(module).items()}
    if not has_own_forward(module):
        state.pop("forward", None)
    for name, value in state.items():
        if isinstance(value, MethodType) and value.__self__ is module:
            state[name] = MethodType(value.__func__, copied)
    children = state["_modules"] = dict(module._modules)
    for name, child in children.items():
        if child is not None:
            children[name] = stand_ins[name] if name in stand_ins else _copy(child, (*path, name), reads, {})
    added = {name: value for name, value in stand_ins.items() if name not in children}
    copied.__dict__.update(state, __watch__=(path, reads, added))
    return copied


@cache
def _recording(kind: Any) -> Any:
    def __getattribute__(self: Module, name: str) -> Any:
        if name.startswith("__") or name in _CONTENTS:
            return object.__getattribute__(self, name)
        path, reads, made = self.__watch__
        reads.add((*path, name))
        if name in made:
            return made[name]
        try:
            value = kind.__getattribute__(self, name)
        except AttributeError:
            value = kind.__getattr__(self, name)
        if (safe := _safe(value, (*path, name), reads)) is not value:
            made[name] = safe
        return safe

    def __setattr__(self: Module, name: str, value: object) -> None:
        self.__watch__[2][name] = value

    def __call__(self: Module, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    methods = {"__getattribute__": __getattribute__, "__setattr__": __setattr__, "__call__": __call__}
    return type(kind)(kind.__name__, (kind,), methods | {"__module__": kind.__module__})


def _safe(value: Any, path: Path, reads: set[Path]) -> Any:
    import torch

    if isinstance(value, torch.Tensor):
        if value.is_floating_point():
            return random_like(tuple(value.shape))
        return torch.zeros(value.shape, dtype=value.dtype)
    if isinstance(value, PLAIN_VALUES) or callable(value) or not hasattr(value, "__dict__"):
        return value
    return _Record(value, path, reads)


class _Record:
    """An object that a module holds, such as its config. Its values can be read, but its methods might change it."""

    def __init__(self, original: object, path: Path, reads: set[Path]) -> None:
        self.__watch__ = original, path, reads

    def __getattr__(self, name: str) -> Any:
        original, path, reads = self.__watch__
        reads.add((*path, name))
        value = getattr(original, name)
        if getattr(value, "__self__", None) is original:
            raise RuntimeError(f"{'.'.join((*path, name))} cannot be called on a copy")
        return copy.copy(value) if type(value) in PLAIN_VALUES else _safe(value, (*path, name), reads)

"""The attributes that a stock module read when it was compared with a kernel, which is right only while they hold."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial, reduce
from inspect import isfunction, ismethod
from typing import Any

import torch

from gemmsmith.models.sources.replica import PLAIN_VALUES, Module, Path

Entries = tuple[tuple[Any, str, Any], ...]  # an owner, the name of its attribute, and the value


@dataclass(eq=False)
class Settings:
    """A deep copy of the model gets settings that refer to the copy."""

    values: Entries  # which must stay equal
    objects: Entries  # which must stay the same
    methods: Entries  # of the owner's class, which must too
    children: Entries  # which must also get no hooks

    @classmethod
    def of(cls, module: Module, reads: Iterable[Path]) -> "Settings":
        values, objects, methods, children = [], [], [], []
        for *way, name in sorted(reads):
            owner = attribute(module, tuple(way))
            value = getattr(owner, name, None)
            if isinstance(value, torch.nn.Module):
                children.append((owner, name, value))
            elif name not in vars(owner) and isfunction(function := getattr(type(owner), name, None)):
                methods.append((owner, name, function))
            elif isinstance(value, PLAIN_VALUES) or ismethod(value):
                values.append((owner, name, value if ismethod(value) else copy.copy(value)))
            elif not isinstance(value, torch.Tensor):
                objects.append((owner, name, value))
        return cls(tuple(values), tuple(objects), tuple(methods), tuple(children))

    def hold(self) -> bool:
        """Every call asks. torch.compile traces this, and so compiles again after an edit."""
        for owner, name, value in self.values:
            found = getattr(owner, name, None)
            if type(found) is not type(value) or found != value:
                return False
        for owner, name, value in self.objects:
            if getattr(owner, name, None) is not value:
                return False
        for owner, name, function in self.methods:
            if name in owner.__dict__ or getattr(type(owner), name) is not function:
                return False
        for owner, name, child in self.children:
            if owner._modules.get(name) is not child or child._forward_hooks or child._forward_pre_hooks:
                return False
        return True


def attribute(module: Module, path: Path) -> Any:
    return reduce(lambda owner, name: getattr(owner, name, None), path, module)


def fingerprint(module: Module, reads: Iterable[Path]) -> list[object]:
    """Equal for two modules that would take the same steps, whatever their weights."""
    return [_essence(attribute(module, path)) for path in sorted(reads)]


def _essence(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return value.shape
    if isinstance(value, partial):
        return _essence(value.func), [*map(_essence, value.args)], _essence(value.keywords)
    if isinstance(value, dict):
        return {name: _essence(member) for name, member in value.items()}
    if isinstance(value, tuple | list):
        return [*map(_essence, value)]
    if ismethod(value):
        return value.__func__
    if isinstance(value, torch.nn.Module):
        return type(value)
    return value if isinstance(value, PLAIN_VALUES) else id(value)

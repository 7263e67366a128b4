"""A module with fused layers: it stays the same object, and its class gains another `forward`."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

from torch.nn.modules import module as hooks

from gemmsmith.models.layers import Module
from gemmsmith.torch.fusion.decorators import redecorated, undecorated
from gemmsmith.torch.layers.adapters import adapted, is_active, layer_under
from gemmsmith.torch.layers.settings import Settings
from gemmsmith.torch.layers.site import Product
from gemmsmith.torch.operators.fallbacks import EDITED, WATCHED, decline
from gemmsmith.torch.operators.registry import Tensor

Forward = Callable[..., Any]


@dataclass(eq=False)
class Fusion:
    layers: tuple[Module, ...]
    names: tuple[str, ...]  # under which the module calls them, or their adapters
    called: tuple[Module, ...]  # what had those names at the swap
    product: Product
    activation: Callable[[Tensor], Tensor] | None
    activates: bool  # whether the product's function has the activation
    gated: bool
    # The children that it relies on, each with its name, its class and any `forward` from the Hugging Face Hub.
    modules: tuple[tuple[str, Module, type, Forward | None], ...]
    functions: tuple[tuple[str, object], ...]  # and the other attributes
    stock: tuple[Any, Forward]  # the class of its layers, and the `forward` that this had
    settings: Settings | None  # of its activation
    batch_invariant: bool

    def holds(self, parent: Module) -> bool:
        """Whether the children are still those that were fused, and nothing has come to watch or change their calls."""
        children = parent._modules
        for name, module, kind, forward in self.modules:
            own = module.__dict__  # quicker than a module's attributes
            if own["_forward_hooks"] or own["_forward_pre_hooks"]:
                return False
            if (child := children.get(name)) is not module and not self._may_adapt(name, child):
                return False
            if type(module) is not kind or own.get("forward") != forward:
                return False
        stock, compared = self.stock
        if stock.forward is not compared or (self.settings is not None and not self.settings.hold()):
            return False
        return not self.functions or all(getattr(parent, name, None) is function for name, function in self.functions)

    def _may_adapt(self, name: str, child: Module) -> bool:
        """The GEMMs of an adapter that came after the swap are not batch-invariant."""
        if name not in self.names:
            return False
        index = self.names.index(name)
        return layer_under(child) is self.layers[index] and (not self.batch_invariant or child is self.called[index])

    def run(self, parent: Module, x: Tensor) -> Any:
        children, adapters = parent._modules, {}
        for index, name in enumerate(self.names):
            if children[name] is not self.layers[index] and is_active(children[name]):
                adapters[index] = children[name]
        if self.activates and not adapters and (d := self.product.activated(self.layers, x)) is not None:
            return d
        if (parts := self.product.parts(self.layers, x, adapted=bool(adapters))) is None:
            parts = [children[name](x) for name in self.names]
        elif adapters:
            parts = [adapted(adapters[index], x, d) if index in adapters else d for index, d in enumerate(parts)]
        return parts if self.activation is None else activate(self.activation, parts, self.gated)


def activate(activation: Callable[[Tensor], Tensor], parts: Sequence[Tensor], gated: bool) -> Tensor:
    """What the stock module makes of its layers' results."""
    if not gated:
        return activation(parts[0])
    gate, up = parts if len(parts) == 2 else parts[0].chunk(2, -1)
    return activation(gate) * up


def has_global_hooks() -> bool:
    return bool(hooks._global_forward_hooks or hooks._global_forward_pre_hooks)


def fused_class(stock: Any, fused: Forward) -> type:
    """A subclass under the same name, as libraries find modules by that."""
    decorated = stock.forward
    unfused = undecorated(decorated)

    @wraps(unfused)
    def body(self: Module, *args: Any, **kwargs: Any) -> Any:
        """It chooses inside the decorators, which may add hooks."""
        fusions = getattr(self, "gemmsmith_fusions", ())
        watched = hooks._global_forward_hooks or hooks._global_forward_pre_hooks
        for fusion in fusions:
            if watched or not fusion.holds(self):
                return _unfused(unfused, self, args, kwargs, WATCHED if watched else EDITED)
        return (fused if fusions else unfused)(self, *args, **kwargs)

    ours = redecorated(decorated, body)

    @wraps(decorated)
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        if stock.forward is not decorated:
            return _unfused(stock.forward, self, args, kwargs, EDITED)
        return ours(self, *args, **kwargs)

    def __deepcopy__(self: Module, memo: dict[int, Any]) -> Module:
        memo[id(self)] = copied = object.__new__(type(self))
        copied.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return copied

    def __reduce_ex__(self: Module, protocol: int) -> tuple[Any, ...]:
        """A pickle has the stock module, since this class exists in no other process."""
        state = {name: value for name, value in self.__getstate__().items() if name != "gemmsmith_fusions"}
        return object.__new__, (stock,), state

    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    methods = {"forward": forward, "__deepcopy__": __deepcopy__, "__reduce_ex__": __reduce_ex__}
    return type(stock)(stock.__name__, (stock,), names | methods | {"gemmsmith_stock": stock, "gemmsmith_fusions": ()})  # type: ignore[no-any-return]


def _unfused(forward: Forward, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str) -> Any:
    for fusion in module.gemmsmith_fusions:
        decline(reason, fusion.batch_invariant)
    return forward(module, *args, **kwargs)


def stock_class(module: Module) -> Any:
    return vars(type(module)).get("gemmsmith_stock", type(module))


def unfuse(model: Module) -> None:
    for module in model.modules():
        if vars(module).pop("gemmsmith_fusions", None):
            module.__class__ = stock_class(module)


def in_sequence(self: Module, input: Tensor) -> Tensor:
    """The fused `forward` of an nn.Sequential, where each fusion is a layer and the module after it."""
    fusions: Sequence[Fusion] = self.gemmsmith_fusions
    done, skip = 0, False
    for name, module in self._modules.items():
        if skip:
            skip = False
        elif done < len(fusions) and name == fusions[done].modules[0][0]:
            input, done, skip = fusions[done].run(self, input), done + 1, True
        else:
            input = module(input)
    return input

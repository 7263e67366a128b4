"""PEFT's adapters, which are known by their attributes, so that PEFT is never imported.

An adapter takes the place of a layer, and calls that as its `base_layer`.
"""

from collections.abc import Iterator
from typing import Any

from gemmsmith.models.layers import Module
from gemmsmith.torch.operators.registry import Tensor

_LORA = "peft.tuners.lora.layer"


def is_adapter(module: Module) -> bool:
    """PEFT's `modules_to_save` are whole copies of a layer, and have no `base_layer`."""
    return hasattr(type(module), "adapter_layer_names") and "base_layer" in module._modules


def modules_of_adapter(module: Module) -> Iterator[Module]:
    """What PEFT has put beside a layer."""
    for name in module.adapter_layer_names if is_adapter(module) else ():
        if (adapters := module._modules.get(name)) is not None:
            yield from adapters.modules()


def layer_under(module: Module) -> Module:
    """The base layer of plain LoRA, which may be multiplied before the adapter is called. Any other module is its own.

    Other adapters may change a layer's weight before they call it, and so does LoRA once it is merged and disabled.
    """
    kind = type(module)
    if kind.__name__ != "Linear" or kind.__module__ != _LORA or kind.forward.__module__ != _LORA:
        return module
    own = module.__dict__
    watched = own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]
    if watched or "forward" in own or own.get("lora_variant") or (module.disable_adapters and module.merged):
        return module
    return own["_modules"]["base_layer"]


def is_active(lora: Module) -> bool:
    """Otherwise its result is that of its base layer."""
    return not (lora.disable_adapters or lora.merged)


def adapted(lora: Module, x: Tensor, d: Tensor) -> Tensor:
    """What PEFT's own code makes of x, given that the base layer makes d of it."""
    return type(lora).forward(_Multiplied(lora, x, d), x)


class _Multiplied:
    """An adapter as one call of its `forward` sees it, so that nothing is left on the model."""

    def __init__(self, lora: Module, x: Tensor, d: Tensor) -> None:
        self._lora, self._x, self._d = lora, x, d

    def base_layer(self, x: Tensor) -> Tensor:
        return self._d if x is self._x else self._lora.base_layer(x)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lora, name)

"""Refuses the parts of an adapter that a quantised layer cannot take. PEFT and transformers would leave them out."""

from collections.abc import Iterable
from functools import cache, partial
from typing import Any

from torch.nn.modules.module import register_module_module_registration_hook

from gemmsmith.models.layers import Module
from gemmsmith.tuner.errors import InvalidInput


def check_adapter(prefix: str, keys: Iterable[str]) -> None:
    """`keys` are those of the tensors that are being loaded, and the quantised layer's own begin with `prefix`."""
    for key in keys:
        if key.startswith(prefix) and not key.startswith(f"{prefix}source."):
            problem = f"{key} cannot be loaded, as its layer is quantised"
            raise InvalidInput("adapter", f"{problem}; merge the adapter into the checkpoint before that is quantised")


def check_later_adapters(model: Module, quantised: dict[str, Module]) -> None:
    """transformers' `load_adapter` goes around `load_state_dict`, and through this static method."""
    model._load_pretrained_model = partial(_checked_load, list(quantised))
    kinds: set[type] = set(map(type, quantised.values()))
    for kind in kinds:
        _refuse_copies_to_train(kind)


def _checked_load(paths: list[str], model: Module, *args: Any, **kwargs: Any) -> Any:
    result = type(model)._load_pretrained_model(model, *args, **kwargs)
    for path in paths:
        check_adapter(f"{path}.", result[0].unexpected_keys)
    return result


@cache
def _refuse_copies_to_train(kind: type) -> None:
    """For `modules_to_save`, PEFT trains a copy of a layer. Only this global hook sees its wrapper put in place."""

    def check(parent: Module, name: str, wrapper: Module) -> None:
        for group in getattr(type(wrapper), "adapter_layer_names", ()):
            copies = wrapper._modules.get(group)
            if copies is not None and any(isinstance(module, kind) for module in copies.modules()):
                problem = f"the weights of {name} are quantised, so they cannot be trained or replaced"
                raise InvalidInput("adapter", f"{problem}; leave it out of modules_to_save, or keep it in 16 bits")

    register_module_module_registration_hook(check)

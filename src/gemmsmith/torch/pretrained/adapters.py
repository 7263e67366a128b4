"""Refuses an adapter that has weights for quantised experts. PEFT and transformers would warn, and leave them out."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from gemmsmith.models.layers import Module
from gemmsmith.tuner.errors import InvalidInput


def check_adapter(prefix: str, keys: Iterable[str]) -> None:
    """`keys` are those of the tensors that are being loaded, and the experts' own begin with `prefix`."""
    for key in keys:
        if key.startswith(prefix) and not key.startswith(f"{prefix}source."):
            problem = f"{key} is for quantised experts, which cannot take an adapter"
            raise InvalidInput("adapter", f"{problem}; merge it into the checkpoint before that is quantised")


def check_later_loads(model: Module, experts: list[str]) -> None:
    """transformers' `load_adapter` goes around `load_state_dict`, and through this static method."""
    model._load_pretrained_model = partial(_checked_load, experts)


def _checked_load(experts: list[str], model: Module, *args: Any, **kwargs: Any) -> Any:
    result = type(model)._load_pretrained_model(model, *args, **kwargs)
    for path in experts:
        check_adapter(f"{path}.", result[0].unexpected_keys)
    return result

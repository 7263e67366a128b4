"""transformers' experts as a site, through its ExpertsInterface. Imported only for a model that has them."""

import inspect
from collections.abc import Callable
from typing import Any

from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

from gemmsmith.torch.launching import launched
from gemmsmith.torch.linear import TYPES, obstacle_of
from gemmsmith.torch.operators import Tensor, register, traced
from gemmsmith.torch.policy import EXPERTS
from gemmsmith.torch.sites import Site
from gemmsmith.torch.tracing import recorded_experts
from gemmsmith.tuner.runtime.function import Function
from gemmsmith.tuner.workload.layers import UNKNOWN_ACTIVATION, Layer, Module

IMPLEMENTATION = "gemmsmith"


class TunedConfig:
    """A swapped module's view of its config, which other layers and other models may share, and so stays as it is."""

    _experts_implementation = IMPLEMENTATION

    def __init__(self, stock: Any, key: str, parameters: tuple[str, ...], act_fn: Module | None) -> None:
        self.stock, self.key, self.parameters, self.act_fn = stock, key, parameters, act_fn

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # as copying and pickling ask, before there is a `stock`
            raise AttributeError(name)
        return getattr(self.stock, name)


def _forward(module: Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    config, inputs = module.config, (hidden_states, top_k_index, top_k_weights)
    own, act_fn, d = module._parameters, module._modules.get("act_fn"), None
    if act_fn is config.act_fn and (act_fn is None or not (act_fn._forward_hooks or act_fn._forward_pre_hooks)):
        parameters = [own[name] if name in own else getattr(module, name) for name in config.parameters]  # for speed
        d = (recorded_experts if traced() else launched)(config.key, *inputs, *parameters)
    if d is None:
        eager = type(module).forward.__wrapped__
        return ALL_EXPERTS_FUNCTIONS.get_interface(config.stock._experts_implementation, eager)(module, *inputs)
    return d


ExpertsInterface.register(IMPLEMENTATION, _forward)


class ExpertsSite(Site):
    policy = EXPERTS

    @classmethod
    def of(cls, module: Module, layer: Layer) -> Site:
        if not _dispatches(type(module).forward):
            apart = f"{type(module).__name__} does not go through transformers' ExpertsInterface"
            return Site(layer.path, module, layer.weights, obstacle=apart)
        obstacle = obstacle_of(module, *(getattr(module, name) for name in _parameters(module)))
        if layer.activation == UNKNOWN_ACTIVATION:
            obstacle = "no kernel has its experts' activation"
        elif not layer.top_k:
            obstacle = "nothing says how many experts a token takes"
        return cls(
            layer.path, module, layer.weights, layer.fields() | {"dtype": TYPES.get(module.down_proj.dtype)}, obstacle
        )

    def install(self, function: Function) -> None:
        module = self.module
        module.config = TunedConfig(
            module.config, register(function), _parameters(module), module._modules.get("act_fn")
        )

    def remove(self) -> None:
        if isinstance(self.module.config, TunedConfig):
            self.module.config = self.module.config.stock


def _dispatches(forward: Callable[..., Tensor]) -> bool:
    return inspect.isfunction(forward) and any(
        each is ALL_EXPERTS_FUNCTIONS for each in inspect.getclosurevars(forward).nonlocals.values()
    )


def _parameters(module: Module) -> tuple[str, ...]:
    matrices = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    return *matrices, *(f"{name}_bias" for name in matrices if module.has_bias)

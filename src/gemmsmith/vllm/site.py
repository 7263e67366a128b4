"""A site: one of vLLM's layers, with the function that may stand in for its own method."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from gemmsmith.models.layers import Module
from gemmsmith.torch.operators.quantised import constants_of
from gemmsmith.torch.operators.registry import Tensor, register
from gemmsmith.tuner.runtime.arrays import TORCH
from gemmsmith.tuner.runtime.function import Function
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.vllm.formats import Weights
from gemmsmith.vllm.verdicts import Verdict

Inputs = tuple[Tensor, ...]  # x, and then a bias or what routes it
Method = Callable[..., Tensor]  # of a layer and its inputs


class Left(NamedTuple):
    """A layer that stays vLLM's."""

    path: str
    reason: str


@dataclass(eq=False)
class Site:
    path: str
    layer: Module
    weights: Weights
    workload: Workload  # at any M
    verdict: Verdict = field(init=False)  # once it is installed
    key: str = field(init=False)  # of its function
    _constants: list[tuple[str, Callable[[Tensor], Tensor] | None]] = field(init=False)  # parameters and conversions

    def bind(self, function: Function) -> None:
        names, conversions, self.key = self.weights.names, self.weights.conversions, register(function)
        self._constants = [(names.get(name, name), conversions.get(name)) for name in constants_of(self.workload)]

    def stock(self, layer: Module, *inputs: Tensor) -> Tensor:
        """vLLM's result. The `layer` is this site's or a twin of it, here and in `ours`."""
        raise NotImplementedError

    def ours(self, layer: Module, *inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def inputs(self, x: Tensor, random: torch.Generator) -> Inputs:
        """Those of a call with this x."""
        raise NotImplementedError

    def rival(self) -> list[Any]:
        """The objects through which vLLM would multiply. Their classes tell one rival from another."""
        raise NotImplementedError

    def install(self, verdict: Verdict) -> None:
        """Sends the layer's calls to `ours`, at the values of M that the verdict takes."""
        raise NotImplementedError

    def tensors(self, layer: Module, *inputs: Tensor) -> list[Tensor]:
        """Those that the function takes. None is kept, since vLLM may replace a parameter at any time."""
        tensors, parameters = [*inputs], layer._parameters
        for name, convert in self._constants:
            tensors.append(convert(parameters[name]) if convert else parameters[name])
        return tensors

    @property
    def device(self) -> torch.device:
        return next(self.layer.parameters()).device

    @property
    def gpu(self) -> int:
        return TORCH.device("weight", next(self.layer.parameters()))

"""The modules that stand in for a checkpoint's quantised layers, and their sites.

Until a function is installed, a module's `source` is the checkpoint's files. From then on it is the function's
`Operands`. A call that no kernel can make dequantises those, one matrix at a time.
"""

import logging
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Protocol

import torch
from torch.utils.checkpoint import checkpoint

from gemmsmith.torch.operators import Tensor, traced, wants_gradients
from gemmsmith.torch.policy import ALWAYS
from gemmsmith.torch.pretrained.matrix import Matrix, joined
from gemmsmith.torch.pretrained.operands import OPERANDS, Operands
from gemmsmith.torch.sites import Product, Site
from gemmsmith.tuner.epilogue.pytorch import activated
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.runtime.function import Function, calls_of
from gemmsmith.tuner.workload.fields import SCALE_BLOCK
from gemmsmith.tuner.workload.layers import Module

_log = logging.getLogger("gemmsmith.torch")


class Source(Protocol):
    def matrix(self, operand: str = "b", group: int = 0) -> Matrix: ...


class QuantisedLinear(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, source: Source, fields: dict[str, Any], dtype: torch.dtype, common: object) -> None:
        """Layers can be fused only if they have the same `common`: what a function takes once for all its outputs."""
        super().__init__()
        self.source, self.fields, self.dtype, self.common = source, fields, dtype, common
        self.out_features, self.in_features = fields["n"], fields["k"]
        self.start = 0  # of its rows in the source
        self.alone = False  # whether the source's function computes this layer and no more
        self.fused = False  # by the swap in force

    def forward(self, input: Tensor) -> Tensor:
        d = self._modules["source"].multiply(input) if self.alone else None
        return _slowly(lambda x: self.matrix().linear(x), input) if d is None else d

    def matrix(self) -> Matrix:
        return self.source.matrix().changed(lambda array: array[self.start : self.start + self.out_features])

    @property
    def weight(self) -> Tensor:
        """A dequantised copy, for the models that read a layer's weight in their own code."""
        return self.matrix().dequantised().to(self.dtype)

    @property
    def bias(self) -> Tensor | None:
        return self.matrix().arrays["bias"][:, 0] if self.fields["bias"] else None

    def gemmsmith_site(self, path: str) -> Site:
        return _LinearSite(path, self, self.out_features * self.in_features, self.fields)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, b_dtype={self.fields['b_dtype']}"


class QuantisedExperts(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, source: Source, fields: dict[str, Any], dtype: torch.dtype) -> None:
        super().__init__()
        self.source, self.fields, self.dtype, self.num_experts = source, fields, dtype, fields["groups"]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if top_k_weights.dtype is not self.dtype:
            top_k_weights = top_k_weights.float()
        d = self._modules["source"].multiply(hidden_states, top_k_index, top_k_weights)
        return _slowly(self._in_pytorch, hidden_states, top_k_index, top_k_weights) if d is None else d

    def _in_pytorch(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        d = torch.zeros_like(x, dtype=torch.float32)
        for expert in set(ids.flatten().tolist()).intersection(range(self.num_experts)):
            tokens, places = torch.where(ids == expert)
            up, down = (self.source.matrix(operand, expert) for operand in OPERANDS)
            h = activated(up.linear(x[tokens]), self.fields["gate"], self.fields["activation"])
            d = d.index_add(0, tokens, down.linear(h).float() * weights[tokens, places, None])
        return d.to(x.dtype)

    def gemmsmith_site(self, path: str) -> Site:
        matrices = self.num_experts * (2 if self.fields["gate"] == "none" else 3)
        return _ExpertsSite(path, self, matrices * self.fields["n"] * self.fields["k"], self.fields)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={self.fields[name]}" for name in ("groups", "top_k", "n", "k", "b_dtype"))


class ScaledActivation(torch.nn.Module):  # type: ignore[misc]
    """AWQ's: the next layer's weights have been multiplied by `scales`."""

    def __init__(self, act: Module, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.act, self.scales = act, torch.nn.Parameter(torch.empty(width, dtype=dtype, device="meta"))

    def forward(self, input: Tensor) -> Tensor:
        return self.act(input) / self.scales


class _QuantisedSite(Site):
    policy = ALWAYS

    def operands(self, function: Function, matrix_of: Callable[[str], Matrix]) -> Operands:
        try:
            return Operands(function, matrix_of)
        except InvalidInput as error:
            raise InvalidInput("checkpoint", f"{self.path} cannot be packed: {error}") from None


class _LinearSite(_QuantisedSite):
    def install(self, function: Function) -> None:
        if not self.module.fused:
            self._share([self.module], function)

    def remove(self) -> None:
        """The weights stay as they are, since nothing else could multiply them."""
        self.module.fused = False

    def fuses(self, members: Sequence[Site]) -> bool:
        whole_blocks = self.workload.scale != "block" or not any(each.workload.n % SCALE_BLOCK for each in members[:-1])
        return whole_blocks and all(each.module.common == self.module.common for each in members)

    def fuse(self, members: Sequence[Site], function: Function) -> Product:
        self._share([each.module for each in members], function)
        for each in members:
            each.module.fused = True
        return _Shared()

    def _share(self, layers: Sequence[Module], function: Function) -> None:
        operands, start = self.operands(function, lambda _: joined([each.matrix() for each in layers])), 0
        alone = calls_of(function).workload.function_id == self.workload.function_id
        for layer in layers:
            layer.source, layer.start, layer.alone = operands, start, alone
            start += layer.out_features


class _Shared(Product):
    def multiply(self, layers: Sequence[Module], x: Tensor) -> Tensor | None:
        return layers[0]._modules["source"].multiply(x)


class _ExpertsSite(_QuantisedSite):
    def install(self, function: Function) -> None:
        source, experts = self.module.source, range(self.module.num_experts)
        self.module.source = self.operands(
            function, lambda operand: joined([source.matrix(operand, each) for each in experts], torch.stack)
        )


def _slowly(compute: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """The backward pass dequantises again, or else the whole model would be kept in 16 bits until then."""
    if not traced():
        _warn_of_slow_path()
    return checkpoint(compute, *inputs, use_reentrant=False) if wants_gradients(*inputs) else compute(*inputs)


@cache
def _warn_of_slow_path() -> None:
    _log.warning(
        "gemmsmith is dequantising a layer in PyTorch, which is slow. It does so for gradients, off the GPU, "
        "and for a fused layer that is called alone, as it is when it has a hook"
    )

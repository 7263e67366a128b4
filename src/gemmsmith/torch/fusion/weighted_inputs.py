"""Llama 4's experts, which weight a token before its expert, and not after.

Its block gives every token to every expert, as zeros for all but one. So it is the block's `forward` that is replaced.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch

from gemmsmith.models import workloads
from gemmsmith.models.layers import UNKNOWN_ACTIVATION, Layer, Module
from gemmsmith.models.sources.replica import Path, random_like, replica
from gemmsmith.torch import races
from gemmsmith.torch.fusion.modules import fused_class, stock_class
from gemmsmith.torch.layers.comparison import Comparisons, sample, worst_row
from gemmsmith.torch.layers.experts import NO_ACTIVATION, mixture, name_and_version
from gemmsmith.torch.layers.linear import TYPES, obstacle_of
from gemmsmith.torch.layers.settings import Settings
from gemmsmith.torch.layers.site import Site
from gemmsmith.torch.operators.dispatch import launched, must_launch
from gemmsmith.torch.operators.layers import recorded_experts
from gemmsmith.torch.operators.library import traced
from gemmsmith.torch.operators.policy import FUSED, Race
from gemmsmith.torch.operators.registry import Tensor, register
from gemmsmith.tuner.runtime.function import Function

_TRIAL_N = 16  # the stock block runs every expert, and takes their width from their weights
_RECORDERS = "transformers.utils.output_capturing"  # whose hooks change nothing, and stay once they are added


@dataclass(eq=False, kw_only=True)
class WeightedInputsSite(Site):
    """Its module is the experts."""

    block: Module
    reads: set[Path] = field(default_factory=set)  # what the stock block read when it was compared

    policy = FUSED

    @classmethod
    def of(cls, block: Module, layer: Layer) -> Site:
        experts = block.experts
        obstacle = obstacle_of(block) or obstacle_of(experts, experts.gate_up_proj, experts.down_proj)
        if layer.activation == UNKNOWN_ACTIVATION:
            obstacle = NO_ACTIVATION
        elif layer.top_k != 1:
            obstacle = "it weights a token before its experts, and gives it to more than one"
        fields = workloads.of_layer(layer, TYPES.get(experts.down_proj.dtype))
        return cls(layer.path, experts, layer.weights, fields, obstacle, block=block)

    def compare(self, comparisons: Comparisons) -> None:
        w, forward = self.workload, stock_class(self.block).forward

        def trial(reads: set[Path]) -> float:
            with replica(self.block, reads, {"shared_expert": partial(torch.mul, 1e-3)}) as block:
                block.experts.gate_up_proj = random_like((w.groups, w.k, 2 * _TRIAL_N))
                block.experts.down_proj = random_like((w.groups, _TRIAL_N, w.k))
                x = sample(w.k)[None]
                ours = (*_routed(block, x, partial(mixture, w)), *_routed(block, x, lambda *_: None))
                return max(worst_row(*pair) for pair in zip(ours, 2 * forward(block, x), strict=True))

        self.obstacle, self.reads = comparisons.verdict(self.block, (w.function_id, forward), trial)
        if not self.obstacle and not self._served("").holds(self.block):
            self.obstacle = "it, its activation or its router has a hook"

    def needs_race(self, span: Race) -> bool:
        return True

    def rival(self) -> str:
        return name_and_version(self.module)

    def speedup(self, key: str, x: Tensor, random: torch.Generator) -> float:
        """The router and the shared expert are the same on both sides, and are left out."""
        experts, logits = races.twin(self.module, {}), races.routing_scores(len(x), self.workload.groups, random)
        scores = (logits.sigmoid() * (logits == logits.amax(-1, keepdim=True))).to(x.dtype)
        ours = partial(_by_chosen_expert, partial(must_launch, key), experts, x, scores)
        return races.eager_speedup(partial(_by_every_expert, experts.forward, x, scores), ours, x.device)

    def install(self, function: Function) -> None:
        stock = stock_class(self.block)
        self.block.__class__ = _class_for(stock, stock.forward)
        self.block.gemmsmith_fusions = (self._served(register(function, self.race.overruled)),)

    def _served(self, key: str) -> "_Served":
        settings = Settings.of(self.block, self.reads - {("router",), ("shared_expert",)})
        return _Served(key, self.block.router, settings, self.workload.batch_invariant)


@dataclass(eq=False)
class _Served:
    """What the block holds, as another module holds a `Fusion`."""

    key: str
    router: Module  # which is known to give a token one score that is not zero
    settings: Settings
    batch_invariant: bool

    def holds(self, block: Module) -> bool:
        for hook in self.router._forward_hooks.values():
            if getattr(hook, "__module__", None) != _RECORDERS:
                return False
        return block._modules.get("router") is self.router and self.settings.hold()


def _routed(block: Module, hidden_states: Tensor, multiply: Callable[..., Tensor | None]) -> tuple[Tensor, Tensor]:
    """Where `multiply` leaves the call to PyTorch, the experts are called as the stock block calls them."""
    x, experts = hidden_states.reshape(-1, hidden_states.shape[-1]), block.experts
    scores, logits = block.router(x)
    if (d := _by_chosen_expert(multiply, experts, x, scores)) is None:
        d = _by_every_expert(experts, x, scores)
    return block.shared_expert(x).add_(d), logits


def _by_chosen_expert(multiply: Callable[..., Tensor | None], experts: Module, x: Tensor, scores: Tensor) -> Tensor:
    score, ids = scores.max(-1, keepdim=True)
    return multiply(x * score, ids, torch.ones_like(score), experts.gate_up_proj, experts.down_proj)


def _by_every_expert(experts: Callable[[Tensor], Tensor], x: Tensor, scores: Tensor) -> Tensor:
    inputs = x * scores.T[..., None]
    return experts(inputs.reshape(-1, x.shape[-1])).reshape(inputs.shape).sum(0)


def _forward(self: Module, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    multiply = partial(recorded_experts if traced() else launched, self.gemmsmith_fusions[0].key)
    return _routed(self, hidden_states, multiply)


@cache
def _class_for(stock: Any, stock_forward: object) -> type:
    return fused_class(stock, _forward)

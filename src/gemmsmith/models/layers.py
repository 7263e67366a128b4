"""A model's GEMMs, as every source gives them."""

from dataclasses import dataclass, field
from typing import Any

from gemmsmith.intrins.intrinsic import Layout
from gemmsmith.models.formats import Format

Module = Any  # a torch.nn.Module
Tensor = Any

UNKNOWN_ACTIVATION = "unknown"  # which no workload takes
TOP_K_KEYS = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k", "num_selected_experts")


@dataclass(frozen=True)
class Layer:
    """A linear layer or, with `groups`, a whole layer of experts, where `n` is one expert's width."""

    path: str  # of its module
    n: int
    k: int
    bias: bool = False
    b_layout: Layout = "col"
    groups: int = 1
    top_k: int | None = None
    gate: str = "none"
    activation: str = "none"
    epilogue: str | None = None  # in place of an activation that has no name
    side_by_side: int = 1  # the GEMMs of a block-diagonal layer, each of n × k, with its own columns of A and D

    @property
    def weights(self) -> int:
        matrices = 1 if self.groups == 1 else 2 if self.gate == "none" else 3
        return matrices * self.groups * self.side_by_side * self.n * self.k

    def fields(self) -> dict[str, Any]:
        """All of its workload but M and the types."""
        names = ("n", "k", "bias", "b_layout", "groups", "top_k", "gate", "activation")
        return {name: getattr(self, name) for name in (*names, *["epilogue"] * bool(self.epilogue))}


@dataclass(frozen=True)
class Model:
    """What one source says of a model."""

    layers: list[Layer]
    heads: int | None  # of attention, in the language model
    aliases: dict[str, list[str]] = field(default_factory=dict)  # by path: what checkpoints may call the layer
    parts: dict[str, list[list[str]]] = field(default_factory=dict)  # of one that is joined on loading: their names
    precise: list[str] = field(default_factory=list)  # the paths that transformers' own quantisers leave alone
    stored: dict[str, Format] = field(default_factory=dict)  # by path: what the headers show
    dtype: str | None = None  # of activations, as far as the headers show
    notes: list[str] = field(default_factory=list)


def stacked_shape(up: tuple[int, ...], down: tuple[int, ...], *, gated: bool) -> tuple[int, int, Layout] | None:
    """The n, k and b_layout of experts whose weights are stacked in two tensors of these shapes, if they fit."""
    if len(up) == len(down) == 3:
        if up[1:] == (down[2] * (1 + gated), down[1]):
            return down[2], down[1], "col"
        if up[1:] == (down[2], down[1] * (1 + gated)):
            return down[1], down[2], "row"
    return None

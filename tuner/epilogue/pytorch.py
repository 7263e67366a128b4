"""An activation in PyTorch, for the calls that no kernel makes. PyTorch is imported only when one is evaluated."""

from typing import Any

from gemmsmith.tuner.epilogue.functions import ACTIVATIONS
from gemmsmith.tuner.epilogue.graph import Accumulator, Apply, Constant, Node

Tensor = Any


def activated(product: Tensor, gate: str, activation: str) -> Tensor:
    """What a kernel makes of a product that has all of B's columns, with its scales and bias applied."""
    if gate == "none":
        return _evaluate(ACTIVATIONS[activation].alone(gated=False).d, {"whole": product})
    gates, ups = product.chunk(2, -1) if gate == "halves" else (product[..., ::2], product[..., 1::2])
    return gated(gates, ups, activation)


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return _evaluate(ACTIVATIONS[activation].alone(gated=True).d, {"gate": gate, "up": up})


def _evaluate(node: Node, accumulators: dict[str, Tensor]) -> Tensor:
    import torch

    if isinstance(node, Accumulator):
        return accumulators[node.half]
    if isinstance(node, Constant):
        return node.value
    assert isinstance(node, Apply), "no layer of PyTorch has an activation that takes a tensor"
    return node.function.pytorch(torch, *[_evaluate(operand, accumulators) for operand in node.operands])

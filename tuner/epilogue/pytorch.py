"""An epilogue in PyTorch, for the calls that no kernel makes. PyTorch is imported only when one is evaluated."""

from collections.abc import Mapping
from typing import Any

from gemmsmith.tuner.epilogue.functions import ACTIVATIONS
from gemmsmith.tuner.epilogue.graph import (
    UNFOLDED,
    Accumulator,
    AcrossColumns,
    Apply,
    Constant,
    Epilogue,
    Fold,
    Load,
    Node,
    Number,
    Position,
)

Tensor = Any


def activated(product: Tensor, gate: str, activation: str) -> Tensor:
    """What a kernel makes of a product that has all of B's columns, with its scales and bias applied."""
    return _activate(sums_of(product, gate), activation)


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return _activate({"gate": gate, "up": up}, activation)


def sums_of(product: Tensor, gate: str) -> dict[str, Tensor]:
    if gate == "none":
        return {"whole": product}
    gates, ups = product.chunk(2, -1) if gate == "halves" else (product[..., ::2], product[..., 1::2])
    return {"gate": gates, "up": ups}


def _activate(sums: Mapping[str, Tensor], activation: str) -> Tensor:
    return evaluate(ACTIVATIONS[activation].alone(gated="up" in sums), sums, {})["d"]


def evaluate(epilogue: Epilogue, sums: Mapping[str, Tensor], given: Mapping[str, Any]) -> dict[str, Tensor]:
    """Each output by its name, in the type of the sums.

    `epilogue` is a workload's `written_graph`. `sums` are [..., m, n], from `sums_of`. `given` has the inputs and the
    numbers by name. If it has `m`, that is the token of each row.
    """
    import torch

    like = next(iter(sums.values()))

    def indices(axis: str, fold: Fold) -> Tensor:
        dimension = -2 if axis == "m" else -1
        whole = given[axis] if axis in given else torch.arange(like.shape[dimension], device=like.device)
        return whole % fold.modulus if fold.modulus else whole // fold.divisor

    def loaded(load: Load) -> Tensor:
        tensor = load.tensor
        array = given[tensor.name].to(like.dtype)
        array = array if "n" in tensor.axes else array[..., None]
        if "m" in tensor.axes and (tensor.rows != UNFOLDED or "m" in given):
            array = array[..., indices("m", tensor.rows), :]
        return array if tensor.columns == UNFOLDED else array[..., indices("n", tensor.columns)]

    def value(node: Node, *operands: Tensor) -> Tensor:
        match node:
            case Accumulator(half):
                return sums[half]
            case Constant(number):
                return like.new_full((), number)
            case Number(name):
                return like.new_full((), given[name])
            case Position(axis, fold):
                return indices(axis, fold).to(like.dtype)[(..., None) if axis == "m" else ...]
            case Load():
                return loaded(node)
            case AcrossColumns():
                return _across_columns(node, operands[0].expand(like.shape))
            case Apply(function):
                return function.pytorch(torch, *operands)
        raise AssertionError(node)

    values: dict[Node, Tensor] = {}
    for node in epilogue.nodes:
        values[node] = value(node, *(values[operand] for operand in node.operands))
    outputs = {}
    for tensor, node in epilogue.stores:
        whole = values[node].expand(like.shape)
        outputs[tensor.name] = whole[..., :: tensor.columns.divisor] if "n" in tensor.axes else whole[..., 0]
    return outputs


def _across_columns(node: AcrossColumns, x: Tensor) -> Tensor:
    import torch

    blocks = x.unflatten(-1, (-1, node.width or x.shape[-1]))
    if node.operation == "rotate_half":
        first, second = blocks.chunk(2, -1)
        return torch.cat([-second, first], -1).flatten(-2)
    totals = blocks.sum(-1, keepdim=True) if node.operation == "sum" else blocks.amax(-1, keepdim=True)
    return totals.expand(blocks.shape).flatten(-2) if node.width else totals[..., 0]

"""Times a fusion against Inductor's code for the nodes that it would replace."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from gemmsmith.torch import races
from gemmsmith.torch.backend.subgraphs import Subgraphs
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.tuner.runtime.inductor_internals import compile_apart


def speedup(subgraphs: Subgraphs, inputs: Sequence[Tensor]) -> float:
    """Inductor's time over ours."""
    is_weight = [argument.role in ("weight", "constant") for argument in subgraphs.arguments.values()]
    copies = races.copies_needed(sum(tensor.nbytes for tensor, weight in zip(inputs, is_weight, strict=True) if weight))
    sets = [inputs]
    for _ in range(copies - 1):
        sets.append([tensor.clone() if weight else tensor for tensor, weight in zip(inputs, is_weight, strict=True)])
    calls = [sets[index % copies] for index in range(max(races.FEWEST_CALLS, copies))]
    with torch.cuda.device(subgraphs.device):
        stock, ours = ([partial(side, *given) for given in calls] for side in compiled(subgraphs, inputs))
        return races.speedup(stock, ours, subgraphs.device)


def compiled(subgraphs: Subgraphs, inputs: Sequence[Tensor]) -> list[Callable[..., object]]:
    """The stock side, and ours."""
    return [compile_apart(graph, inputs) for graph in (subgraphs.stock, subgraphs.ours)]

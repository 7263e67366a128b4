"""Runs a fusion's kernel beside the nodes that it would replace."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.node import map_aggregate, map_arg

from gemmsmith.torch.backend.nodes import Graph, Node, Unsupported, kind
from gemmsmith.torch.backend.subgraphs import Subgraphs
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.tuner.workload.fields import Workload

# The nodes run in f32, so only the kernel's input and output are rounded, each by about a fifth of the type's epsilon.
# A gate can double the first error, and the worst row is worse than the mean.
_EPSILONS = 1.5
# By A's type. For f32 and tf32 it is what the order of the sums, or the rounding of the factors, may cost.
_TOLERANCES = {"f16": _EPSILONS * 2**-10, "bf16": _EPSILONS * 2**-7, "f32": 1e-4, "tf32": 3e-3}
_OF_8_BITS = 0.07  # the two sides' inputs differ by a rounding, so some are quantised to neighbouring values
_HALVES = (torch.float16, torch.bfloat16)


def compare(subgraphs: Subgraphs, inputs: Sequence[Tensor], w: Workload) -> None:
    """Raises Unsupported unless they agree."""
    found, expected = _run(subgraphs.ours, inputs, in_f32=False), _run(subgraphs.stock, inputs, in_f32=True)
    least = _TOLERANCES.get(w.a_dtype, _OF_8_BITS)
    for ours, theirs in zip(found, expected, strict=True):
        distance = _distance(ours, theirs)
        if not distance <= max(least, _EPSILONS * torch.finfo(ours.dtype).eps):
            raise Unsupported(f"the graph computes something else: on a test input they differ by {distance:.2g}")


def _distance(found: Tensor, expected: Tensor) -> float:
    """Of the worst row, relative to its own norm or to the mean one. Where the graph gives no number, nor must we."""
    if found.shape != expected.shape:
        return float("inf")
    finite, found = expected.to(found.dtype).float().isfinite(), found.float()
    if not finite.any() or (found.isfinite() != finite).float().mean() > 1e-3:
        return float("inf")
    finite &= found.isfinite()
    found, expected = (torch.where(finite, side.float(), 0).reshape(-1, side.shape[-1]) for side in (found, expected))
    norms = expected.norm(dim=-1)
    return float(((found - expected).norm(dim=-1) / norms.clamp(min=float(norms.mean()) or 1)).max())


def _run(graph: Graph, inputs: Sequence[Tensor], *, in_f32: bool) -> Any:
    """Our own operators keep their types either way."""

    def widened(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.float() if in_f32 and value.dtype in _HALVES else value
        return torch.float32 if in_f32 and isinstance(value, torch.dtype) and value in _HALVES else value

    def in_own_type(node: Node) -> Tensor:
        return values[node].to(node.meta["dtype"])

    values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in graph.nodes:
        if kind(node).startswith("gemmsmith."):
            values[node] = node.target(*map_arg(node.args, in_own_type))
        elif node.op == "call_function":
            args, kwargs = map_aggregate(map_arg((node.args, node.kwargs), values.__getitem__), widened)
            values[node] = node.target(*args, **kwargs)
    return map_arg(graph.output_node().args[0], values.__getitem__)

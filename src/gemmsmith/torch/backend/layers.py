"""What the report says of a GEMM. It is read before the graph is rewritten."""

import re
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from gemmsmith.torch.backend.gemms import OURS
from gemmsmith.torch.backend.nodes import Node, kind, shape_of
from gemmsmith.torch.operators.registry import workload_of


class Layer(NamedTuple):
    path: str  # such as model.layers.0.self_attn.q_proj+k_proj+v_proj
    weights: int  # how many numbers it multiplies by
    key: str | None  # of the function that it already calls


def layer_of(calls: Sequence[Node]) -> Layer:
    first, *others = map(_path, calls)
    path = "+".join([first, *(other.rpartition(".")[2] for other in others)])
    return Layer(path, sum(map(_weights, calls)), calls[0].args[0] if kind(calls[0]) in OURS else None)


def _path(call: Node) -> str:
    """From Dynamo's name for the innermost module, such as `L['self'].blocks[0]._modules['fc']`."""
    modules = [name for name, _ in call.meta.get("nn_module_stack", {}).values()]
    words = re.findall(r"\w+", modules[-1])[2:] if modules else []
    return ".".join(word for word in words if word != "_modules") or kind(call)


def _weights(call: Node) -> int:
    if kind(call) in OURS:
        return sum(part.groups * part.b_columns * part.k for part in workload_of(call.args[0]).parts)
    weight = call.args[2 if kind(call) == "addmm" else 1]
    return prod(size for size in shape_of(weight) if isinstance(size, int))

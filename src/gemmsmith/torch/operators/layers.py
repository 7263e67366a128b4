"""The custom operators behind swapped layers: `gemmsmith::linear`, `gemmsmith::fused` and `gemmsmith::experts`.

A tracer gets PyTorch's own operators where it is known that they will run, so that a compiler can fuse them. What
depends on an address or on a dynamic M is decided inside the operator, where it cannot split a graph.
"""

from itertools import zip_longest

import torch

from gemmsmith.torch.operators.dispatch import launched
from gemmsmith.torch.operators.library import define, listed, refuse_gradients, unlisted
from gemmsmith.torch.operators.registry import Tensor, workload_of
from gemmsmith.tuner.epilogue.pytorch import activated, gated


def recorded_linear(key: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """As `launched`, for a tracer. So are the next two."""
    x = _kernel_input(key, x, [weight] if bias is None else [weight, bias])
    return None if x is None else torch.ops.gemmsmith.linear.default(key, x, weight, bias)


def recorded_fused(key: str, x: Tensor, weights: list[Tensor], biases: list[Tensor]) -> Tensor | None:
    x = _kernel_input(key, x, weights + biases)
    return None if x is None else unlisted(torch.ops.gemmsmith.fused.default(key, x, weights, biases))


def recorded_experts(key: str, x: Tensor, ids: Tensor, weights: Tensor, *parameters: Tensor) -> Tensor | None:
    if _kernel_input(key, x, list(parameters), weights) is None:
        return None
    return torch.ops.gemmsmith.experts.default(key, x, ids, weights, list(parameters))


def _kernel_input(key: str, x: Tensor, parameters: list[Tensor], routing: Tensor | None = None) -> Tensor | None:
    from gemmsmith.torch.operators.trace_guards import kernel_input

    return kernel_input(key, x, parameters, routing)


def linear(key: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    d = launched(key, x, weight) if bias is None else launched(key, x, weight, bias)
    if d is None:
        refuse_gradients(x, weight, bias)
        return torch.nn.functional.linear(x, weight, bias).contiguous()
    return d


def fused(key: str, x: Tensor, weights: list[Tensor], biases: list[Tensor]) -> list[Tensor]:
    """Layers that share x, with the function's layout, gate and activation."""
    if (d := launched(key, x, *weights, *biases)) is not None:
        return listed(d)
    refuse_gradients(x, *weights, *biases)
    w = workload_of(key)
    products = [
        torch.nn.functional.linear(x, weight if w.b_layout == "col" else weight.T, bias).contiguous()
        for weight, bias in zip_longest(weights, biases)
    ]
    if w.gate != "none" and w.widths:
        return [gated(products[0], products[1], w.activation)]
    return [activated(product, w.gate, w.activation) for product in products]


def experts(key: str, x: Tensor, ids: Tensor, weights: Tensor, parameters: list[Tensor]) -> Tensor:
    if (d := launched(key, x, ids, weights, *parameters)) is not None:
        return d
    from gemmsmith.torch.operators.grouped import grouped_experts  # which loads transformers

    refuse_gradients(x, weights, *parameters)
    return grouped_experts(workload_of(key), x, ids, weights, parameters)


def _fake_linear(key: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    refuse_gradients(x, weight, bias)
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _fake_fused(key: str, x: Tensor, weights: list[Tensor], biases: list[Tensor]) -> list[Tensor]:
    refuse_gradients(x, *weights, *biases)
    w = workload_of(key)
    widths = [weight.shape[w.b_layout == "row"] for weight in weights]
    return [x.new_empty((*x.shape[:-1], width)) for width in (widths if w.gate == "none" else [sum(widths) // 2])]


def _fake_experts(key: str, x: Tensor, ids: Tensor, weights: Tensor, parameters: list[Tensor]) -> Tensor:
    refuse_gradients(x, weights, *parameters)
    return x.new_empty(x.shape)


define(linear, _fake_linear, "str key, Tensor x, Tensor weight, Tensor? bias")
define(fused, _fake_fused, "str key, Tensor x, Tensor[] weights, Tensor[] biases", "Tensor[]")
define(experts, _fake_experts, "str key, Tensor x, Tensor ids, Tensor weights, Tensor[] parameters")

"""The custom operators behind swapped layers: `gemmsmith::linear`, `gemmsmith::fused` and `gemmsmith::experts`.

A tracer gets PyTorch's own operators where it is known that they will run, so that a compiler can fuse them. What
depends on an address or on a dynamic M is decided inside the operator, where it cannot split a graph.
"""

import torch

from gemmsmith.torch.launching import launched
from gemmsmith.torch.operators import Tensor, define, refuse_gradients, workload_of
from gemmsmith.tuner.workload.layers import activated


def recorded_linear(key: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """As `launched`, for a tracer. So are the next two."""
    x = _admitted(key, x, [weight] if bias is None else [weight, bias])
    return None if x is None else torch.ops.gemmsmith.linear.default(key, x, weight, bias)


def recorded_fused(key: str, x: Tensor, weights: list[Tensor], biases: list[Tensor]) -> Tensor | None:
    x = _admitted(key, x, weights + biases)
    return None if x is None else torch.ops.gemmsmith.fused.default(key, x, weights, biases)


def recorded_experts(key: str, x: Tensor, ids: Tensor, weights: Tensor, *parameters: Tensor) -> Tensor | None:
    if _admitted(key, x, list(parameters), weights) is None:
        return None
    return torch.ops.gemmsmith.experts.default(key, x, ids, weights, list(parameters))


def _admitted(key: str, x: Tensor, parameters: list[Tensor], routing: Tensor | None = None) -> Tensor | None:
    from gemmsmith.torch.admitting import admitted

    return admitted(key, x, parameters, routing)


def linear(key: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    d = launched(key, x, weight) if bias is None else launched(key, x, weight, bias)
    if d is None:
        refuse_gradients(x, weight, bias)
        return torch.nn.functional.linear(x, weight, bias).contiguous()
    return d


def fused(key: str, x: Tensor, weights: list[Tensor], biases: list[Tensor]) -> Tensor:
    """Layers side by side, with the function's layout, gate and activation."""
    if (d := launched(key, x, *weights, *biases)) is not None:
        return d
    refuse_gradients(x, *weights, *biases)
    w, a = workload_of(key), x.reshape(-1, x.shape[-1])
    matrices = [each.T if w.b_layout == "col" else each for each in weights]
    widths = [each.shape[1] for each in matrices]
    d = a.new_empty(len(a), sum(widths))
    for index, (b, out) in enumerate(zip(matrices, d.split(widths, 1), strict=True)):
        if biases:
            torch.addmm(biases[index], a, b, out=out)
        else:
            torch.mm(a, b, out=out)
    return activated(d, w.gate, w.activation).view(_shape(key, x, weights))


def experts(key: str, x: Tensor, ids: Tensor, weights: Tensor, parameters: list[Tensor]) -> Tensor:
    if (d := launched(key, x, ids, weights, *parameters)) is not None:
        return d
    from gemmsmith.torch.grouped import grouped_experts  # which loads transformers

    refuse_gradients(x, weights, *parameters)
    return grouped_experts(workload_of(key), x, ids, weights, parameters)


def _shape(key: str, x: Tensor, weights: list[Tensor]) -> tuple[int, ...]:
    w = workload_of(key)
    columns = sum(each.shape[w.b_layout == "row"] for each in weights)
    return *x.shape[:-1], columns if w.gate == "none" else columns // 2


def _fake_linear(key: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    refuse_gradients(x, weight, bias)
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _fake_fused(key: str, x: Tensor, weights: list[Tensor], biases: list[Tensor]) -> Tensor:
    refuse_gradients(x, *weights, *biases)
    return x.new_empty(_shape(key, x, weights))


def _fake_experts(key: str, x: Tensor, ids: Tensor, weights: Tensor, parameters: list[Tensor]) -> Tensor:
    refuse_gradients(x, weights, *parameters)
    return x.new_empty(x.shape)


define(linear, _fake_linear, "str key, Tensor x, Tensor weight, Tensor? bias")
define(fused, _fake_fused, "str key, Tensor x, Tensor[] weights, Tensor[] biases")
define(experts, _fake_experts, "str key, Tensor x, Tensor ids, Tensor weights, Tensor[] parameters")

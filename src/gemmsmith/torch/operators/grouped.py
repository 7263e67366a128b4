"""A function's experts in PyTorch, for the calls of a compiled graph that its kernel does not take."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from transformers.integrations.moe import grouped_mm_experts_forward, use_experts_implementation

from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.tuner.epilogue.pytorch import evaluate, sums_of
from gemmsmith.tuner.workload.fields import Workload

_PARAMETERS = ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")


def grouped_experts(w: Workload, x: Tensor, ids: Tensor, weights: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """As in the kernel, an id that names no expert adds nothing."""
    module = _experts_class(w.b_layout == "row", w.bias)(None, w, parameters)
    known = ids.clamp(0, module.num_experts - 1)
    return grouped_mm_experts_forward(module, x, known, weights * (known == ids))


@cache
def _experts_class(transposed: bool, bias: bool) -> Any:
    """transformers' own decorator adds whatever attributes its version reads. Any activation is a gate to it."""

    class Experts:
        forward = grouped_mm_experts_forward

        def __init__(self, config: None, w: Workload, parameters: Sequence[Tensor]) -> None:
            vars(self).update(zip(_PARAMETERS, parameters, strict=False))
            self.workload, self.num_experts = w, len(parameters[0])

        def _apply_gate(self, h: Tensor) -> Tensor:
            return evaluate(self.workload.written_graph, sums_of(h, self.workload.gate), {})["d"]

    return use_experts_implementation(Experts, is_transposed=transposed, has_bias=bias)

"""Makes each quantised module from its matrices in a checkpoint, and refuses one that no kernel takes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from gemmsmith.models import workloads
from gemmsmith.models.formats import Format
from gemmsmith.models.layers import UNKNOWN_ACTIVATION, Layer, Module
from gemmsmith.torch.layers.linear import TYPES
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.torch.pretrained.layers import QuantisedExperts, QuantisedLinear
from gemmsmith.torch.pretrained.matrix import QuantisedMatrix, joined
from gemmsmith.torch.pretrained.stored import Stored, refuse
from gemmsmith.tuner.epilogue.functions import ACTIVATIONS
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.fields import SCALE_BLOCK, Workload

Expert = tuple[Stored, ...]  # its gate and up, as one matrix or two, and then its down


@dataclass(frozen=True)
class Target:
    dtype: torch.dtype  # of activations
    device: torch.device


@dataclass(frozen=True)
class _One:
    stored: Stored
    target: Target
    group_size: int | None

    def matrix(self, operand: str = "b", group: int = 0) -> QuantisedMatrix:
        return self.stored.matrix(self.target.dtype, self.target.device, self.group_size)


@dataclass(frozen=True)
class _Experts:
    experts: Sequence[Expert]
    target: Target
    group_size: int | None

    def matrix(self, operand: str = "b", group: int = 0) -> QuantisedMatrix:
        """Kernels take one global scale for gate and up. The result is linear in up, so down takes the difference."""
        *first, down = self.experts[group]
        parts = first if operand == "b" else [down]
        matrix = joined([_One(part, self.target, self.group_size).matrix() for part in parts])
        if operand == "down" and (gate := first[0].global_scale) and (up := first[-1].global_scale):
            matrix.arrays["factors"] *= up / gate
        return matrix


def linear(stored: Stored, target: Target) -> QuantisedLinear:
    fields = fields_of(Layer(stored.path, stored.n, stored.k, stored.bias), stored.format_found, target.dtype)
    stored.check()
    source = _One(stored, target, fields.get("group_size"))
    return QuantisedLinear(source, fields, target.dtype, common=(stored.order, stored.global_scale))


def dequantised(stored: Stored, target: Target) -> Tensor:
    """For a module that multiplies in its own code, as a router does, or looks rows up."""
    return linear(stored, target).matrix().dequantised().to(target.dtype)


def experts(stock: Module, layer: Layer, given: Sequence[Expert], target: Target) -> QuantisedExperts:
    if layer.activation == UNKNOWN_ACTIVATION or not layer.top_k:
        refuse(layer.path, "has quantised experts, and no kernel has their activation or routing")
    given = [
        tuple(replace(stored, format=workloads.for_experts(stored.format)) for stored in expert) for expert in given
    ]
    first = given[0][0]
    fields = fields_of(replace(layer, path=first.path), first.format_found, target.dtype)
    linear_in_up = not (layer.epilogue or ACTIVATIONS[layer.activation].needs_gate)
    for expert in given:
        for stored in expert:
            if stored.format != first.format:
                refuse(stored.path, f"is {stored.format.title}, unlike {first.path}; a layer's experts must be alike")
            stored.check()
            if stored.order:
                refuse(stored.path, "has act-order (desc_act), which the kernels for experts do not take")
        if len(expert) > 2 and first.format.scale == "block" and layer.n % SCALE_BLOCK:
            refuse(layer.path, f"has experts of width {layer.n}, but block FP8 needs a multiple of {SCALE_BLOCK}")
        if not linear_in_up and expert[0].global_scale != expert[-2].global_scale:
            refuse(expert[0].path, "has another global scale than its up, which its activation does not allow")
    return QuantisedExperts(_Experts(given, target, fields.get("group_size")), fields, target.dtype, stock)


def fields_of(layer: Layer, stored: Format, dtype: torch.dtype) -> dict[str, Any]:
    """Of its workload, if there is one."""
    fields = workloads.of_layer(layer, TYPES[dtype], stored)
    try:
        Workload.parse(fields | {"m": 1})
    except InvalidInput as error:
        refuse(layer.path, f"is {stored.title}, which no kernel takes here ({error})")
    return fields

"""How vLLM's layers of experts hold their weights. `w13` is gate and up, and `w2` is down.

As in `formats`, this reads a layer before vLLM has processed it, so it need not know the layouts of vLLM's kernels.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from math import prod

import torch

from gemmsmith.models.formats import ALL_OF_K, MXFP4, Format, plain, scaled
from gemmsmith.models.layers import Layer, Module
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.torch.pretrained.operands import packed
from gemmsmith.torch.pretrained.stored import Stored
from gemmsmith.tuner.runtime.function import Function, calls_of
from gemmsmith.vllm.formats import (
    ACTIVATION_TYPES,
    Unsupported,
    Weights,
    for_each_row,
    integers,
    own_parameters,
    stored_matrix,
)

_MATRICES = {"b": "w13_weight", "down": "w2_weight"}
_BIASES = {"bias": "w13_bias", "down_bias": "w2_bias"}
_PREFIXES = {"b": "w13_", "down": "w2_"}
_VALUES = ("qweight", "weight_packed", "weight")  # what vLLM calls them after a prefix, often by two names at once
_NOT_OF_A_MATRIX = {"bias", "g_idx", "g_idx_sort_indices", "weight_g_idx", "weight_shape"}
_PACKED = (  # the parts of each format, and the type of the first, which has the values
    (("qweight", "scales", "qzeros"), torch.int32),
    (("weight_packed", "weight_scale"), torch.int32),
    (("weight_packed", "weight_scale", "weight_zero_point"), torch.int32),
    (("weight_packed", "weight_scale"), torch.uint8),
    (("weight", "weight_scale"), torch.uint8),
)
_GPTQ_PARTS = {"weight_packed": "qweight", "weight_scale": "scales"}  # vLLM takes it to be symmetric


class ExpertWeights(Weights):
    """16-bit experts. Some of vLLM's kernels reorder their rows, and then ours need them as they were."""

    def __init__(self, format: Format, layer: Module, kept: Mapping[str, str] = _MATRICES | _BIASES) -> None:
        """`kept` has the arguments that the function takes as they were loaded."""
        super().__init__(format, **_MATRICES, **_BIASES)
        own = own_parameters(layer)
        self.conversions = {
            argument: partial(_as_loaded, own[name].dtype, own[name].shape)
            for argument, name in kept.items()
            if name in own
        }

    def repacked(self, layer: Module, function: Function) -> dict[str, Tensor]:
        names = map(self.names.__getitem__, self.conversions)
        return {name: getattr(layer, name).flatten().view(torch.uint8).clone() for name in names}


def _as_loaded(dtype: torch.dtype, shape: torch.Size, tensor: Tensor) -> Tensor:
    return tensor.view(dtype).view(shape) if tensor.dtype is torch.uint8 else tensor


class Fp8ExpertWeights(Weights):
    """No kernel for experts has a scale by tensor. Such a scale is repeated for each row, which changes no weight."""

    def __init__(self, own: Mapping[str, Tensor], suffix: str) -> None:
        scales = own[f"w2_{suffix}"]
        by_block = scales.ndim == 3 and scales.shape[1] != own["w2_weight"].shape[1]
        format = scaled("e4m3", "block" if by_block else "row")
        super().__init__(format, **_MATRICES, b_scale=f"w13_{suffix}", down_scale=f"w2_{suffix}")
        if scales.ndim == 1:
            self.scales_rows_together = True
            for argument, name in _MATRICES.items():
                self.conversions[f"{argument}_scale"] = partial(for_each_row, *own[name].shape[:2])


class PackedExpertWeights(ExpertWeights):
    """Integers or FP4 in groups."""

    def __init__(self, layer: Module, shape: Layer, parts: Sequence[str]) -> None:
        values, first_rows = getattr(layer, f"w13_{parts[0]}"), shape.n * (1 if shape.gate == "none" else 2)
        self.groups, self.sizes = shape.groups, {"b": (first_rows, shape.k), "down": (shape.k, shape.n)}
        self.is_transposed = getattr(values, "is_transposed", False)
        self.layout = "awq" if "qweight" in parts and values.shape[-1] != first_rows else ""
        self.parts = _GPTQ_PARTS if "qweight" in parts and not self.layout else {part: part for part in parts}
        super().__init__(self._format(layer, values), layer, _BIASES if shape.bias else {})
        for operand in self.sizes:
            self._stored(layer, operand).check()

    def repacked(self, layer: Module, function: Function) -> dict[str, Tensor]:
        w, device = calls_of(function).workload, next(layer.parameters()).device
        if not w.bias and any(getattr(layer, name).any() for name in getattr(layer, "_loaded_expert_biases", ())):
            raise Unsupported("its checkpoint has biases that the model's config does not mention")
        repacked = super().repacked(layer, function)
        for operand, name in _MATRICES.items():
            matrix = self._stored(layer, operand).matrix(layer.params_dtype, device, w.group_size)
            stack = matrix.changed(lambda array: array.unflatten(0, (self.groups, -1)))
            repacked[name] = packed(function, operand, stack).flatten()
        return repacked

    def replace(self, layer: Module, repacked: Mapping[str, Tensor]) -> None:
        """Any other name for vLLM's values would keep them in memory."""
        super().replace(layer, repacked)
        for operand, prefix in _PREFIXES.items():
            layer.__dict__.pop(f"{prefix}weight_triton", None)
            for name in layer._parameters.keys() & {prefix + part for part in _VALUES}:
                setattr(layer, name, getattr(layer, _MATRICES[operand]))

    def _format(self, layer: Module, values: Tensor) -> Format:
        if values.dtype == torch.uint8:
            return MXFP4
        sizes = []
        for operand, (rows, k) in self.sizes.items():
            scales = self._tensors(layer, operand)["scales" if self.layout else "weight_scale"]
            if (in_a_row := scales.numel() // (self.groups * rows)) > 1:
                sizes.append(k // in_a_row)
        bits = 8 * values.nbytes // (self.groups * prod(self.sizes["b"]))
        zero_point = bool(self.layout) or "weight_zero_point" in self.parts
        return integers(bits, min(sizes, default=ALL_OF_K), unsigned=bool(self.layout), zero_point=zero_point)

    def _stored(self, layer: Module, operand: str) -> Stored:
        """All experts as one matrix, since reading each by itself would take seconds."""
        tensors, (rows, k) = self._tensors(layer, operand), self.sizes[operand]
        if self.layout:
            joined = {name: tensor.transpose(0, 1).flatten(1) for name, tensor in tensors.items()}
        else:
            joined = {
                name: (tensor.mT if self.is_transposed else tensor).flatten(0, 1) for name, tensor in tensors.items()
            }
        return stored_matrix(_MATRICES[operand], joined, self.format, self.layout, self.groups * rows, k)

    def _tensors(self, layer: Module, operand: str) -> dict[str, Tensor]:
        """By the names that one matrix has in a checkpoint."""
        return {name: getattr(layer, _PREFIXES[operand] + part).data for name, part in self.parts.items()}


def expert_weights_of(layer: Module, shape: Layer) -> Weights:
    own, method = own_parameters(layer), layer.quant_method
    own.pop("e_score_correction_bias", None)  # the router's
    types = {name.removeprefix("w13_"): tensor.dtype for name, tensor in own.items() if name.startswith("w13_")}
    if types.get("weight") == layer.params_dtype and own.keys() <= {*_MATRICES.values(), *_BIASES.values()}:
        return ExpertWeights(plain(ACTIVATION_TYPES[layer.params_dtype]), layer)
    if types.get("weight") == torch.float8_e4m3fn:
        if "input_scale" in types:
            raise Unsupported("no kernel for experts has fixed scales for FP8 activations")
        for suffix in ("weight_scale_inv", "weight_scale"):
            if own.keys() == {*_MATRICES.values(), f"w13_{suffix}", f"w2_{suffix}"}:
                return Fp8ExpertWeights(own, suffix)
    if getattr(getattr(method, "quant_config", None), "desc_act", False) or getattr(method, "actorder", "") == "group":
        raise Unsupported("no kernel for experts has act-order")
    for parts, dtype in _PACKED:
        names = {prefix + part for prefix in _PREFIXES.values() for part in parts}
        are_stacks = all(name in own and own[name].ndim == 3 for name in names)
        if are_stacks and types[parts[0]] == dtype and types.keys() - _NOT_OF_A_MATRIX == set(parts):
            return PackedExpertWeights(layer, shape, parts)
    raise Unsupported(f"gemmsmith lacks the format of {type(method).__name__}")

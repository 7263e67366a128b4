"""How vLLM's layers hold their weights, and how a kernel takes them.

A format is told from a layer's tensors before vLLM has processed them. That is only a guess, which `comparison` checks.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from gemmsmith.models.formats import ALL_OF_K, MXFP4, Format, plain, scaled
from gemmsmith.models.layers import Module
from gemmsmith.models.sources.safetensors import Tensor as Header
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.torch.pretrained.operands import packed
from gemmsmith.torch.pretrained.stored import Stored
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.runtime.function import Function, calls_of
from gemmsmith.tuner.workload.fields import SCALE_BLOCK

ACTIVATION_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16"}


class Unsupported(GemmsmithError):
    """The layer stays vLLM's. The message says why."""


class Weights:
    """16-bit weights, or the base of another format."""

    name = "weight"  # of the parameter with the values, once vLLM has processed the layer

    def __init__(self, format: Format) -> None:
        self.format = format

    def operands(self, layer: Module) -> dict[str, Tensor]:
        """The function's arguments, once vLLM has processed the layer and `repacked` is in place."""
        return {"b": getattr(layer, self.name)}

    def repacked(self, layer: Module, function: Function) -> dict[str, Tensor]:
        """The parameters that the function needs in a layout of its own, made from the checkpoint's.

        Each is a vector of bytes, so that code which expects vLLM's layout fails, and cannot misread it.
        """
        return {}


class Fp8Weights(Weights):
    def __init__(self, scale: str, scale_name: str, n: int) -> None:
        super().__init__(scaled("e4m3", scale))
        self.scale_name, self.n = scale_name, n

    def operands(self, layer: Module) -> dict[str, Tensor]:
        weight, scales = layer.weight, getattr(layer, self.scale_name)
        operands = {"b": weight if weight.is_contiguous() else weight.T, "b_scale": scales}
        if self.format.scale == "tensor":
            operands["a_scale"] = layer.input_scale
        elif self.format.scale == "row" and scales.numel() == 1:
            operands["b_scale"] = scales.reshape(1).expand(self.n).contiguous()
        return operands


class PackedWeights(Weights):
    """Integers or FP4 in groups. They lie as AWQ's if that is the `layout`, and otherwise as compressed-tensors'."""

    def __init__(self, format: Format, name: str, layout: str, n: int, k: int) -> None:
        super().__init__(format)
        self.name, self.layout, self.n, self.k = name, layout, n, k

    def repacked(self, layer: Module, function: Function) -> dict[str, Tensor]:
        w, device = calls_of(function).workload, next(layer.parameters()).device
        matrix = self.stored(layer).matrix(layer.params_dtype, device, w.group_size)
        return {self.name: packed(function, "b", matrix).flatten()}

    def stored(self, layer: Module) -> Stored:
        tensors = {name: parameter.data for name, parameter in own_parameters(layer).items()}
        if self.name == "qweight" and not self.layout:  # vLLM takes GPTQ to be symmetric, and ignores its qzeros
            g_idx = {"weight_g_idx": tensors["g_idx"]} if self.format.act_order else {}
            tensors = {"weight_packed": tensors["qweight"].T, "weight_scale": tensors["scales"].T} | g_idx
        tensors = {name: tensor.cpu() if name.endswith("g_idx") else tensor for name, tensor in tensors.items()}
        headers = {
            name: Header(dtype="I32" if tensor.dtype == torch.int32 else "other", shape=tuple(tensor.shape))
            for name, tensor in tensors.items()
        }
        return Stored(
            layer.prefix, headers, tensors.__getitem__, self.format, self.layout, False, self.n, self.k, False
        )


class ExpertWeights(Weights):
    """16-bit experts. Some of vLLM's kernels reorder their rows, and then ours need them as they were."""

    name = "w13_weight"
    arguments: ClassVar[dict[str, str]] = {"b": name, "down": "w2_weight", "bias": "w13_bias", "down_bias": "w2_bias"}

    def __init__(self, format: Format, layer: Module) -> None:
        super().__init__(format)
        own = own_parameters(layer)
        self.layouts = {name: (own[name].dtype, own[name].shape) for name in self.arguments.values() if name in own}

    def operands(self, layer: Module) -> dict[str, Tensor]:
        present = {argument: name for argument, name in self.arguments.items() if name in self.layouts}
        return {argument: self._as_loaded(name, getattr(layer, name)) for argument, name in present.items()}

    def repacked(self, layer: Module, function: Function) -> dict[str, Tensor]:
        return {name: getattr(layer, name).flatten().view(torch.uint8).clone() for name in self.layouts}

    def _as_loaded(self, name: str, tensor: Tensor) -> Tensor:
        dtype, shape = self.layouts[name]
        return tensor.view(dtype).view(shape) if tensor.dtype == torch.uint8 else tensor


class Fp8ExpertWeights(Weights):
    name = "w13_weight"

    def __init__(self, scale: str, suffix: str) -> None:
        super().__init__(scaled("e4m3", scale))
        self.scale_names = {"b_scale": f"w13_{suffix}", "down_scale": f"w2_{suffix}"}

    def operands(self, layer: Module) -> dict[str, Tensor]:
        scales = {argument: getattr(layer, name) for argument, name in self.scale_names.items()}
        return {"b": layer.w13_weight, "down": layer.w2_weight} | scales


def expert_weights_of(layer: Module) -> Weights:
    own = own_parameters(layer)
    own.pop("e_score_correction_bias", None)  # the router's
    dtype = own["w13_weight"].dtype if "w13_weight" in own else None
    if dtype == layer.params_dtype and own.keys() <= set(ExpertWeights.arguments.values()):
        return ExpertWeights(plain(ACTIVATION_TYPES[dtype]), layer)
    for suffix in ("weight_scale_inv", "weight_scale"):
        names = {"w13_weight", "w2_weight", f"w13_{suffix}", f"w2_{suffix}"}
        if dtype == torch.float8_e4m3fn and own.keys() == names and own[f"w2_{suffix}"].ndim == 3:
            by_row = own[f"w2_{suffix}"].shape[1] == own["w2_weight"].shape[1]
            return Fp8ExpertWeights("row" if by_row else "block", suffix)
    raise Unsupported(f"gemmsmith lacks the format of {type(layer.quant_method).__name__}")


def weights_of(layer: Module, n: int, k: int) -> Weights:
    """Those of a linear layer or a head."""
    own, method = own_parameters(layer), method_of(layer)
    if own.keys() == {"weight"} and own["weight"].dtype == layer.params_dtype:
        return Weights(plain(ACTIVATION_TYPES[layer.params_dtype]))
    if "weight" in own and own["weight"].dtype == torch.float8_e4m3fn and hasattr(method, "fp8_linear"):
        return _fp8_weights(layer, own, n)
    config: Any = getattr(getattr(method, "kernel", None), "config", None)
    if own.keys() == {"weight_packed", "weight_scale"} and own["weight_scale"].dtype == torch.uint8:
        weights = PackedWeights(MXFP4, "weight", "", n, k)
    elif (names := own.keys() & {"qweight", "weight_packed"}) and hasattr(config, "weight_type"):
        layout = "awq" if "qweight" in names and config.zero_points else ""
        weights = PackedWeights(_integers(config, unsigned=bool(layout)), names.pop(), layout, n, k)
    else:
        raise Unsupported(f"gemmsmith lacks the format of {type(method).__name__}")
    weights.stored(layer).check()
    return weights


def _fp8_weights(layer: Module, own: Mapping[str, Tensor], n: int) -> Fp8Weights:
    scale_name = "weight_scale_inv" if "weight_scale_inv" in own else "weight_scale"
    if unknown := own.keys() - {"weight", scale_name, "input_scale"}:
        raise Unsupported(f"no kernel reads its {min(unknown)}")
    if block := getattr(layer, "weight_block_size", None):
        if list(block) != [SCALE_BLOCK, SCALE_BLOCK]:
            raise Unsupported(f"its FP8 blocks are not {SCALE_BLOCK} × {SCALE_BLOCK}")
        return Fp8Weights("block", scale_name, n)
    if "input_scale" in own and own[scale_name].numel() == n:
        raise Unsupported("no kernel has one scale for the input beside one for each row of FP8 weights")
    return Fp8Weights("tensor" if "input_scale" in own else "row", scale_name, n)


def _integers(config: Any, *, unsigned: bool) -> Format:
    """From the settings of vLLM's kernel for mixed precision."""
    if config.act_type not in ACTIVATION_TYPES:
        raise Unsupported(f"vLLM multiplies its integer weights in {config.act_type}")
    bits, act_order = config.weight_type.size_bits, getattr(config, "has_g_idx", False)
    group_size = ALL_OF_K if config.group_size >= config.partition_weight_shape[0] else config.group_size
    return Format(
        f"{bits}-bit integers",
        f"{'u' if unsigned else 's'}{bits}",
        group_size=group_size,
        zero_point=config.zero_points,
        act_order=act_order,
    )


def method_of(layer: Module) -> Any:
    """compressed-tensors' method hands everything to a scheme."""
    return getattr(layer, "scheme", None) or layer.quant_method


def own_parameters(layer: Module) -> dict[str, Tensor]:
    """All but the bias, and those that are empty."""
    own = layer.named_parameters(recurse=False)
    return {name: parameter for name, parameter in own if name != "bias" and parameter.numel()}

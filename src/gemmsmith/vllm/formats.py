"""How vLLM's linear layers hold their weights, and how a kernel takes them.

A format is told from a layer's tensors before vLLM has processed them. That is only a guess, which `comparison` checks.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from vllm.model_executor.utils import replace_parameter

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

    scales_rows_together = False  # whether vLLM rounds all rows of an input to FP8 with one scale

    def __init__(self, format: Format, **names: str) -> None:
        """`names` has each argument's parameter, once vLLM has processed the layer and `repacked` is in place."""
        self.format, self.names = format, names or {"b": "weight"}
        self.conversions: dict[str, Callable[[Tensor], Tensor]] = {}  # for the arguments that are not just that

    def repacked(self, layer: Module, function: Function) -> dict[str, Tensor]:
        """The parameters that the function needs in a layout of its own, made from the checkpoint's.

        Each is a vector of bytes, so that code which expects vLLM's layout fails, and cannot misread it.
        """
        return {}

    def replace(self, layer: Module, repacked: Mapping[str, Tensor]) -> None:
        """Puts those in the place of vLLM's."""
        for name, data in repacked.items():
            replace_parameter(layer, name, data)


class Fp8Weights(Weights):
    def __init__(self, scale: str, scale_name: str, n: int) -> None:
        super().__init__(scaled("e4m3", scale), b="weight", a_scale="input_scale", b_scale=scale_name)
        self.conversions["b"] = lambda weight: weight if weight.is_contiguous() else weight.T
        if scale == "row":
            self.conversions["b_scale"] = partial(for_each_row, 1, n)


def for_each_row(matrices: int, rows: int, scales: Tensor) -> Tensor:
    """Repeats a scale that is a whole matrix's. Each call does so, since vLLM's scales may be written in place."""
    return scales if scales.numel() > matrices else scales.view(matrices, 1).expand(-1, rows).contiguous()


class PackedWeights(Weights):
    """Integers or FP4 in groups. They lie as AWQ's if that is the `layout`, and otherwise as compressed-tensors'."""

    def __init__(self, format: Format, name: str, layout: str, n: int, k: int) -> None:
        super().__init__(format, b=name)
        self.layout, self.n, self.k = layout, n, k

    def repacked(self, layer: Module, function: Function) -> dict[str, Tensor]:
        w, device = calls_of(function).workload, next(layer.parameters()).device
        matrix = self.stored(layer).matrix(layer.params_dtype, device, w.group_size)
        return {self.names["b"]: packed(function, "b", matrix).flatten()}

    def stored(self, layer: Module) -> Stored:
        tensors = {name: parameter.data for name, parameter in own_parameters(layer).items()}
        if "qweight" in tensors and not self.layout:  # vLLM takes GPTQ to be symmetric, and ignores its qzeros
            g_idx = {"weight_g_idx": tensors["g_idx"]} if self.format.act_order else {}
            tensors = {"weight_packed": tensors["qweight"].T, "weight_scale": tensors["scales"].T} | g_idx
        tensors = {name: tensor.cpu() if name.endswith("g_idx") else tensor for name, tensor in tensors.items()}
        return stored_matrix(layer.prefix, tensors, self.format, self.layout, self.n, self.k)


def stored_matrix(path: str, tensors: Mapping[str, Tensor], format: Format, layout: str, n: int, k: int) -> Stored:
    headers = {
        name: Header(dtype="I32" if tensor.dtype == torch.int32 else "other", shape=tuple(tensor.shape))
        for name, tensor in tensors.items()
    }
    return Stored(path, headers, tensors.__getitem__, format, layout, False, n, k, False)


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
        weights = PackedWeights(_kernels_format(config, unsigned=bool(layout)), names.pop(), layout, n, k)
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


def _kernels_format(config: Any, *, unsigned: bool) -> Format:
    """From the settings of vLLM's kernel for mixed precision."""
    if config.act_type not in ACTIVATION_TYPES:
        raise Unsupported(f"vLLM multiplies its integer weights in {config.act_type}")
    bits, act_order = config.weight_type.size_bits, getattr(config, "has_g_idx", False)
    group_size = ALL_OF_K if config.group_size >= config.partition_weight_shape[0] else config.group_size
    return replace(integers(bits, group_size, unsigned=unsigned, zero_point=config.zero_points), act_order=act_order)


def integers(bits: int, group_size: int, *, unsigned: bool, zero_point: bool) -> Format:
    return Format(
        f"{bits}-bit integers", f"{'u' if unsigned else 's'}{bits}", group_size=group_size, zero_point=zero_point
    )


def method_of(layer: Module) -> Any:
    """compressed-tensors' method hands everything to a scheme."""
    return getattr(layer, "scheme", None) or layer.quant_method


def own_parameters(layer: Module) -> dict[str, Tensor]:
    """All but the bias, and those that are empty."""
    own = layer.named_parameters(recurse=False)
    return {name: parameter for name, parameter in own if name != "bias" and parameter.numel()}

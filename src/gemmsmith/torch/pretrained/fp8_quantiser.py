"""Quantises a checkpoint to block FP8 as it is loaded, by the rules of transformers' `FineGrainedFP8Config`.

transformers reads one tensor at a time, and hands it over. It is quantised on the GPU, and only that copy is kept.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import FineGrainedFP8Config
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from gemmsmith.models.formats import scaled
from gemmsmith.models.layers import Layer, Module
from gemmsmith.models.sources.modules import layers_of
from gemmsmith.torch.layers.comparison import Comparisons
from gemmsmith.torch.layers.experts import parameter_names
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.torch.pretrained.comparison import check_experts, is_linear
from gemmsmith.torch.pretrained.keys import Keys
from gemmsmith.torch.pretrained.layers import QuantisedExperts, QuantisedLinear
from gemmsmith.torch.pretrained.matrix import QuantisedMatrix
from gemmsmith.torch.pretrained.operands import OPERANDS
from gemmsmith.torch.pretrained.quantiser import Quantiser, Settings
from gemmsmith.torch.pretrained.sources import Target, fields_of
from gemmsmith.torch.pretrained.stored import refuse
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.fields import SCALE_BLOCK

METHOD = "gemmsmith_fp8"
_BLOCK_FP8 = scaled("e4m3", "block")
_LARGEST = torch.finfo(torch.float8_e4m3fn).max
_OBEYED = ("modules_to_not_convert", "scale_fmt")


@register_quantization_config(METHOD)
class Fp8Settings(Settings):
    def __init__(self, given: Any = None, device: torch.device = None, **_: Any) -> None:
        """It refuses any setting that it would not obey."""
        super().__init__(None, device)
        is_dict = isinstance(given, Mapping) and given.get("quant_method") == "fp8"
        try:
            config = FineGrainedFP8Config(**given) if is_dict else given
        except (TypeError, ValueError) as error:
            raise InvalidInput("quantization_config", str(error)) from None
        if not isinstance(config, FineGrainedFP8Config):
            problem = f"should be transformers' FineGrainedFP8Config, not {type(given).__name__}"
            raise InvalidInput("quantization_config", f"{problem}; load any other format from a quantised checkpoint")
        for name, usual in vars(FineGrainedFP8Config()).items():
            value = getattr(config, name)
            if name not in _OBEYED and (tuple(value) if isinstance(value, list) else value) != usual:
                raise InvalidInput("quantization_config", f"its {name} should be {usual!r}, not {value!r}")
        if isinstance(spared := config.modules_to_not_convert, str):
            raise InvalidInput("quantization_config", f"its modules_to_not_convert should be a list: [{spared!r}]")
        self.quant_method, self.spared, self.powers_of_two = METHOD, spared, config.scale_fmt == "ue8m0"

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}


@register_quantizer(METHOD)
class Fp8Quantiser(Quantiser):
    def _process_model_before_weight_loading(self, model: Module, checkpoint_files: list[str], **_: Any) -> None:
        settings = self.quantization_config
        spared = settings.spared and [*settings.spared, *map(Keys(model).renamed_module, settings.spared)]
        spared = self.get_modules_to_not_convert(model, spared, model._keep_in_fp32_modules)
        with torch.device("cpu"):  # in place of transformers' meta
            target = Target(model.config.dtype, settings.device)
            self._conversion = _Conversion(list(_chosen(model, spared, target.dtype)), target, settings.powers_of_two)
        if not self._conversion.plans:
            taken = f"nn.Linear layers and experts whose sizes are multiples of {SCALE_BLOCK}"
            raise InvalidInput("quantization_config", f"leaves every layer as it is; block FP8 is for {taken}")

    def param_needs_quantization(self, model: Module, param_name: str, **_: Any) -> bool:
        return param_name in self._conversion.plans

    def get_quantize_ops(self) -> Any:
        return self._conversion

    def _process_model_after_weight_loading(self, model: Module, **_: Any) -> None:
        self._conversion.swap_modules(model)
        del self._conversion


@dataclass(frozen=True, eq=False)
class _Plan:
    """A layer that is to be quantised."""

    layer: Layer
    fields: dict[str, Any]
    shapes: dict[str, torch.Size]  # of each operand, by its key in the model
    biases: Sequence[str]  # their names, if it has any


def _chosen(model: Module, spared: list[str], dtype: torch.dtype) -> Iterator[_Plan]:
    """The layers that transformers would quantise, but for those that are tied or that no kernel can stand in for."""
    comparisons, tied = Comparisons(), {key for pair in model.all_tied_weights_keys.items() for key in pair}
    owners = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    for module, layer in layers_of(model):
        if not should_convert_module(layer.path, spared) or layer.n % SCALE_BLOCK or layer.k % SCALE_BLOCK:
            continue
        try:
            if layer.groups > 1:
                check_experts(module, layer, comparisons)
                names = parameter_names(module)
                weights, biases = names[:2], names[2:]
            elif type(module) is torch.nn.Linear and is_linear(module, layer, dtype, comparisons):
                weights, biases = ("weight",), ("bias",) * layer.bias
            else:
                continue
            fields = fields_of(layer, _BLOCK_FP8, dtype)
        except InvalidInput:
            continue
        own = {f"{layer.path}.{name}": getattr(module, name) for name in weights}
        if all(key not in tied and owners[id(weight)] == 1 for key, weight in own.items()):
            yield _Plan(layer, fields, {key: weight.shape for key, weight in own.items()}, biases)


class _Conversion:
    """One of transformers' conversion operations. Those cannot raise, so `swap_modules` finds any fault."""

    def __init__(self, plans: Sequence[_Plan], target: Target, powers_of_two: bool) -> None:
        self.plans = {key: plan for plan in plans for key in plan.shapes}
        self._target, self._powers_of_two = target, powers_of_two
        self._matrices: dict[str, list[QuantisedMatrix]] = {}  # by key: one, or one for each expert

    def convert(self, tensors: Mapping[str, Any], **_: Any) -> dict[str, Any]:
        """The stock module is given a tensor that takes no memory, until it is replaced."""
        converted = dict(tensors)
        for key in tensors.keys() & self.plans.keys():
            weight, plan = tensors[key][0] if isinstance(tensors[key], list) else tensors[key], self.plans[key]
            if weight.shape == plan.shapes[key] and weight.is_floating_point():
                stack = weight.reshape(-1, *weight.shape[-2:])
                self._matrices[key] = list(map(self._quantised, stack.mT if plan.layer.b_layout == "row" else stack))
            else:
                self._matrices[key] = []
            converted[key] = weight.new_zeros(()).expand(plan.shapes[key])
        return converted

    def swap_modules(self, model: Module) -> None:
        for plan in dict.fromkeys(self.plans.values()):
            if self._matrices.keys().isdisjoint(plan.shapes):  # a new head, say, which transformers has made up
                continue
            stock, dtype = model.get_submodule(plan.layer.path), self._target.dtype
            operands = [self._checked(key, shape) for key, shape in plan.shapes.items()]
            for index, name in enumerate(plan.biases):
                biases = getattr(stock, name).detach().to(self._target.device, dtype).view(plan.layer.groups, -1, 1)
                pairs = zip(operands[index], biases, strict=True)
                operands[index] = [replace(matrix, arrays=matrix.arrays | {"bias": bias}) for matrix, bias in pairs]
            if not all(matrix.is_finite() for matrices in operands for matrix in matrices):
                refuse(plan.layer.path, "has a weight or bias that is NaN or infinite")
            source = _Loaded(dict(zip(OPERANDS, operands, strict=False)))
            if plan.layer.groups > 1:
                ours: Module = QuantisedExperts(source, plan.fields, dtype, stock)
            else:
                ours = QuantisedLinear(source, plan.fields, dtype, common=None)
            ours._is_hf_initialized = True
            model.set_submodule(plan.layer.path, ours)

    def _checked(self, key: str, shape: torch.Size) -> list[QuantisedMatrix]:
        return self._matrices.pop(key, None) or refuse(
            key, f"is missing, or is not of the model's shape, {list(shape)}"
        )

    def _quantised(self, weight: Tensor) -> QuantisedMatrix:
        """Each block is scaled so that its largest value becomes FP8's, or nearly, if scales are powers of two."""
        (n, k), size = weight.shape, SCALE_BLOCK
        blocks = weight.to(self._target.device).float().reshape(n // size, size, k // size, size)
        largest = blocks.abs().amax((1, 3), keepdim=True)
        multipliers = torch.where(largest == 0, 1, _LARGEST / largest)
        if self._powers_of_two:
            multipliers = (-multipliers.reciprocal().log2().ceil()).exp2()
        values = (blocks * multipliers).clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn).view(torch.uint8)
        factors = multipliers.reciprocal().expand(-1, size, -1, -1).reshape(n, -1)
        return QuantisedMatrix("e4m3", None, {"values": values.reshape(n, k), "factors": factors})


@dataclass(frozen=True)
class _Loaded:
    matrices: Mapping[str, Sequence[QuantisedMatrix]]

    def matrix(self, operand: str = "b", group: int = 0) -> QuantisedMatrix:
        return self.matrices[operand][group]

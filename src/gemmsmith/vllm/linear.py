"""Linear layers and heads as sites, and the custom operator `gemmsmith::vllm_linear`.

vLLM compiles one graph for every M, so M is looked at inside the operator. The operator finds its site by the weight's
address. A name would make each block's graph differ, and vLLM would compile them all.

The head, and every layer of a long prefill, runs outside CUDA graphs. So each line of a call counts towards host time.
"""

from dataclasses import dataclass, field
from typing import Any
from weakref import ref

import torch

from gemmsmith.models.layers import Module
from gemmsmith.torch.operators.library import define, traced
from gemmsmith.torch.operators.quantised import constants_of, multiply
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.vllm.formats import method_of
from gemmsmith.vllm.site import Inputs, Method, Site
from gemmsmith.vllm.verdicts import Verdict

_installed: dict[tuple[int, int], ref["LinearSite"]] = {}  # by address and width


@dataclass(eq=False)
class LinearSite(Site):
    width: int = field(init=False)  # of the result
    function_id: str = field(init=False)
    weight_name: str = field(init=False)
    _bias_index: int | None = field(init=False)  # among the function's tensors
    _stock_apply: Method = field(init=False)

    def __post_init__(self) -> None:
        w, self.weight_name, self._stock_apply = self.workload, self.weights.names["b"], self.layer.quant_method.apply
        self.width, self._bias_index = w.n, 1 + constants_of(w).index("bias") if w.bias else None
        self.function_id = w.function_id

    def stock(self, layer: Module, x: Tensor, bias: Tensor | None) -> Tensor:
        return self._stock_apply(layer, x, bias)

    def ours(self, layer: Module, x: Tensor, bias: Tensor | None) -> Tensor:
        tensors = self.tensors(layer, x)
        if self._bias_index:
            tensors[self._bias_index] = torch.zeros_like(layer.bias) if bias is None else bias
        elif bias is not None:
            return multiply(self.key, tensors).add_(bias)
        return multiply(self.key, tensors)

    def inputs(self, x: Tensor, random: torch.Generator) -> Inputs:
        return x, None if getattr(self.layer, "skip_bias_add", False) else getattr(self.layer, "bias", None)

    def rival(self) -> list[Any]:
        method = method_of(self.layer)
        return [method, getattr(method, "fp8_linear", None), getattr(method, "kernel", None)]

    def install(self, verdict: Verdict) -> None:
        self._accept(verdict)
        self.layer.quant_method.apply = self.apply

    def _accept(self, verdict: Verdict) -> None:
        self.verdict = verdict
        self.layer.requires_unquantized_input = True  # or else vLLM may quantise it in the kernel before
        _installed[self.address, self.width] = ref(self)

    def apply(self, layer: Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if not isinstance(x, torch.Tensor):  # FP8 values with their scales
            return self.stock(layer, x, bias)
        if traced():
            weight = getattr(layer, self.weight_name)
            return torch.ops.gemmsmith.vllm_linear.default(x, weight, bias, self.width, self.function_id)
        return (self.ours if self.verdict.takes(x.numel() // self.workload.k) else self.stock)(layer, x, bias)

    @property
    def address(self) -> int:
        return int(getattr(self.layer, self.weight_name).data_ptr())


def vllm_linear(x: Tensor, weight: Tensor, bias: Tensor | None, width: int, function_id: str) -> Tensor:
    """`function_id` tells a pass what the layer computes."""
    known = _installed.get((weight.data_ptr(), width))
    site = known() if known else None
    if site is None or site.layer._parameters[site.weight_name] is not weight:
        site = _site_of(weight.data_ptr(), width, site)
    if site.verdict.takes(x.numel() // site.workload.k):
        return site.ours(site.layer, x, bias)
    return site.stock(site.layer, x.contiguous(), bias).contiguous()


def _site_of(address: int, width: int, likely: LinearSite | None) -> LinearSite:
    """The weight is an alias, or its layer has new storage, which vLLM allows where there are no CUDA graphs."""
    if likely and likely.address == address:
        return likely
    sites = {(site.address, site.width): site for known in _installed.values() if (site := known())}
    _installed.clear()
    _installed.update({place: ref(site) for place, site in sites.items()})
    if (address, width) not in sites:
        raise GemmsmithError("a compiled graph has a weight of no layer that gemmsmith took; restart vLLM")
    return sites[address, width]


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None, width: int, function_id: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], width))


define(vllm_linear, _fake, "Tensor x, Tensor weight, Tensor? bias, int width, str function_id")

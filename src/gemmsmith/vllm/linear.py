"""Linear layers and heads as sites, and the custom operator `gemmsmith::vllm_linear`.

vLLM compiles one graph for every M, so M is looked at inside the operator. The operator finds its site by the weight's
address. A name would make each block's graph differ, and vLLM would compile them all.
"""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch

from gemmsmith.models.layers import Module
from gemmsmith.torch.operators.library import define, traced
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.vllm.formats import method_of
from gemmsmith.vllm.site import Method, Site
from gemmsmith.vllm.verdicts import Verdict

_installed: WeakValueDictionary[tuple[int, int], "LinearSite"] = WeakValueDictionary()  # by address and width


@dataclass(eq=False)
class LinearSite(Site):
    width: int = field(init=False)  # of the result
    _stock_apply: Method = field(init=False)

    def __post_init__(self) -> None:
        self.width, self._stock_apply = self.workload.n, self.layer.quant_method.apply

    def stock(self, layer: Module, x: Tensor, *given: Tensor | None) -> Tensor:
        """A call gives its bias, or None. A trial gives nothing, and has the layer's own."""
        return self._stock_apply(layer, x, self._bias(layer, given))

    def ours(self, layer: Module, x: Tensor, *given: Tensor | None) -> Tensor:
        operands, bias = self.weights.operands(layer), self._bias(layer, given)
        if self.workload.bias:
            return self.launch((x,), operands | {"bias": torch.zeros_like(layer.bias) if bias is None else bias})
        d = self.launch((x,), operands)
        return d if bias is None else d.add_(bias)

    def _bias(self, layer: Module, given: tuple[Tensor | None, ...]) -> Tensor | None:
        return given[0] if given else None if getattr(layer, "skip_bias_add", False) else getattr(layer, "bias", None)

    def rival(self) -> list[Any]:
        method = method_of(self.layer)
        return [method, getattr(method, "fp8_linear", None), getattr(method, "kernel", None)]

    def install(self, verdict: Verdict) -> None:
        self._accept(verdict)
        self.layer.quant_method.apply = self.apply

    def _accept(self, verdict: Verdict) -> None:
        self.verdict = verdict
        self.layer.requires_unquantized_input = True  # or else vLLM may quantise it in the kernel before
        _installed[self.address, self.width] = self

    def apply(self, layer: Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if not isinstance(x, torch.Tensor):  # FP8 values with their scales
            return self.stock(layer, x, bias)
        if traced():
            return torch.ops.gemmsmith.vllm_linear.default(x, getattr(layer, self.weights.name), bias, self.width)
        return self.multiply(x, bias)

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.verdict.takes(x.numel() // x.shape[-1]):
            return self.ours(self.layer, x, bias)
        return self.stock(self.layer, x.contiguous(), bias).contiguous()

    @property
    def address(self) -> int:
        return int(getattr(self.layer, self.weights.name).data_ptr())


def vllm_linear(x: Tensor, weight: Tensor, bias: Tensor | None, width: int) -> Tensor:
    address = weight.data_ptr()
    site = _installed.get((address, width))
    if site is None or site.address != address:
        site = _moved(address, width)
    return site.multiply(x, bias)


def _moved(address: int, width: int) -> LinearSite:
    """Someone has given a layer new storage, which vLLM allows where there are no CUDA graphs."""
    sites = list(_installed.values())
    _installed.clear()
    _installed.update({(site.address, site.width): site for site in sites})
    if (address, width) not in _installed:
        raise GemmsmithError("a compiled graph has a weight of no layer that gemmsmith took; restart vLLM")
    return _installed[address, width]


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None, width: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], width))


define(vllm_linear, _fake, "Tensor x, Tensor weight, Tensor? bias, int width")

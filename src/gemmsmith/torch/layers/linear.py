"""nn.Linear as a site, alone and fused."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.nn import Linear

from gemmsmith.models import workloads
from gemmsmith.models.layers import Layer, Module
from gemmsmith.models.sources.replica import Path, random_like, replica
from gemmsmith.torch.layers.comparison import Comparisons, sample, worst_row
from gemmsmith.torch.layers.site import Product, Site
from gemmsmith.torch.operators.dispatch import launched
from gemmsmith.torch.operators.fallbacks import EDITED, allows_tf32, decline, is_invariant
from gemmsmith.torch.operators.layers import recorded_fused, recorded_linear
from gemmsmith.torch.operators.library import traced
from gemmsmith.torch.operators.registry import Tensor, register, workload_of
from gemmsmith.tuner.runtime.function import Function

TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32", torch.float64: "f64"}
_TRIAL_K = 16  # a linear layer takes its K from its weight, so a narrow one shows what it computes


class TunedLinear(torch.nn.Linear):  # type: ignore[misc]
    gemmsmith_key: str
    compared: ClassVar[list[object]] = [Linear.forward]  # the stock class's `forward` at the last swap

    def forward(self, input: Tensor) -> Tensor:
        if Linear.forward is not self.compared[0]:
            decline(EDITED, is_invariant(self.gemmsmith_key))
            return super().forward(input)
        if traced():
            weight, bias = self.weight, self.bias
            d = recorded_linear(self.gemmsmith_key, input, weight, bias)
        else:
            try:  # Module.__getattr__ takes about a microsecond for each
                weight, bias = self._parameters["weight"], self._parameters["bias"]
            except KeyError:  # pruning and sharding put plain attributes in their place
                weight, bias = self.weight, self.bias
            key = self.gemmsmith_key
            d = launched(key, input, weight) if bias is None else launched(key, input, weight, bias)
        return torch.nn.functional.linear(input, weight, bias) if d is None else d

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, gemmsmith={self.gemmsmith_key}"


class LinearSite(Site):
    """A swapped layer is the same object with the same parameters. Only its class changes."""

    stock: ClassVar[Any] = torch.nn.Linear
    tuned: ClassVar[Any] = TunedLinear

    @classmethod
    def of(cls, module: Module, layer: Layer) -> Site:
        if type(module) not in (cls.stock, cls.tuned):
            obstacle = f"{type(module).__name__} is a subclass of {cls.stock.__name__}, and may compute something else"
            return Site(layer.path, module, layer.weights, obstacle=obstacle)
        fields = workloads.of_layer(layer, type_of(module.weight))
        return cls(layer.path, module, layer.weights, fields, obstacle_of(module, module.weight))

    def compare(self, comparisons: Comparisons) -> None:
        w = self.workload

        def trial(reads: set[Path]) -> float:
            with replica(self.module, reads) as layer:
                x, b = sample(_TRIAL_K), random_like((_TRIAL_K, w.n))
                layer.weight = b if w.b_layout == "row" else b.T
                return worst_row(x @ b + (layer.bias if w.bias else 0), self.stock.forward(layer, x))

        self.obstacle = comparisons.verdict(self.module, w.function_id, trial).obstacle

    def install(self, function: Function) -> None:
        self.module.__class__, self.module.gemmsmith_key = self.tuned, register(function)
        self.tuned.compared[0] = self.stock.forward

    def remove(self) -> None:
        if type(self.module) is self.tuned:
            self.module.__class__ = self.stock
            del self.module.gemmsmith_key

    def fuses(self, members: Sequence[Site]) -> bool:
        own = all(type(member) is type(self) and "weight" in member.module._parameters for member in members)
        return own and (len(members) == 1 or self.workload.b_layout == "col")

    def fuse(self, members: Sequence[Site], key: str) -> Product:
        return _SideBySide(key, workload_of(key).activation != "none")


def type_of(weight: Tensor) -> str | None:
    """The type in which PyTorch now multiplies by it."""
    return "tf32" if weight.dtype == torch.float32 and allows_tf32() else TYPES.get(weight.dtype)


def obstacle_of(module: Module, *weights: Tensor) -> str | None:
    """Why no kernel can read these as they lie."""
    if "forward" in vars(module):
        return "its forward method has been replaced"
    for weight in weights:
        if type(weight) not in (torch.nn.Parameter, torch.Tensor):
            return f"its weight is a {type(weight).__name__}, not a plain tensor"
        if weight.dtype not in TYPES:
            return f"its weight is {weight.dtype}, not one of {', '.join(TYPES.values())}"
        strided = weight.layout == torch.strided
        misaligned = strided and weight.is_cuda and weight.data_ptr() % 16  # one in a mapped file has yet to move
        if not strided or not weight.is_contiguous() or misaligned or not weight.numel():
            return "its weight is empty, not contiguous, or not aligned to 16 bytes"
    return None


@dataclass(frozen=True)
class _SideBySide(Product):
    """The kernel reads each layer's own weight where it lies."""

    key: str
    activates: bool

    def activated(self, layers: Sequence[Module], x: Tensor) -> Tensor | None:
        return self._multiply(layers, x)

    def parts(self, layers: Sequence[Module], x: Tensor, *, adapted: bool) -> Sequence[Tensor] | None:
        if self.activates and adapted:
            decline(EDITED, is_invariant(self.key))
        return None if self.activates else self._multiply(layers, x)

    def _multiply(self, layers: Sequence[Module], x: Tensor) -> Tensor | None:
        weights, biases = [], []
        for layer in layers:
            own = layer._parameters
            if "weight" not in own or "bias" not in own:
                decline(EDITED, is_invariant(self.key))
                return None
            weights.append(own["weight"])
            if own["bias"] is not None:
                biases.append(own["bias"])
        if biases and len(biases) != len(weights):
            decline(EDITED, is_invariant(self.key))
            return None
        return recorded_fused(self.key, x, weights, biases) if traced() else launched(self.key, x, *weights, *biases)

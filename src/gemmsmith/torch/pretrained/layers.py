"""The modules that stand in for a checkpoint's quantised layers, and their sites.

Until a function is installed, a module's `source` is the checkpoint's files. From then on it is the function's
`Operands`. A call that no kernel can make dequantises those, one matrix at a time.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.utils.checkpoint import checkpoint

from gemmsmith.models.layers import Module
from gemmsmith.torch.layers.site import Product, Site
from gemmsmith.torch.operators.fallbacks import decline
from gemmsmith.torch.operators.library import traced, wants_gradients
from gemmsmith.torch.operators.policy import ALWAYS
from gemmsmith.torch.operators.registry import Tensor, function_of
from gemmsmith.torch.pretrained.adapters import check_adapter
from gemmsmith.torch.pretrained.matrix import QuantisedMatrix, joined
from gemmsmith.torch.pretrained.operands import OPERANDS, Operands
from gemmsmith.torch.pretrained.read_only import ReadOnly, refuse_edit
from gemmsmith.tuner.epilogue.pytorch import evaluate, sums_of
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.runtime.function import Function, calls_of
from gemmsmith.tuner.workload.fields import Workload

_PLAIN = (int, float, str)
_DEQUANTISED = (
    "a quantised layer has to be dequantised, which is slow: for gradients, off the GPU, "
    "or when a hook or an adapter parts it from its activation, and the bundle has no function for that"
)


class Source(Protocol):
    def matrix(self, operand: str = "b", group: int = 0) -> QuantisedMatrix: ...


class _Quantised(torch.nn.Module):  # type: ignore[misc]
    fixed: Collection[str] = ()  # the attributes of the stock module, which no kernel would see a change in
    batch_invariant = False  # by the swap in force

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.fixed and not (isinstance(value, _PLAIN) and vars(self).get(name) == value):
            refuse_edit(name)
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *others: Any) -> None:
        """With `strict=False`, a new weight would be passed over."""
        for name in self.fixed:
            if prefix + name in state_dict:
                refuse_edit(name)
        check_adapter(prefix, state_dict)
        super()._load_from_state_dict(state_dict, prefix, *others)

    def _slowly(self, compute: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """The backward pass dequantises again, or else the whole model would be kept in 16 bits until then."""
        decline(_DEQUANTISED, self.batch_invariant)
        return checkpoint(compute, *inputs, use_reentrant=False) if wants_gradients(*inputs) else compute(*inputs)


class QuantisedLinear(_Quantised, torch.nn.Linear):  # type: ignore[misc]
    """It is an nn.Linear in name only, which is how libraries such as PEFT find a layer."""

    fixed = ("weight", "bias")
    output = 0  # its place among the layers that share its source

    def __init__(self, source: Source, fields: dict[str, Any], dtype: torch.dtype, common: object) -> None:
        """Layers can be fused only if they have the same `common`: what a function takes once for all its outputs."""
        torch.nn.Module.__init__(self)
        self.source, self.fields, self.dtype, self.common = source, fields, dtype, common
        self.out_features, self.in_features = fields["n"], fields["k"]
        self.start = 0  # of its rows in the source
        self.alone = False  # whether the source's function computes this layer and no more
        self.fused = False  # by the swap in force

    def __setattr__(self, name: str, value: Any) -> None:
        """As it unloads an adapter, PEFT gives a layer its own weight and bias again, which changes nothing."""
        if name == "bias" and value is None and not self.fields["bias"]:
            return
        if not (isinstance(value, ReadOnly) and value.origin == (self, name)):
            super().__setattr__(name, value)

    def forward(self, input: Tensor) -> Tensor:
        if self.alone and (d := self._modules["source"].multiply(input)) is not None:
            return d
        if (parts := self.parts(input)) is not None:
            return parts[self.output]
        return self._slowly(lambda x: self.matrix().linear(x), input)

    def parts(self, x: Tensor) -> Sequence[Tensor] | None:
        """The results of all the layers that share its source, if a kernel can give them."""
        source: Operands | None = self._modules.get("source")
        if source is None:
            return None
        if not wants_gradients(x):
            return source.parts(x)
        # A kernel that rounds its input computes another function than the one whose gradient is taken.
        if not (source.parts_key and source.usable and source.weights_only):
            return None
        decline(_DEQUANTISED, self.batch_invariant)
        return source.split(_Differentiable.apply(x, source))

    def matrix(self) -> QuantisedMatrix:
        return self.source.matrix().changed(lambda array: array[self.start : self.start + self.out_features])

    @property
    def weight(self) -> Tensor:
        """A dequantised copy, for the models that read a layer's weight in their own code."""
        shape = self.out_features, self.in_features
        return self._copy("weight", shape, lambda: self.matrix().dequantised().to(self.dtype).contiguous())

    @property
    def bias(self) -> Tensor | None:
        if not self.fields["bias"]:
            return None
        return self._copy("bias", (self.out_features,), lambda: self.matrix().arrays["bias"][:, 0].clone())

    def _copy(self, name: str, shape: tuple[int, ...], make: Callable[[], Tensor]) -> Tensor:
        """It is read-only, but not while transformers is loading the model, when a parent may initialise it.

        Nor for torch.export, which cannot make a subclass of tensor.
        """
        if not isinstance(self.source, Operands) or torch.compiler.is_exporting():
            return make()
        if traced():
            return ReadOnly(make())
        tensor = ReadOnly.deferred(make, shape, self.dtype, self.source.b.device)
        tensor.origin = self, name
        return tensor

    @property
    def parameter_count(self) -> int:
        """That of the stock module."""
        return int(self.out_features * (self.in_features + self.fields["bias"]))

    def gemmsmith_site(self, path: str) -> Site:
        return _LinearSite(path, self, self.out_features * self.in_features, self.fields)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, b_dtype={self.fields['b_dtype']}"


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    """A kernel multiplies by the weights. The backward pass dequantises them, and keeps nothing."""

    @staticmethod
    def forward(context: Any, x: Tensor, operands: Operands) -> Tensor:
        context.operands = operands
        return torch.cat(operands.parts(x), -1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ context.operands.matrix().dequantised().to(gradient.dtype), None


class QuantisedExperts(_Quantised):
    def __init__(self, source: Source, fields: dict[str, Any], dtype: torch.dtype, stock: Module) -> None:
        super().__init__()
        names = {name for name in dir(stock) if not hasattr(self, name)} - {"_is_hf_initialized"}
        self.__dict__.update(
            {name: value for name, value in vars(stock).items() if name in names and isinstance(value, _PLAIN)}
        )
        self.source, self.fields, self.dtype, self.num_experts = source, fields, dtype, fields["groups"]
        self.fixed = tuple(sorted(names))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if top_k_weights.dtype is not self.dtype:
            top_k_weights = top_k_weights.float()
        d = self._modules["source"].multiply(hidden_states, top_k_index, top_k_weights)
        return self._slowly(self._in_pytorch, hidden_states, top_k_index, top_k_weights) if d is None else d

    def _in_pytorch(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        w, d = Workload.parse(self.fields | {"m": 1}), torch.zeros_like(x, dtype=torch.float32)
        for expert in set(ids.flatten().tolist()).intersection(range(self.num_experts)):
            tokens, places = torch.where(ids == expert)
            up, down = (self.source.matrix(operand, expert) for operand in OPERANDS)
            h = evaluate(w.written_graph, sums_of(up.linear(x[tokens]), w.gate), {})["d"]
            d = d.index_add(0, tokens, down.linear(h).float() * weights[tokens, places, None])
        return d.to(x.dtype)

    @property
    def parameter_count(self) -> int:
        """That of the stock module."""
        n, k, bias = (self.fields[name] for name in ("n", "k", "bias"))
        first_outputs = n if self.fields["gate"] == "none" else 2 * n
        return int(self.num_experts * (first_outputs * (k + bias) + k * (n + bias)))

    def gemmsmith_site(self, path: str) -> Site:
        matrices = self.num_experts * (2 if self.fields["gate"] == "none" else 3)
        return _ExpertsSite(path, self, matrices * self.fields["n"] * self.fields["k"], self.fields)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={self.fields[name]}" for name in ("groups", "top_k", "n", "k", "b_dtype"))


class ScaledActivation(torch.nn.Module):  # type: ignore[misc]
    """AWQ's: the next layer's weights have been multiplied by `scales`."""

    def __init__(self, act: Module, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.act, self.scales = act, torch.nn.Parameter(torch.empty(width, dtype=dtype, device="meta"))

    def forward(self, input: Tensor) -> Tensor:
        return self.act(input) / self.scales


class _QuantisedSite(Site):
    policy = ALWAYS

    def remove(self) -> None:
        """The weights stay as they are, since nothing else could multiply them."""
        self.module.batch_invariant = False

    def operands(self, function: Function, matrix_of: Callable[[str], QuantisedMatrix]) -> Operands:
        try:
            return Operands(function, matrix_of)
        except InvalidInput as error:
            if error.field == "checkpoint":
                raise
            raise InvalidInput("checkpoint", f"{self.path} cannot be packed: {error}") from None


class _LinearSite(_QuantisedSite):
    def install(self, function: Function) -> None:
        if not self.module.fused:
            self._share([self.module], function)

    def remove(self) -> None:
        super().remove()
        self.module.fused = False

    def fuses(self, members: Sequence[Site]) -> bool:
        return all(member.module.common == self.module.common for member in members)

    def fuse(self, members: Sequence[Site], key: str) -> Product:
        self._share([member.module for member in members], function_of(key))
        for member in members:
            member.module.fused = True
        return _Shared()

    def unactivated(self, members: Sequence[Site]) -> Site | None:
        fields = self.fields | {"n": sum(member.fields["n"] for member in members)}
        return _UnactivatedSite(self.path, self.module, 0, fields, layers=members)

    def _share(self, layers: Sequence[Module], function: Function) -> None:
        operands, start = self.operands(function, lambda _: joined([layer.matrix() for layer in layers])), 0
        w = calls_of(function).workload
        alone = w.function_id == self.workload.function_id
        if w.activation == "none":
            operands.serve_parts([layer.out_features for layer in layers], function)
        for index, layer in enumerate(layers):
            layer.source, layer.start, layer.alone = operands, start, alone
            layer.output, layer.batch_invariant = index, w.batch_invariant
            start += layer.out_features


@dataclass(eq=False, kw_only=True)
class _UnactivatedSite(Site):
    """Layers that are fused with their activation, as one layer without it. Both functions read the same buffers."""

    layers: Sequence[Site]

    policy, is_spare = ALWAYS, True

    @property
    def members(self) -> Sequence[Site]:
        return self.layers

    @property
    def label(self) -> str:
        return " + ".join([self.layers[0].label, *(layer.label.rpartition(".")[2] for layer in self.layers[1:])])

    def install(self, function: Function) -> None:
        if calls_of(function).workload.batch_invariant or not self.module.batch_invariant:
            self.module.source.serve_parts([layer.fields["n"] for layer in self.layers], function)


class _Shared(Product):
    def activated(self, layers: Sequence[Module], x: Tensor) -> Tensor | None:
        return layers[0]._modules["source"].multiply(x)

    def parts(self, layers: Sequence[Module], x: Tensor, *, adapted: bool) -> Sequence[Tensor] | None:
        return layers[0].parts(x)  # type: ignore[no-any-return]


class _ExpertsSite(_QuantisedSite):
    def install(self, function: Function) -> None:
        source, experts = self.module.source, range(self.module.num_experts)
        self.module.source = self.operands(
            function, lambda operand: joined([source.matrix(operand, expert) for expert in experts], torch.stack)
        )
        self.module.batch_invariant = calls_of(function).workload.batch_invariant

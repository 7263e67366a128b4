"""A gate and up layer with its activation, as one site.

The layer returns its activated result in a wrapper, which only the activation opens. So any other use of it fails, and
cannot give a wrong answer. An MLP is fused only if a trial run of its `forward` made no such use.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase, MergedColumnParallelLinear

from gemmsmith.models.layers import Module
from gemmsmith.models.sources.modules import form_of
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.vllm.linear import LinearSite
from gemmsmith.vllm.verdicts import Verdict

_TRIAL_ROWS = 3


class Activated:
    def __init__(self, result: Tensor) -> None:
        self.result = result


@dataclass(eq=False)
class GateSite(LinearSite):
    mlp: Module
    activation: Module

    def stock(self, layer: Module, x: Tensor, bias: Tensor | None) -> Tensor:
        """With vLLM's kernel for the activation, since nothing compiles what an operator calls."""
        h = super().stock(layer, x, bias)
        activate = self.activation.forward_cuda if h.is_cuda else self.activation.forward_native
        return activate(h)

    def install(self, verdict: Verdict) -> None:
        self._accept(verdict)
        self.layer.forward = self.forward
        if "forward" not in vars(self.activation):  # which several MLPs may share
            self.activation.forward = partial(_opened, self.activation)
        for sibling in _linear_children(self.mlp):
            sibling.requires_unquantized_input = True

    def forward(self, input_: Tensor) -> Any:
        return _returned(self.layer, Activated(self.apply(self.layer, input_, self.layer.bias)))


def activation_after(layer: Module, mlp: Module) -> tuple[Module, str] | None:
    """The module that takes the layer's result, with the name of its activation, if nothing else sees that result."""
    if not isinstance(layer, MergedColumnParallelLinear) or layer.gather_output or layer.skip_bias_add:
        return None
    if len(layer.output_partition_sizes) != 2 or len(set(layer.output_partition_sizes)) != 1:
        return None
    for child in mlp.modules():
        form = hasattr(child, "forward_cuda") and form_of(child.forward_native, ("halves",))
        if form and not _is_watched(layer, child) and _only_feeds(layer, child, mlp):
            return child, form[1]
    return None


def _only_feeds(layer: Module, activation: Module, mlp: Module) -> bool:
    """No layer is really run, since its weights are not ready and it may talk to other ranks."""
    device = next(layer.parameters()).device
    zeros = partial(torch.zeros, dtype=layer.params_dtype, device=device)
    activated, taken = Activated(zeros(_TRIAL_ROWS, layer.output_partition_sizes[0])), []

    def take(x: Any) -> Tensor:
        taken.append(x)
        return x.result

    def stand_in(linear: Module) -> Callable[..., Any]:
        return lambda x: _returned(linear, activated if linear is layer else zeros(_TRIAL_ROWS, linear.output_size))

    linears = list(_linear_children(mlp))
    if any(True for child in mlp.children() if child not in linears for _ in child.parameters()):
        return False
    with ExitStack() as stack:
        stack.enter_context(_overridden(activation, forward=take))
        for linear in linears:
            stack.enter_context(_overridden(linear, forward=stand_in(linear), requires_unquantized_input=True))
        try:
            mlp.forward(zeros(_TRIAL_ROWS, layer.input_size))
        except Exception:  # it takes other arguments, or has another use for the result
            return False
    return taken == [activated]


def _is_watched(*modules: Module) -> bool:
    return any(module._forward_hooks or module._forward_pre_hooks for module in modules)


def _opened(activation: Module, x: Any) -> Tensor:
    return x.result if isinstance(x, Activated) else type(activation).forward(activation, x)


def _returned(linear: Module, result: object) -> Any:
    return (result, None) if linear.return_bias else result


def _linear_children(mlp: Module) -> Iterator[Module]:
    return (child for child in mlp.children() if isinstance(child, LinearBase))


@contextmanager
def _overridden(module: Module, **attributes: object) -> Iterator[None]:
    own = module.__dict__
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)

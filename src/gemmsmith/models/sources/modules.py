"""The layers among a PyTorch model's modules. PyTorch is imported only when a model is read."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import TypeVar

from gemmsmith.models.layers import TOP_K_KEYS, UNKNOWN_ACTIVATION, Layer, Module, Tensor, stacked_shape
from gemmsmith.models.sources.replica import replica
from gemmsmith.tuner.epilogue.functions import ACTIVATIONS
from gemmsmith.tuner.epilogue.pytorch import activated, evaluate, sums_of
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.fields import Workload

Result = TypeVar("Result")


def layers_of(model: Module, of_class: type = object) -> Iterator[tuple[Module, Layer]]:
    """Each layer with the module that holds its weights. They may be on the meta device."""
    for path, module in model.named_modules():
        if isinstance(module, of_class) and (layer := layer_of(model, path, module)):
            yield module, layer


def layer_of(model: Module, path: str, module: Module) -> Layer | None:
    return _linear(path, module) or _experts(path, module, model)


def _linear(path: str, module: Module) -> Layer | None:
    import torch

    # Not `module.weight`, which a parametrisation computes, and may change its state to do so.
    weight, kind = dict(module.named_parameters(recurse=False)).get("weight"), type(module).__name__
    shape = weight.shape if weight is not None and weight.ndim == 2 else None
    bias = isinstance(getattr(module, "bias", None), torch.Tensor)
    if shape and any(base.__name__ == "Conv1D" for base in type(module).__mro__):  # GPT-2's: [inputs, outputs]
        return Layer(path, shape[1], shape[0], bias, "row")
    if shape and (isinstance(module, torch.nn.Linear) or kind.endswith(("Linear", "Router", "Gate"))):
        return Layer(path, shape[0], shape[1], bias)
    if isinstance(module, torch.nn.Linear):  # whose weight is packed, computed, or yet to be made
        return Layer(path, module.out_features, module.in_features, bias)
    if isinstance(module, torch.nn.MultiheadAttention) and module.in_proj_weight is not None:
        n, k = module.in_proj_weight.shape
        return Layer(f"{path}.in_proj", n, k, module.in_proj_bias is not None)
    return None


def _experts(path: str, module: Module, model: Module) -> Layer | None:
    own = dict(module.named_parameters(recurse=False))
    up, down, gated = own.get("gate_up_proj", own.get("up_proj")), own.get("down_proj"), "gate_up_proj" in own
    if up is None or down is None or "gate_proj" in own:
        return None
    if not (shape := stacked_shape(tuple(up.shape), tuple(down.shape), gated=gated)):
        return None
    n, k, layout = shape
    if not gated and getattr(module, "is_transposed", False):  # which the shapes cannot tell
        n, k, layout = k, n, "row"
    block = model.get_submodule(path.rpartition(".")[0])
    near = (block, *block.children(), getattr(module, "config", None))
    counts = (getattr(holder, key, None) for key in TOP_K_KEYS for holder in near)
    top_k = next((count for count in counts if isinstance(count, int)), None)
    return Layer(path, n, k, "down_proj_bias" in own, layout, down.shape[0], top_k, *_gating(module, gated))


def _gating(module: Module, gated: bool) -> tuple[str, str, str | None]:
    """The gate, and the activation or the epilogue. Configs do not tell of clamps or interleaving, so it is tried."""
    gates = ("halves", "interleaved") if gated else ("none",)
    with replica(module, set()) as copied:
        if gated and hasattr(copied, "_apply_gate"):
            function = copied._apply_gate
        elif hasattr(copied, "act_fn"):
            function = partial(_in_halves, copied.act_fn) if gated else copied.act_fn
        else:
            return gates[0], UNKNOWN_ACTIVATION, None
        if form := form_of(function, gates):
            return *form, None
        for gate in gates:
            if epilogue := _epilogue_of(function, gate):
                return gate, "none", epilogue
    return gates[0], UNKNOWN_ACTIVATION, None


def _in_halves(activation: Callable[[Tensor], Tensor], product: Tensor) -> Tensor:
    gate, up = product.chunk(2, -1)
    return activation(gate) * up


def form_of(function: Callable[[Tensor], Tensor], gates: Sequence[str] = ("none",)) -> tuple[str, str] | None:
    """The gate and the activation that give what the function does, if any."""
    x = _probe()
    found = _tried(lambda: function(x.clone()))
    for gate, (name, activation) in product(gates, ACTIVATIONS.items()):
        fits = name != "none" and not activation.tensors and not (gate == "none" and activation.needs_gate)
        if fits and _is_close(found, activated(x, gate, name)):
            return gate, name
    return None


def _epilogue_of(function: Callable[[Tensor], Tensor], gate: str) -> str | None:
    """It is recorded on one input and checked on another, since the function's steps might depend on that."""
    from gemmsmith.models.sources.formula import formula_of

    x = _probe()
    if not (text := _tried(lambda: formula_of(function, x[:, :64].cos(), gate))):
        return None
    try:
        w = Workload.parse({"m": 1, "n": 8, "k": 8, "gate": gate, "epilogue": text})
    except InvalidInput:  # as when it is too long
        return None
    if w.written_graph.number_slots:  # a constant such as nan, which was read as a name
        return None
    expected = evaluate(w.written_graph, sums_of(x, gate), {})["d"]
    return w.epilogue if _is_close(_tried(lambda: function(x.clone())), expected) else None


def _probe() -> Tensor:
    """Values near 0 tell the GELUs apart, and large ones show a clamp."""
    import torch

    steps = torch.arange(512, dtype=torch.float64, device="cpu")
    return (torch.sin(steps * steps) * (5 + steps // 256 * 9)).sinh()[None]


def _tried(call: Callable[[], Result]) -> Result | None:
    import torch

    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            return call()
    except Exception:  # a model's function takes other arguments, or has weights of its own
        return None


def _is_close(found: Tensor, expected: Tensor) -> bool:
    import torch

    if not isinstance(found, torch.Tensor) or (found.dtype, found.device) != (expected.dtype, expected.device):
        return False
    return bool(found.shape == expected.shape and torch.allclose(found, expected, atol=1e-6))

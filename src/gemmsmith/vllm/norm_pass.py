"""The pass that takes a residual and an RMSNorm into the linear layers on both sides, as the compile backend does.

It only rewrites. All was tuned, compared and raced when the weights were loaded, since vLLM's cache replays a graph
without running any pass.
"""

from collections.abc import Iterator
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_arg
from vllm.compilation.passes.inductor_pass import InductorPass

from gemmsmith.torch.operators.epilogue import keywords_of
from gemmsmith.torch.operators.registry import workload_of
from gemmsmith.tuner.workload.fields import digest

Node = Any

aten = torch.ops.aten
_RESHAPES = (aten.reshape.default, aten.view.default)


class Pattern(NamedTuple):
    """It is the same for the same norm of every block, and so is its graph."""

    before: str  # the id of that layer's own function
    after: str
    eps: float


class Match(NamedTuple):
    """`total` is `h` plus `residual`, if the graph has a node for it. `h` is the result of the layer `before`."""

    before: Node
    h: Node
    residual: Node
    total: Node | None
    norm: Node
    gamma: Node
    eps: float
    after: Node

    @property
    def pattern(self) -> Pattern:
        return Pattern(self.before.args[-1], self.after.args[-1], self.eps)


class NormPass(InductorPass):  # type: ignore[misc]
    """vLLM wants it before the model is built, so `fusions` is filled in later."""

    def __init__(self) -> None:
        self.fusions: dict[Pattern, tuple[str, str]] = {}  # the keys of the two functions
        self.refused: set[Pattern] = set()  # in a model or in its draft, whose graphs both come here

    def refuse(self, pattern: Pattern) -> None:
        self.refused.add(pattern)
        self.fusions.pop(pattern, None)

    def uuid(self) -> str:
        return digest([self.hash_source(Path(__file__).read_text()), *sorted(self.fusions.items())])

    def __call__(self, graph: torch.fx.Graph) -> None:
        """The graph is functional, and vLLM has not yet lowered its norms. It then removes the nodes left unused."""
        for node in list(graph.nodes) if self.fusions else ():
            for match in _matches(node):
                keys = self.fusions.get(match.pattern)
                if keys and _fits(match, keys):
                    _replace(match, keys)
                    break


def _matches(norm: Node) -> Iterator[Match]:
    """vLLM's own models add the residual in the norm's operator. Those that it takes from transformers do not."""
    if norm.target is torch.ops.vllm_ir.fused_add_rms_norm.default:
        h, residual, gamma, eps, *others = norm.args
        results = {user.args[1]: user for user in norm.users}
        normed, total, terms = results.get(0), results.get(1), [(h, residual)]
        if len(results) < len(norm.users):
            return
    elif norm.target is torch.ops.vllm_ir.rms_norm.default:
        total, gamma, eps, *others = norm.args
        if total.target is not aten.add.Tensor or total.kwargs or min(total.users) is not norm:
            return
        normed, terms = norm, [total.args, total.args[::-1]]
    else:
        return
    if norm.kwargs or any(others) or gamma is None or normed is None or not (after := _only_reader(normed)):
        return
    for h, residual in terms:
        if h is not residual and isinstance(residual, torch.fx.Node) and (before := _only_source(h)):
            yield Match(before, h, residual, total, norm, gamma, eps, after)


def _only_source(node: Node) -> Node | None:
    """The layer whose result this is, if nothing else reads that."""
    if not isinstance(node, torch.fx.Node) or len(node.users) > 1:
        return None
    return _only_source(node.args[0]) if node.target in _RESHAPES else _if_layer(node)


def _only_reader(node: Node) -> Node | None:
    """The layer that multiplies it, if nothing else reads it."""
    if len(node.users) != 1 or (user := next(iter(node.users))).args[:1] != (node,):
        return None
    return _only_reader(user) if user.target in _RESHAPES else _if_layer(user)


def _if_layer(node: Node) -> Node | None:
    return node if node.target is torch.ops.gemmsmith.vllm_linear.default else None


def _fits(match: Match, keys: tuple[str, str]) -> bool:
    """Whether the functions take just these tensors. It adds no guard, since vLLM would drop that."""
    first, second = map(workload_of, keys)
    has_biases = [layer.args[2] is not None for layer in (match.before, match.after)]
    h, residual, gamma, result = map(_value, (match.h, match.residual, match.gamma, match.after))
    shapes = (*residual.shape, *gamma.shape, h.shape[-1], second.k), (*h.shape, *[first.n] * 3)
    return bool(
        has_biases == [first.bias, "shift" in keywords_of(second)]
        and h.dtype == residual.dtype == gamma.dtype
        and (residual.ndim, gamma.ndim) == (h.ndim, 1)
        and statically_known_true(sym_eq(*shapes))
        and all(_shape_of(value).count(-1) <= 1 for value in (h, result))
    )


def _replace(match: Match, keys: tuple[str, str]) -> None:
    (x, first, bias, *_), (_, second, shift, *_), graph = match.before.args, match.after.args, match.norm.graph
    with graph.inserting_before(match.norm):
        x, residual = (_reshaped(node, [-1, _value(node).shape[-1]]) for node in (x, match.residual))
        total, scaled, factor = _outputs(keys[0], a=x, b=first, bias=bias, residual=residual, gamma=match.gamma)
        if match.total:
            match.total.replace_all_uses_with(_reshaped(total, _shape_of(_value(match.h))))
    with graph.inserting_before(match.after):
        (result,) = _outputs(keys[1], a=scaled, b=second, factor=factor, shift=shift)
        match.after.replace_all_uses_with(_reshaped(result, _shape_of(_value(match.after))))


def _outputs(key: str, **inputs: Node) -> list[Node]:
    call = _call(inputs["a"], torch.ops.gemmsmith.epilogue.default, key, in_order(key, inputs))
    return [_call(inputs["a"], getitem, call, index) for index in range(len(_value(call)))]


def _reshaped(node: Node, shape: list[int]) -> Node:
    """Its rows stay the same."""
    return node if _value(node).ndim == len(shape) == 2 else _call(node, aten.reshape.default, node, shape)


def _call(like: Node, target: Any, *args: Any) -> Node:
    """A new node, in the graph of the tensor `like`."""
    node = like.graph.call_function(target, args)
    with _value(like).fake_mode:
        node.meta["val"] = target(*map_arg(args, _value))
    return node


def _value(node: Node) -> Any:
    return node.meta["val"]


def _shape_of(value: Any) -> list[int]:
    """With -1 for the size that varies."""
    return [size if isinstance(size, int) else -1 for size in value.shape]


def in_order(key: str, inputs: dict[str, Any]) -> list[Any]:
    """Those that the function takes, as `gemmsmith::epilogue` wants them."""
    return [inputs[keyword] for keyword in keywords_of(workload_of(key))]

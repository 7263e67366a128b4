"""PyTorch's pointwise operators, as expressions."""

from collections.abc import Callable, Sequence
from functools import partial

from gemmsmith.torch.backend.expressions import Expr, apply, with_activation
from gemmsmith.torch.backend.nodes import Node, Unsupported, kind

COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_RENAMED = {
    **COMPARISONS,
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "neg": "negate"},
    **{"minimum": "min", "maximum": "max", "clamp_max": "min", "clamp_min": "max"},
    **{name: name for name in ("where", "abs", "exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sigmoid", "relu")},
}
_POWERS: dict[float, Callable[[Expr], Expr]] = {
    2: lambda x: apply("*", x, x),
    3: lambda x: apply("*", apply("*", x, x), x),
    0.5: partial(apply, "sqrt"),
    -0.5: partial(apply, "rsqrt"),
    -1: partial(apply, "/", 1),
}
POINTWISE = {*_RENAMED, "pow", "reciprocal"}


def expression_of(node: Node, operands: Sequence[Expr]) -> Expr:
    name, parts = kind(node), list(operands)
    if node.kwargs.keys() - {"alpha"} or not isinstance(alpha := node.kwargs.get("alpha", 1), int | float):
        raise Unsupported(f"{name} has options")
    if alpha != 1:
        parts[1] = apply("*", parts[1], alpha)
    if name == "reciprocal":
        return _POWERS[-1](parts[0])
    if name != "pow":
        return with_activation(apply(_RENAMED[name], *parts))
    if parts[1].operation != "number" or parts[1].detail not in _POWERS:
        raise Unsupported("an epilogue has no such power")
    return _POWERS[parts[1].detail](parts[0])

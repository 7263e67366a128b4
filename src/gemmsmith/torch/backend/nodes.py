"""What the nodes of a functional ATen graph are."""

from collections.abc import Callable
from itertools import accumulate
from math import prod
from operator import getitem
from typing import Any

import torch

Node = Any  # PyTorch is optional, so types are checked without it
Graph = Any
Size = Any  # an int, or a SymPy expression

FLOATS = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}
_RESHAPES = {"view", "_unsafe_view", "reshape", "unsqueeze", "squeeze", "alias"}
SPLITS = {"split", "split_with_sizes", "unbind"}
CAST = "convert_element_type"
_VIEWS = _RESHAPES | SPLITS | {"permute", "slice", "select", "expand"}
_OTHER_FUSIBLE = {CAST, "clone", "cat", "mean", "sum", "amax", "amin", "var", "var_mean"}
_COLLECTIVES = ("_c10d_functional", "_dtensor")
_OVERLOADS_APART = {"dtype", "Tensor_mode", "Scalar_mode"}  # which mean something else than their namesakes


class Unsupported(Exception):
    """Says why something is left to Inductor."""


def kind(node: Node) -> str:
    """Such as "mm" for PyTorch's own operators, "gemmsmith.linear" for others, and "" for what is no operator."""
    if node.op != "call_function" or not hasattr(node.target, "overloadpacket"):
        return "getitem" if node.target is getitem else ""
    namespace, name, overload = str(node.target).split(".")
    if namespace not in ("aten", "prims"):
        return f"{namespace}.{name}"
    return f"{name}.{overload}" if overload in _OVERLOADS_APART else name


def argument(node: Node, index: int, name: str, default: Any = None) -> Any:
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def is_node(value: object) -> bool:
    return isinstance(value, torch.fx.Node)


def example(node: Node) -> Any:
    """A fake tensor, a symbolic number, or a list of them."""
    return node.meta.get("val")


def is_tensor(value: object) -> bool:
    return is_node(value) and isinstance(example(value), torch.Tensor)


def size_of(size: Any) -> Size:
    """Comparing a SymInt adds a guard to the graph, and comparing its expression does not."""
    if not isinstance(size, torch.SymInt):
        return size
    return int(size.node.expr) if size.node.expr.is_number else size.node.expr


def shape_of(node: Node) -> tuple[Size, ...]:
    return tuple(map(size_of, example(node).shape))


def strides_of(node: Node) -> tuple[Size, ...]:
    return tuple(map(size_of, example(node).stride()))


def is_view(node: Node) -> bool:
    return is_view(node.args[0]) if kind(node) == "getitem" else kind(node) in _VIEWS


def is_reshape(node: Node) -> bool:
    """A slice of everything is one too, as that of the last token is when there is no other."""
    is_cut = kind(node) in ("slice", "select")
    return kind(node) in _RESHAPES or (is_cut and prod(shape_of(node)) == prod(shape_of(node.args[0])))


def is_cast(node: Node) -> bool:
    """From one of the usual floating types to another."""
    return kind(node) == CAST and all(example(side).dtype in FLOATS for side in (node, node.args[0]))


def is_fusible(node: Node) -> bool:
    """Whether Inductor can compute it in one kernel with the node before."""
    if kind(node) == "getitem":
        return is_fusible(node.args[0])
    return kind(node) in _VIEWS | _OTHER_FUSIBLE or torch.Tag.pointwise in getattr(node.target, "tags", ())


def source_of(node: Node, passes: Callable[[Node], bool] = is_view) -> Node:
    """The first node, going back along first arguments, that is not passed."""
    while passes(node):
        node = node.args[0]
    return node


def is_returned(node: Node) -> bool:
    """Whether the caller gets its memory."""
    views = (user for user in node.users if is_view(user) or getattr(user.target, "is_view", False))
    return any(user.op == "output" for user in node.users) or any(map(is_returned, views))


def collectives_before(graph: Graph) -> dict[Node, int]:
    """How many come up to each node. No fusion spans one, since it could reorder them on one rank and not another."""
    counts = accumulate(int(kind(node).startswith(_COLLECTIVES)) for node in graph.nodes)
    return dict(zip(graph.nodes, counts, strict=True))


def view_users(node: Node) -> list[Node]:
    """The users of a node and of its views, but for those views."""
    return [found for user in node.users for found in (view_users(user) if is_view(user) else [user])]

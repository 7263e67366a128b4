"""Adds nodes to a graph. Nothing uses them until a fusion is accepted, and those left unused are removed at the end."""

import operator
from collections.abc import Hashable, Sequence
from functools import reduce
from typing import Any

import torch
from torch.fx.node import map_arg

from gemmsmith.torch.backend.nodes import Graph, Node, Size, Unsupported, example, is_tensor, shape_of
from gemmsmith.torch.backend.symbols import Symbols
from gemmsmith.tuner.runtime.inductor_internals import force_stride_order

aten = torch.ops.aten
_ARITHMETIC = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}


class Builder:
    """Equal calls give one node, so that a table which every layer reads is laid out once."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.symbols = graph, Symbols(graph)
        self.made: set[Node] = set()
        self._known: dict[Hashable, Node] = {}
        self._last_input = graph.find_nodes(op="placeholder")[-1]
        self._fake_mode = next(example(node).fake_mode for node in graph.nodes if is_tensor(node))

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        key = target, repr((args, kwargs))
        if key not in self._known:
            self._known[key] = self.call_anew(target, *args, **kwargs)
        return self._known[key]

    def call_anew(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        """For a result that the caller may get, and so must share its memory with no other.

        The node comes as early as it can, and so before the graph writes to any of its inputs.
        """
        with self._fake_mode:
            result = target(*map_arg(args, example), **kwargs)
        inputs = [self._last_input]
        map_arg(args, inputs.append)
        with self.graph.inserting_after(max(inputs)):
            node = self.graph.call_function(target, args, kwargs)
        node.meta["val"] = result
        self.made.add(node)
        return node

    def reshape(self, node: Node, shape: Sequence[Size]) -> Node:
        """The first size may be -1."""
        known = shape_of(node)
        if tuple(shape) == known or (shape[0] == -1 and len(shape) == len(known) and tuple(shape[1:]) == known[1:]):
            return node
        return self.call(aten.reshape.default, node, list(map(self._size, shape)))

    def expand(self, node: Node, shape: Sequence[Size]) -> Node:
        same = tuple(shape) == shape_of(node)
        return node if same else self.call(aten.expand.default, node, list(map(self._size, shape)))

    def permute(self, node: Node, order: Sequence[int]) -> Node:
        return node if list(order) == sorted(order) else self.call(aten.permute.default, node, list(order))

    def rows(self, node: Node, rows: range) -> Node:
        return self.call(aten.slice.Tensor, node, 0, rows.start, rows.stop)

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        same = example(node).dtype == dtype
        return node if same else self.call(torch.ops.prims.convert_element_type.default, node, dtype)

    def copy(self, node: Node, order: Sequence[int]) -> Node:
        """Its dimensions lie in memory in that order."""
        copied = self.call_anew(aten.clone.default, self.permute(node, order), memory_format=torch.contiguous_format)
        return self.permute(copied, inverse(order))

    def zeros(self, length: int, like: Node) -> Node:
        dtype, device = example(like).dtype, example(like).device
        return self.stored_once(self.call(aten.full.default, [length], 0, dtype=dtype, device=device))

    def stored_once(self, node: Node) -> Node:
        """Of a vector or a matrix. Inductor would otherwise compute a cheap one again for each call that reads it."""
        return self.call(force_stride_order, node, [*shape_of(node)[1:], 1])

    def _size(self, size: Size) -> Node | int:
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        if size in self.symbols.sources:
            node, dim = self.symbols.sources[size]
            return node if dim is None else self.call(aten.sym_size.int, node, dim)
        if size.is_Pow and size.exp.is_Integer and size.exp > 0:
            function, operands = operator.mul, [size.base] * int(size.exp)
        elif type(size).__name__ in _ARITHMETIC:
            function, operands = _ARITHMETIC[type(size).__name__], size.args
        else:
            raise Unsupported(f"the size {size} cannot be computed from the graph's inputs")
        return reduce(lambda left, right: self.call(function, left, right), map(self._size, operands))


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)

"""The symbols of a graph with dynamic shapes."""

from collections.abc import Mapping
from typing import Any

import torch

from gemmsmith.torch.backend.nodes import Graph, Node, Size, example, shape_of, size_of

Symbol = Any
Values = Mapping[Symbol, int]

SMALLEST = 2  # PyTorch compiles another graph for sizes of 0 and 1
_UNBOUNDED = 2**62


class Symbols:
    """Those that the graph's inputs give. Any other depends on data."""

    def __init__(self, graph: Graph) -> None:
        self.sources: dict[Symbol, tuple[Node, int | None]] = {}  # an input, and its dimension if it is a tensor
        self.hints: dict[Symbol, int] = {}  # the values in the call that is being compiled
        self.ranges: dict[Symbol, range] = {}
        for node in graph.find_nodes(op="placeholder"):
            given = example(node)
            for dim, size in enumerate(given.shape) if isinstance(given, torch.Tensor) else [(None, given)]:
                symbol = size_of(size)
                if getattr(symbol, "is_Symbol", False) and size.node.hint is not None:
                    bounds = size.node.shape_env.var_to_range[symbol]
                    self.sources.setdefault(symbol, (node, dim))
                    self.hints[symbol] = int(size.node.hint)
                    self.ranges[symbol] = range(int(max(bounds.lower, 0)), int(min(bounds.upper, _UNBOUNDED)) + 1)

    def knows(self, node: Node) -> bool:
        return all(symbols_of(size) <= self.hints.keys() for size in shape_of(node))

    def is_unbounded(self, size: Size) -> bool:
        """Whether a guard may narrow it. One that narrows a range which the user has stated is an error."""
        ranges = (self.ranges[symbol] for symbol in symbols_of(size))
        return all(SMALLEST in values and _UNBOUNDED in values for values in ranges)

    def giving(self, size: Size, wanted: int) -> Values:
        """Values that bring a size near the one that is wanted: all its symbols are as small as can be, but for one."""
        *others, varied = sorted(symbols_of(size), key=lambda symbol: (self.hints[symbol], symbol.name))
        values = self.hints | {symbol: self._nearest(symbol, SMALLEST) for symbol in others}
        slope = evaluated(size, values) / values[varied]
        return values | {varied: self._nearest(varied, round(wanted / slope))}

    def _nearest(self, symbol: Symbol, value: int) -> int:
        return min(max(value, SMALLEST, self.ranges[symbol][0]), self.ranges[symbol][-1])


def symbols_of(size: Size) -> set[Symbol]:
    return set() if isinstance(size, int) else set(size.free_symbols)


def evaluated(size: Size, values: Values) -> int:
    return size if isinstance(size, int) else int(size.subs(values))

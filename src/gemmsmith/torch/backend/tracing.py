"""Follows a GEMM's result through the nodes that it owns, as far as an epilogue could compute them."""

from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod

import torch

from gemmsmith.torch.backend.builder import Builder
from gemmsmith.torch.backend.coordinates import UNIT, Coordinates, Dim
from gemmsmith.torch.backend.dataflow import Dataflow
from gemmsmith.torch.backend.expressions import Expr, Input, apply, load, sum_of
from gemmsmith.torch.backend.gemms import GATED, Gemm
from gemmsmith.torch.backend.nodes import (
    CAST,
    FLOATS,
    Node,
    Unsupported,
    argument,
    example,
    is_node,
    is_view,
    kind,
    shape_of,
)
from gemmsmith.torch.backend.operands import Operands
from gemmsmith.torch.backend.pointwise import COMPARISONS, POINTWISE, expression_of
from gemmsmith.torch.backend.quantising import FP8
from gemmsmith.tuner.epilogue.language import MAX_BLOCK

_REDUCTIONS = {"sum": "sum", "mean": "sum", "amax": "max"}


@dataclass(frozen=True)
class Value:
    """A tensor, whose every element is `expr` at that element's row and column."""

    expr: Expr
    coordinates: Coordinates  # within its projection
    projection: int
    block: int = 1  # the columns that an element has been reduced over
    of_row: bool = False  # it needs its whole row, and so is known only at the end


class Trace:
    def __init__(self, gemm: Gemm, dataflow: Dataflow, builder: Builder) -> None:
        self._gemm, self._norm, self._made = gemm, dataflow.norms.get(gemm), builder.made
        self.operands = Operands(gemm, dataflow, builder)
        self.values = {
            node: Value(self.result(projection), coordinates, projection)
            for node, (projection, coordinates) in gemm.results.items()
            if node in dataflow.users
        }
        for node in dataflow.owned[gemm]:
            if node not in self.values and any(source in self.values for source in node.all_input_nodes):
                with suppress(Unsupported):
                    self.values[node] = self._value(node)

    def result(self, projection: int) -> Expr:
        """What the GEMM's calls give in the graph."""
        gemm = self._gemm
        expr = self._product(max(projection, 0))
        expr = expr if gemm.activation == "none" else apply(gemm.activation, expr)
        return apply("*", expr, self._product(1)) if projection == GATED else expr

    def is_whole(self, value: Value) -> bool:
        return value.coordinates.columns(value.block) == range(self._gemm.widths[value.projection])

    def _product(self, projection: int) -> Expr:
        if not self._norm:
            return sum_of(projection)
        gemm, product = self._gemm, apply("*", sum_of(projection), load(Input(self._norm.factor, "m")))
        if not any(gemm.biases) or not (bias := gemm.biases[projection]):
            return product
        return apply("+", product, load(Input(bias, "", gemm.widths[projection])))

    def _value(self, node: Node) -> Value:
        name, first = kind(node), node.args[0] if node.args else None
        source = self.values.get(first) if is_node(first) else None
        if source and (is_view(node) or name == "clone"):
            if not (coordinates := source.coordinates.viewed(node)):
                raise Unsupported("a view leaves out rows, or mixes them with columns")
            return replace(source, coordinates=coordinates)
        dtype = getattr(example(node), "dtype", None)
        is_scaled = dtype == FP8 and node in self._made  # or else it might saturate, which PyTorch's cast does not
        if dtype not in FLOATS and not is_scaled and not (name in COMPARISONS and dtype == torch.bool):
            raise Unsupported("an epilogue has only floating values")
        if source and name == CAST:  # as in Inductor's own kernels, nothing is rounded before it is stored
            return source
        if source and name == "neg":  # perhaps of half a head
            return replace(source, expr=apply("negate", source.expr))
        if source and name in _REDUCTIONS:
            return self._reduced(node, source)
        if name == "cat":
            return self._rotated(node)
        if name in POINTWISE:
            return self._pointwise(node)
        raise Unsupported("an epilogue has no such operator")

    def _pointwise(self, node: Node) -> Value:
        ours = [self.values[source] for source in node.all_input_nodes if source in self.values]
        widest = min(ours, key=lambda value: value.block)
        dims = widest.coordinates.dims
        if shape_of(node) != tuple(dim.size for dim in dims):
            raise Unsupported("the result is broadcast")
        for value in ours:
            aligned = len(value.coordinates.dims) == len(dims) and all(
                own in (dim, UNIT) for own, dim in zip(value.coordinates.dims, dims, strict=True)
            )
            if not aligned or not self.is_whole(value) or value.of_row != widest.of_row:
                raise Unsupported("its operands come from different places")
        projection = self._common({value.projection for value in ours})
        columns = self._gemm.columns[max(projection, 0)]
        operands = [
            self.values[operand].expr
            if is_node(operand) and operand in self.values
            else self.operands.expression(operand, widest.coordinates, columns)
            for operand in node.args
        ]
        return replace(widest, expr=expression_of(node, operands), projection=projection)

    def _common(self, projections: set[int]) -> int:
        if len(projections) == 1:
            return projections.pop()
        widths = self._gemm.widths
        if widths != [widths[0]] * 2 or self._gemm.is_quantised:  # whose weights are packed for a gate, or not
            raise Unsupported("only a gate and an up projection can be combined")
        return GATED

    def _reduced(self, node: Node, source: Value) -> Value:
        """Over a whole row, or over blocks of neighbouring columns."""
        dims, gemm = source.coordinates.dims, self._gemm
        places = {place % len(dims) for place in argument(node, 1, "dim") or range(len(dims))}
        coordinates = replace(
            source.coordinates, dims=tuple(UNIT if at in places else dim for at, dim in enumerate(dims))
        )
        if any(dims[place].axis == "m" for place in places) or source.block > 1 or not self.is_whole(source):
            raise Unsupported("it does not reduce columns")
        width = prod(dims[place].size for place in places)
        one_d = len(gemm.widths) == 1 or source.projection == GATED
        of_row = one_d and width == gemm.widths[source.projection]
        if of_row and kind(node) == "amax":
            raise Unsupported("the row is rounded when it is stored, and could then exceed its maximum")
        if of_row:
            expr = apply("row_sum", source.expr)
        else:
            expr = self._across(f"block_{_REDUCTIONS[kind(node)]}", source, width)
        reshaped = coordinates.reshaped(shape_of(node))
        if not reshaped or not coordinates.columns(width):
            raise Unsupported("the columns that it reduces are not neighbours")
        expr = apply("/", expr, width) if kind(node) == "mean" else expr
        return Value(expr, reshaped, source.projection, width, of_row)

    def _rotated(self, node: Node) -> Value:
        """`cat((-x2, x1))` of the two halves of each head, or of each pair of columns."""
        parts, place = node.args[0], argument(node, 1, "dim", 0)
        if len(parts) != 2 or not all(part in self.values for part in parts):
            raise Unsupported("it joins other tensors")
        high, low = (self.values[part] for part in parts)
        half = low.coordinates.dims[place]
        shifted = replace(low.coordinates, start=low.coordinates.start + half.size)
        if high != replace(low, expr=apply("negate", low.expr), coordinates=shifted) or low.block > 1:
            raise Unsupported("it joins other tensors")
        whole = replace(low, coordinates=low.coordinates.with_dim(place, Dim("n", 2 * half.size, 1)))
        if half not in (UNIT, Dim("n", half.size, 1)) or not self.is_whole(whole):
            raise Unsupported("it joins other columns")
        return replace(whole, expr=self._across("rotate_half", whole, 2 * half.size))

    def _across(self, operation: str, value: Value, width: int) -> Expr:
        aligned = not any(columns.stop % width for columns in self._gemm.columns)
        if not 2 <= width <= MAX_BLOCK or width & (width - 1) or not aligned:
            raise Unsupported("a tile cannot hold whole blocks of that width")
        return apply(operation, value.expr, detail=width)

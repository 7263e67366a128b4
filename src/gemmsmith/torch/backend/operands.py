"""The other operands of a pointwise operator, as the inputs of an epilogue."""

from collections.abc import Sequence

from gemmsmith.torch.backend.builder import Builder
from gemmsmith.torch.backend.coordinates import Coordinates
from gemmsmith.torch.backend.dataflow import Dataflow
from gemmsmith.torch.backend.expressions import Expr, Input, load, number
from gemmsmith.torch.backend.gemms import Gemm
from gemmsmith.torch.backend.nodes import (
    FLOATS,
    Node,
    Unsupported,
    example,
    is_cast,
    is_fusible,
    is_tensor,
    kind,
    shape_of,
    source_of,
)
from gemmsmith.torch.backend.pointwise import expression_of

_NARROW = 256  # columns. A table up to this wide is repeated for each row, so that one function serves every length


class Operands:
    def __init__(self, gemm: Gemm, dataflow: Dataflow, builder: Builder) -> None:
        self._gemm, self._dataflow, self._builder = gemm, dataflow, builder
        self.computed: set[Node] = set()  # the nodes that the epilogue computes again, in place of reading them

    def expression(self, operand: object, coordinates: Coordinates, columns: range) -> Expr:
        """It is broadcast against a tensor with those coordinates, in the projection that has those columns."""
        if isinstance(operand, int | float):
            return number(operand)
        is_floating = is_tensor(operand) and example(operand).dtype in FLOATS
        if not is_floating or not self._dataflow.is_ready(operand, self._gemm):
            raise Unsupported("an operand is not a number, or a floating tensor that is ready")
        node: Node = operand
        if kind(node) == "full" and not example(node).ndim:
            return self.expression(node.args[1], coordinates, columns)
        if not self._dataflow.owners[node] and _is_cheap(node):
            self.computed.add(node)
            if is_cast(node):
                return self.expression(node.args[0], coordinates, columns)
            return expression_of(node, [self.expression(part, coordinates, columns) for part in node.args])
        if example(node).device != example(self._gemm.a).device:
            raise Unsupported("an operand is on another device")
        array = self._input(source_of(node, lambda view: kind(view) == "expand"), coordinates, len(columns))
        if (array.period and columns.start % array.period) or (array.block > 1 and len(self._gemm.widths) > 1):
            raise Unsupported("an operand's index would have to start at its projection")
        return load(array)

    def _input(self, node: Node, coordinates: Coordinates, width: int) -> Input:
        dims, builder = coordinates.dims, self._builder
        is_table = not self._dataflow.owners[node] and is_fusible(source_of(node))  # which every layer may read
        shape = (1,) * (len(dims) - example(node).ndim) + shape_of(node)
        rows, columns = (_varying(coordinates.along(axis), shape) for axis in ("m", "n"))
        period = block = 1
        if columns:
            block, period = dims[columns[-1]].step, dims[columns[0]].step * dims[columns[0]].size
            if block > 1:  # an index can have // or %, but not both
                columns, period = coordinates.along("n")[: coordinates.along("n").index(columns[-1]) + 1], width
        length, every_row = period // block, coordinates.along("m")

        if not rows and columns and (every_row or example(node).ndim == 1):  # with one row, only its ndim tells
            row = ""
        elif rows == every_row or length <= _NARROW:
            row, rows = "m", every_row
        elif rows[0] == every_row[0] and isinstance(step := dims[rows[-1]].step, int):
            row = f"m // {step}"
        elif rows[-1] == every_row[-1] and isinstance(step := dims[rows[0]].step * dims[rows[0]].size, int):
            row = f"m % {step}"
        else:
            raise Unsupported("an operand's rows repeat in a way that no index gives")

        kept = rows + columns
        spread = [dim.size if place in kept else 1 for place, dim in enumerate(dims)]
        if tuple(spread) != shape or kept != sorted(kept):
            others = [place for place in range(len(dims)) if place not in kept]
            node = builder.permute(builder.expand(node, spread), others + kept)
        node = builder.reshape(node, [-1] * bool(row) + [length] * bool(columns))
        return Input(builder.stored_once(node) if is_table else node, row, period if columns else 0, block)


def _varying(places: Sequence[int], shape: Sequence[object]) -> list[int]:
    """From the first that the operand varies along to the last."""
    found = [index for index, place in enumerate(places) if shape[place] != 1]
    return list(places[found[0] : found[-1] + 1]) if found else []


def _is_cheap(node: Node) -> bool:
    """Such as `1 + weight.float()`, for which Inductor would otherwise launch a kernel."""
    if is_cast(node):
        return bool(example(node).element_size() > example(node.args[0]).element_size())
    one_vector = len(node.all_input_nodes) == 1 and example(node).ndim == 1
    floating = all(is_tensor(source) and example(source).dtype in FLOATS for source in node.all_input_nodes)
    return kind(node) in ("add", "sub", "mul", "neg") and one_vector and floating

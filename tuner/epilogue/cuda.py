"""An epilogue as the kernel's `Expression`, which kernels/epilogue.cuh calls; and the C++ for each kind of node."""

from collections.abc import Sequence

from gemmsmith.tuner.epilogue.graph import (
    Accumulator,
    Apply,
    Constant,
    Epilogue,
    Fold,
    Function,
    Load,
    Node,
    Number,
    Position,
    Scalar,
    Tensor,
)
from gemmsmith.tuner.epilogue.lowering import BIAS

_C_TYPES = {"out": "Out", "f32": "float", "f64": "double"}  # the others have their own names
_SOURCE = """
#include "activations.cuh"
#include "arrays.cuh"
#include "convert.cuh"
#include "output_tile.cuh"

{declarations}
struct Expression {{
  {members}

  // At a tile's start: what is the same for all its outputs.
  DEVICE explicit Expression(const OutputTile &tile) {{
    {start}
  }}

  // For each output. Without a gate, only `gate` is used.
  DEVICE Real operator()(const OutputTile &tile, Accumulator gate, Accumulator up, Coordinate at) const {{
    {element}
    return {d};
  }}

  // The vectors' values for a row of A and a column of B.
  static DEVICE void prefetch(const OutputTile &tile, Coordinate at) {{
    {prefetches}
  }}
}};
"""


def expression_source(epilogue: Epilogue) -> str:
    code, names = Code(epilogue), {node: f"v{index}" for index, node in enumerate(epilogue.nodes)}
    uniform = [node for node in epilogue.nodes if not (node.variation.by_row or node.variation.shared_by)]

    def assignment(node: Node) -> str:
        return f"{names[node]} = {code.value(node, [names[operand] for operand in node.operands])};"

    def prefetch(tensor: Tensor) -> str:
        return code.prefetch(tensor, "at.column" if tensor.standard else "column_of_d(at.column)")

    return _SOURCE.format(
        declarations=code.declarations(),
        members=" ".join(f"Real {names[node]};" for node in uniform),
        start="\n    ".join(map(assignment, uniform)),
        element="\n    ".join(f"const Real {assignment(node)}" for node in epilogue.nodes if node not in uniform),
        d=names[epilogue.d.value],
        prefetches="\n    ".join(prefetch(tensor) for tensor in epilogue.inputs if not tensor.like_d),
    )


class Code:
    """It has only numbers and the names of slots from the user's text. `tile` and `at` are in scope."""

    def __init__(self, epilogue: Epilogue) -> None:
        self._epilogue = epilogue

    def declarations(self) -> str:
        arrays = (
            f"using {self.array(tensor)} = Array<{c_type(tensor)}, {_axis(tensor, 'm')}, {_axis(tensor, 'n')}>;\n"
            for tensor in self._epilogue.tensor_slots
        )
        return "".join([*map(_definition, self._epilogue.functions), *arrays])

    def array(self, tensor: Tensor) -> str:
        """Its type, from kernels/arrays.cuh."""
        return f"ArrayD<{c_type(tensor)}>" if tensor.standard else self._epilogue.tensor_slots[tensor].capitalize()

    def pointer(self, tensor: Tensor) -> str:
        return f"tile.call.{self._epilogue.tensor_slots.get(tensor, tensor.name)}"

    def value(self, node: Node, operands: Sequence[str], column: str = "at.column") -> str:
        match node:
            case Accumulator(half):
                return f"to_real({'up' if half == 'up' else 'gate'})"
            case Constant(value):
                return f"Real({value!r})"
            case Scalar(name):
                return f"tile.{name}()"
            case Number(name):
                return f"Real(tile.call.{self._epilogue.number_slots[name]})"
            case Position(axis, fold):
                return f"Real({_fold(fold)}::index({'tile.row_of_call(at.row)' if axis == 'm' else column}))"
            case Apply(function):
                return f"apply_{function.name}({', '.join(operands)})"
            case Load(tensor) if tensor.unless_zero:
                wanted = f"tile.{tensor.unless_zero.name}() != 0 && tile.holds(at)"
                return f"{wanted} ? widen({self.pointer(tensor)}[tile.offset(at)]) : 0"
            case Load():
                return f"widen({self.element(node, column)})"
        raise AssertionError(node)

    def element(self, load: Load, column: str) -> str:
        """For a column of D."""
        own = f"column_of_b({column}, {str(load.half == 'up').lower()})" if load.tensor.standard else column
        return f"*{self.address(load.tensor, own)}"

    def address(self, tensor: Tensor, column: str) -> str:
        """A standard tensor takes a column of B."""
        pointer = self.pointer(tensor)
        if not tensor.standard:
            place = f"{'at.row' if 'm' in tensor.axes else 0}, {column if 'n' in tensor.axes else 0}"
            return f"{self.array(tensor)}::address(tile, {pointer}, {{{place}}})"
        if tensor == BIAS:  # of which each projection may have its own
            return f"tile.bias({column})"
        stacked = f"<{str('member' in tensor.axes).lower()}, {str('group' in tensor.axes).lower()}>"
        if "m" in tensor.axes:
            return f"tile.of_row{stacked}({pointer}, at.row)"
        if "n" in tensor.axes:
            return f"tile.of_column{stacked}({pointer}, {column})"
        return f"tile.of_matrix{stacked}({pointer})"

    def prefetch(self, tensor: Tensor, column: str) -> str:
        """To find a gathered row's token would mean waiting for memory."""
        return f"{'if (!GATHERS) ' if 'm' in tensor.axes else ''}prefetch_into_l2({self.address(tensor, column)});"


def c_type(tensor: Tensor) -> str:
    return _C_TYPES.get(tensor.dtype, tensor.dtype)


def _definition(function: Function) -> str:
    parameters = ", ".join(f"Real {name}" for name in "xyz"[: function.arity])
    return f"DEVICE Real apply_{function.name}({parameters}) {{ return {function.cuda}; }}\n"


def _axis(tensor: Tensor, axis: str) -> str:
    return _fold(tensor.rows if axis == "m" else tensor.columns) if axis in tensor.axes else "NoAxis"


def _fold(fold: Fold) -> str:
    return f"Fold<{fold.divisor}, {fold.modulus}>"

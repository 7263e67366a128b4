"""An epilogue as the kernel's `Expression`, which kernels/epilogue.cuh calls. It reads through an `OutputTile`."""

from gemmsmith.tuner.epilogue.graph import Accumulator, Apply, Constant, Epilogue, Function, Load, Node, Scalar
from gemmsmith.tuner.epilogue.lowering import BIAS

_COLUMNS = {"whole": "gate_column", "gate": "gate_column", "up": "up_column"}
_SOURCE = """
#include "activations.cuh"
#include "convert.cuh"
#include "output_tile.cuh"

{functions}
struct Expression {{
  {members}

  // At a tile's start: what is the same for all its outputs.
  DEVICE explicit Expression(const OutputTile &tile) {{
    {start}
  }}

  // For each output. Without a gate, only `gate` is used.
  DEVICE Real operator()(const OutputTile &tile, Accumulator gate, Accumulator up, Coordinate at) const {{
    const u32 gate_column = column_of_b(at.column, false), up_column = column_of_b(at.column, true);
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
    names = {node: f"v{index}" for index, node in enumerate(epilogue.nodes)}
    uniform = [node for node in epilogue.nodes if not _varies(node)]
    varying = [node for node in epilogue.nodes if _varies(node)]
    vectors = [Load(tensor) for tensor in epilogue.tensors if not tensor.like_d]
    return _SOURCE.format(
        functions="".join(map(_definition, epilogue.functions)),
        members=" ".join(f"Real {names[node]};" for node in uniform),
        start="\n    ".join(f"{names[node]} = {_value(node, names)};" for node in uniform),
        element="\n    ".join(f"const Real {names[node]} = {_value(node, names)};" for node in varying),
        d=names[epilogue.d],
        prefetches="\n    ".join(map(_prefetch, vectors)),
    )


def _varies(node: Node) -> bool:
    """Within a tile."""
    return any(
        isinstance(source, Accumulator) or (isinstance(source, Load) and {"m", "n"} & {*source.tensor.axes})
        for source in node.walk()
    )


def _definition(function: Function) -> str:
    parameters = ", ".join(f"Real {name}" for name in "xyz"[: function.arity])
    return f"DEVICE Real apply_{function.name}({parameters}) {{ return {function.cuda}; }}\n"


def _value(node: Node, names: dict[Node, str]) -> str:
    match node:
        case Accumulator(half):
            return f"to_real({'up' if half == 'up' else 'gate'})"
        case Constant(value):
            return f"Real({value!r})"
        case Scalar(name):
            return f"tile.{name}()"
        case Apply(function, operands):
            return f"apply_{function.name}({', '.join(names[operand] for operand in operands)})"
        case Load(tensor) if tensor.like_d:
            wanted = f"tile.{tensor.unless_zero.name}() != 0 && " if tensor.unless_zero else ""
            return f"{wanted}tile.holds(at) ? widen(tile.call.{tensor.name}[tile.offset(at)]) : 0"
        case Load(_, half):
            return f"widen(*{_address(node, _COLUMNS[half])})"
    raise AssertionError(node)


def _address(load: Load, column: str) -> str:
    tensor = load.tensor
    if tensor == BIAS:  # of which each projection may have its own
        return f"tile.bias({column})"
    stacked = f"<{str('member' in tensor.axes).lower()}, {str('group' in tensor.axes).lower()}>"
    if "m" in tensor.axes:
        return f"tile.of_row{stacked}(tile.call.{tensor.name}, at.row)"
    if "n" in tensor.axes:
        return f"tile.of_column{stacked}(tile.call.{tensor.name}, {column})"
    return f"tile.of_matrix{stacked}(tile.call.{tensor.name})"


def _prefetch(load: Load) -> str:
    """To find a gathered row's token would mean waiting for memory."""
    return f"{'if (!GATHERS) ' if 'm' in load.tensor.axes else ''}prefetch_into_l2({_address(load, 'at.column')});"

"""An epilogue that goes by rows, as the kernel's `RowExpression`. kernels/generated_row_expression.cuh shows one."""

from gemmsmith.tuner.epilogue.cuda import Code, c_type
from gemmsmith.tuner.epilogue.graph import (
    MOST_IN_A_RUN,
    Accumulator,
    AcrossColumns,
    Epilogue,
    Load,
    Node,
    Store,
    in_order,
)

_SOURCE = """
#include "activations.cuh"
#include "arrays.cuh"
#include "runs.cuh"

{declarations}
struct RowExpression {{
  using Reductions = Choices<{reductions}>;
  {members}

  DEVICE RowExpression(const OutputTile &tile, RunAt at) {{
    {start}
  }}

  struct Inputs {{
    {inputs}
  }};
  static DEVICE Inputs fetch(const OutputTile &tile, RunAt at) {{ return {{{fetches}}}; }}

  DEVICE void finish(const OutputTile &tile, const Inputs &inputs, const Accumulator *gates, const Accumulator *ups,
                     RunAt at, Real *totals) const {{
    {run}
  }}

  static DEVICE void finish_row(const OutputTile &tile, Coordinate at) {{
    {row}
  }}

  static DEVICE void prefetch(const OutputTile &tile, Coordinate at) {{
    {prefetches}
  }}
}};
"""


def row_expression_source(epilogue: Epilogue) -> str:
    return _Writer(epilogue).source()


def differs_in_a_run(node: Node) -> bool:
    """If not, it is one number for the whole run."""
    return node.variation.shared_by % MOST_IN_A_RUN != 0


def nodes_in_tiles(epilogue: Epilogue) -> list[Node]:
    """Those that a tile computes. The others wait for whole rows."""
    stored = (store.value for store in epilogue.stores if store not in epilogue.row_stores)
    return in_order([*stored, *(reduction.operands[0] for reduction in epilogue.row_reductions)])


def fetched_loads(epilogue: Epilogue) -> list[Load]:
    """Those that each run needs anew."""
    return [node for node in nodes_in_tiles(epilogue) if isinstance(node, Load) and node.variation.by_row]


def kept_nodes(epilogue: Epilogue) -> list[Node]:
    """Those that a thread computes once for its columns, and then uses in every row."""
    nodes = nodes_in_tiles(epilogue)
    used = dict.fromkeys(operand for node in nodes if node.variation.by_row for operand in node.operands)
    return [node for node in used if not node.variation.by_row]


class _Writer:
    def __init__(self, epilogue: Epilogue) -> None:
        self._epilogue, self._code = epilogue, Code(epilogue)
        self._names = {node: f"v{index}" for index, node in enumerate(epilogue.nodes)}

    def source(self) -> str:
        epilogue, names, lines = self._epilogue, self._names, "\n    ".join
        nodes, fetched = nodes_in_tiles(epilogue), fetched_loads(epilogue)
        by_column = [node for node in nodes if not node.variation.by_row]
        run = [f"{self._declared(node)} {self._computed(node)}" for node in nodes if node.variation.by_row]
        run += [self._written(store) for store in epilogue.stores if store not in epilogue.row_stores]
        run += [
            f"totals[{index}] = total_of_run<{node.operation.capitalize()}>(at, {self._run(node.operands[0])});"
            for index, node in enumerate(epilogue.row_reductions)
        ]
        columns = {True: "column_of_b(at.column, false)", False: "at.column"}
        return _SOURCE.format(
            declarations=self._code.declarations(),
            reductions=", ".join(node.operation.capitalize() for node in epilogue.row_reductions),
            members=" ".join(map(self._declared, by_column)),
            start=lines(map(self._computed, by_column)),
            inputs=lines(f"{self._fetched_type(load)} {names[load]};" for load in fetched),
            fetches=", ".join(map(self._fetch, fetched)),
            run=lines(run),
            row=lines(self._row()),
            prefetches=lines(self._code.prefetch(tensor, columns[tensor.standard]) for tensor in epilogue.inputs),
        )

    def _declared(self, node: Node) -> str:
        return f"{'Run' if differs_in_a_run(node) else 'Real'} {self._names[node]};"

    def _at(self, node: Node) -> str:
        """Its value for the run's element `i`."""
        return self._names[node] + "[i]" * differs_in_a_run(node)

    def _run(self, node: Node) -> str:
        return f"Run::of({self._names[node]})"

    def _computed(self, node: Node) -> str:
        name, in_run = self._names[node], differs_in_a_run(node)
        match node:
            case AcrossColumns("rotate_half", (operand,), width):
                return f"{name} = rotate_half<{width}>({self._run(operand)});"
            case AcrossColumns(operation, (operand,), width):
                totals = f"over_block<{operation.capitalize()}, {width}>({self._run(operand)})"
                return f"{name} = {totals};" if in_run else f"{name} = {totals}[0];"
            case Accumulator(half):
                value = f"to_real({'ups' if half == 'up' else 'gates'}[i])"
            case Load() if node.variation.by_row:
                value = f"inputs.{name}[i]" if in_run else f"widen(inputs.{name})"
            case Load(tensor) if in_run and not tensor.standard:
                return f"const auto {name}_raw = {self._fetch(node)}; FOR_RUN(i) {name}[i] = {name}_raw[i];"
            case _:
                column = "at.column + i" if in_run else "at.column"
                value = self._code.value(node, list(map(self._at, node.operands)), column)
        return f"{'FOR_RUN(i) ' * in_run}{self._at(node)} = {value};"

    def _fetched_type(self, load: Load) -> str:
        return f"Fetched<{self._code.array(load.tensor)}>" if differs_in_a_run(load) else c_type(load.tensor)

    def _fetch(self, load: Load) -> str:
        if differs_in_a_run(load):
            return f"{self._fetched_type(load)}::at(tile, {self._code.pointer(load.tensor)}, at)"
        return self._code.element(load, "at.column")

    def _written(self, store: Store) -> str:
        array, pointer = self._code.array(store.tensor), self._code.pointer(store.tensor)
        return f"write_run<{array}>(tile, {pointer}, at, {self._run(store.value)});"

    def _row(self) -> list[str]:
        epilogue, names, statements = self._epilogue, self._names, []
        for node in in_order(
            (store.value for store in epilogue.row_stores), lambda node: isinstance(node, AcrossColumns)
        ):
            if isinstance(node, AcrossColumns):
                index = epilogue.row_reductions.index(node)
                value = f"join_parts<{node.operation.capitalize()}>(tile, {index}, at.row)"
            else:
                value = self._code.value(node, [names[operand] for operand in node.operands])
            statements.append(f"const Real {names[node]} = {value};")
        return statements + [
            f"if (lane_id() == 0) *{self._code.address(tensor, '0')} = narrow<{c_type(tensor)}>({names[value]});"
            for tensor, value in epilogue.row_stores
        ]

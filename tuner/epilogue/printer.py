"""The one text of a graph. A workload keeps it, so spacing and the names of temporaries do not change its identity."""

import ast
from collections import Counter
from itertools import count

from gemmsmith.intrins.dtype import Type
from gemmsmith.tuner.epilogue.arithmetic import negate
from gemmsmith.tuner.epilogue.graph import (
    Accumulator,
    AcrossColumns,
    Apply,
    Constant,
    Epilogue,
    Fold,
    Load,
    Node,
    Number,
    Position,
    Tensor,
)
from gemmsmith.tuner.epilogue.language import ACROSS_COLUMNS, COMPARISONS, FUNCTIONS, OPERATORS, default_type

_OPERATORS = {function: operator for operator, function in OPERATORS.items()}
_COMPARISONS = {function: comparison for comparison, function in COMPARISONS.items()}
_FUNCTIONS = {function: name for name, function in FUNCTIONS.items()}
_ACROSS_COLUMNS = {form: name for name, form in ACROSS_COLUMNS.items()}


def canonical_text(epilogue: Epilogue, out_dtype: Type) -> str:
    """Takes a graph of bare accumulators. Stored identities are hashes of this text, so its form never changes."""
    printer = _Printer(epilogue)
    for tensor in (*epilogue.inputs, *(store.tensor for store in epilogue.stores)):
        given, usual = (out_dtype if dtype == "out" else dtype for dtype in (tensor.dtype, default_type(tensor)))
        printer.statements += [f"{tensor.name}: {given}"] * (given != usual)
    for tensor, value in epilogue.stores:
        printer.assign(ast.unparse(_element(tensor)), tensor.name, value)
    return "; ".join(printer.statements)


class _Printer:
    def __init__(self, epilogue: Epilogue) -> None:
        self.statements: list[str] = []
        self._names: dict[Node, str] = {}
        self._uses = Counter(operand for node in epilogue.nodes for operand in node.operands)
        self._uses.update(store.value for store in epilogue.stores)
        taken = {tensor.name for tensor in epilogue.tensor_slots} | {*epilogue.number_slots}
        self._temporaries = (name for index in count(1) if (name := f"t{index}") not in taken)

    def assign(self, target: str, name: str, node: Node) -> None:
        expression = ast.Name(self._names[node]) if node in self._names else self._spelt_out(node)
        self.statements.append(f"{target} = {ast.unparse(expression)}")
        if node.operands:
            self._names.setdefault(node, name)

    def _operand(self, node: Node) -> ast.expr:
        """An operation that is used twice gets a name."""
        if node not in self._names:
            expression = self._spelt_out(node)
            if not node.operands or self._uses[node] == 1:
                return expression
            self._names[node] = next(self._temporaries)
            self.statements.append(f"{self._names[node]} = {ast.unparse(expression)}")
        return ast.Name(self._names[node])

    def _spelt_out(self, node: Node) -> ast.expr:
        operands = list(map(self._operand, node.operands))
        match node:
            case Accumulator(half):
                return ast.Name("acc" if half == "whole" else half)
            case Constant(value):
                return ast.Constant(int(value) if value.is_integer() and abs(value) < 1e9 else value)
            case Number(name):
                return ast.Name(name)
            case Position(axis, fold):
                return _index(axis, fold)
            case Load(tensor):
                return _element(tensor)
            case AcrossColumns(operation, _, width):
                name = _ACROSS_COLUMNS[operation, bool(width)]
                return ast.Call(ast.Name(name), [*operands, *[ast.Constant(width)] * bool(width)], [])
            case Apply(function) if function in _OPERATORS:
                return ast.BinOp(operands[0], _OPERATORS[function](), operands[1])
            case Apply(function) if function in _COMPARISONS:
                return ast.Compare(operands[0], [_COMPARISONS[function]()], [operands[1]])
            case Apply(function) if function == negate:
                return ast.UnaryOp(ast.USub(), operands[0])
            case Apply(function):
                return ast.Call(ast.Name(_FUNCTIONS[function]), operands, [])
        raise AssertionError(node)


def _element(tensor: Tensor) -> ast.expr:
    indices = [_index(axis, fold) for axis, fold in (("m", tensor.rows), ("n", tensor.columns)) if axis in tensor.axes]
    return ast.Subscript(ast.Name(tensor.name), ast.Tuple(indices) if indices[1:] else indices[0])


def _index(axis: str, fold: Fold) -> ast.expr:
    if fold.modulus:
        return ast.BinOp(ast.Name(axis), ast.Mod(), ast.Constant(fold.modulus))
    return ast.BinOp(ast.Name(axis), ast.FloorDiv(), ast.Constant(fold.divisor)) if fold.divisor > 1 else ast.Name(axis)

"""From the text of the field `epilogue` to its graph. docs/epilogues.md describes the language."""

import ast
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Literal

from gemmsmith.intrins.dtype import Type, parse_type
from gemmsmith.tuner.epilogue import language
from gemmsmith.tuner.epilogue.arithmetic import negate
from gemmsmith.tuner.epilogue.graph import (
    MAX_NUMBERS,
    MAX_TENSORS,
    UNFOLDED,
    Accumulator,
    AcrossColumns,
    Axis,
    Constant,
    Epilogue,
    Fold,
    Load,
    Node,
    Number,
    Position,
    Store,
    Tensor,
    in_order,
)
from gemmsmith.tuner.epilogue.language import ACROSS_COLUMNS, COMPARISONS, FUNCTIONS, OPERATORS
from gemmsmith.tuner.epilogue.text import TOO_DEEP, Text
from gemmsmith.tuner.errors import InvalidInput

_LARGEST_F32 = 3.4028234e38
_LARGEST_FOLD = 2**31 - 1
_TYPES: tuple[Type, ...] = ("f16", "bf16", "f32", "e4m3", "e5m2")
_TYPES_BESIDE_F64: tuple[Type, ...] = ("f32", "f64")
_CALLED = (*FUNCTIONS, *ACROSS_COLUMNS)
_IN_THE_SUMS = ("alpha", "bias", "a_scale", "b_scale")
_INDEX_FORMS = "an index is m or n, perhaps with // or % and a whole number from 2 up, as in cos[m, n % 128]"


@dataclass(frozen=True)
class Context:
    """What the workload's other fields allow."""

    n: int
    out_dtype: Type
    gated: bool
    only_d: bool = False  # it is the first GEMM of a layer of experts
    taken: Collection[str] = ()  # the names of the call's other arguments


def parse(text: str, context: Context, sums: Mapping[str, Node] | None = None) -> Epilogue:
    """`sums` gives what `acc`, or `gate` and `up`, stand for. By default they are the bare accumulators."""
    bare = {"gate": Accumulator("gate"), "up": Accumulator("up")} if context.gated else {"acc": Accumulator()}
    return _Parser(Text(text), context, sums or bare).epilogue()


class _Parser:
    def __init__(self, text: Text, context: Context, sums: Mapping[str, Node]) -> None:
        self._text, self._fail, self._context, self._sums = text, text.fail, context, sums
        self._types: dict[str, tuple[Type, ast.expr]] = {}
        self._assigned: set[str] = set()  # anywhere in the text
        self._values: dict[str, Node] = {}  # of the names that have been assigned so far
        self._temporaries: list[tuple[ast.Name, Node]] = []
        self._tensors: dict[str, Tensor] = {}
        self._numbers: dict[str, ast.Name] = {}  # with the first use of each
        self._stores: list[Store] = []
        self._operations: set[Node] = set()
        self._free_depth = max(node.variation.depth for node in sums.values())

    def epilogue(self) -> Epilogue:
        assignments = [self._split(statement) for statement in self._text.statements()]
        for target, value in assignments:
            if value:
                self._assign(target, value)
        if not any(store.tensor.standard for store in self._stores):
            raise InvalidInput("epilogue", f"must assign D, as in d[m, n] = {' * '.join(self._sums)}")
        epilogue = Epilogue(tuple(self._stores))
        self._check_spelling(used := set(epilogue.nodes))
        self._check_nothing_is_lost(used)
        return epilogue

    # Statements.

    def _split(self, statement: ast.stmt) -> tuple[ast.expr, ast.expr | None]:
        """Its target and its value. It notes any type, which holds for the whole text."""
        match statement:
            case ast.Assign(targets=[target], value=given):
                value: ast.expr | None = given
            case ast.AnnAssign(target=target, annotation=annotation, value=value):
                self._declare(self._name_of(target), annotation)
            case _:
                self._fail(statement, "should be one assignment, such as d[m, n] = acc, or a type, such as x: f32")
        self._assigned |= {self._name_of(target).id} if value else set()
        return target, value

    def _declare(self, name: ast.Name, annotation: ast.expr) -> None:
        choices = _TYPES_BESIDE_F64 if self._context.out_dtype == "f64" else _TYPES
        dtype = None
        with suppress(ValueError):
            dtype = parse_type(annotation.id) if isinstance(annotation, ast.Name) else None
        if dtype is None or dtype not in choices:
            self._fail(annotation, f"the type should be one of {', '.join(choices)}")
        if self._types.setdefault(name.id, (dtype, name))[0] != dtype:
            self._fail(name, f"{name.id} already has the type {self._types[name.id][0]}")

    def _assign(self, target: ast.expr, expression: ast.expr) -> None:
        name, value = self._name_of(target), self._value(expression, 0)
        if name.id in self._tensors:
            self._fail(target, f"{name.id} is an output, which is assigned only once")
        if isinstance(target, ast.Subscript):
            self._stores.append(Store(self._output(target, value), value))
        elif name.id == "d":
            self._fail(target, "D is assigned with its indices, as d[m, n]")
        else:
            self._check_name(name)
            self._temporaries.append((name, value))
        self._values[name.id] = value

    def _output(self, target: ast.Subscript, value: Node) -> Tensor:
        name = self._name_of(target).id
        if name in self._values:
            self._fail(target, f"{name} is already a temporary; choose another name")
        tensor, shared_by = self._tensor(target), value.variation.shared_by
        if name == "d" and not tensor.like_d:
            self._fail(target, "D has a value for each row and column, so it is d[m, n]")
        if "m" not in tensor.axes or tensor.rows != UNFOLDED or tensor.columns.modulus:
            self._fail(target, f"an output is {name}[m, n], {name}[m] or, as for blocks of 128, {name}[m, n // 128]")
        if self._context.only_d and (name != "d" or tensor.dtype != "out"):
            self._fail(target, "with top_k, the only output is D in out_dtype, which goes on to the second GEMM")
        if "n" not in tensor.axes and shared_by:
            self._fail(target, f"{name}[m] has one value for each row, so it needs row_sum or row_max")
        if "n" in tensor.axes and shared_by % (width := tensor.columns.divisor):
            self._fail(target, f"{name} has one value for each {width} columns, so it needs block_sum or block_max")
        if "n" in tensor.axes:
            self._refuse_whole_row(target, value)
        return tensor

    def _check_spelling(self, used: set[Node]) -> None:
        """A misspelt name would pass for a number of the call. The sign of one is that a similar name is never used."""
        unused = [name for name, value in {**self._sums, **self._values}.items() if value not in used]
        for number, place in self._numbers.items():
            if close := get_close_matches(number.lower(), unused, n=1):
                self._fail(place, f"{number} is never assigned, and {close[0]} is never used; did you mean {close[0]}?")

    def _check_nothing_is_lost(self, used: set[Node]) -> None:
        """An unused temporary is dropped, unless a call would then lack an input or a result that was meant."""
        for name, value in self._temporaries:
            lost = [node for node in in_order([value]) if node not in used and not self._is_own(node)]
            if any(isinstance(node, Load | Number) or node.variation.needs_whole_row for node in lost):
                self._fail(name, f"{name.id} is never used. An output has indices, as in {name.id}[m]")
        for name_text, (dtype, place) in self._types.items():
            known = name_text in self._values or name_text in self._numbers
            if name_text not in self._tensors and not (known and dtype == "f32"):
                self._fail(place, f"only an array has a type, and there is no array {name_text}")

    def _is_own(self, node: Node) -> bool:
        """Whether it is a part of `acc`, such as the bias."""
        return isinstance(node, Load) and node.tensor.standard

    # Expressions.

    def _value(self, expression: ast.expr, nesting: int) -> Node:
        if nesting > language.MAX_DEPTH + 1:  # the sign of a constant is no operation
            self._fail(expression, TOO_DEEP)
        match expression:
            case ast.Constant(value=float() | int() as number) if not isinstance(number, bool):
                if not abs(number) <= _LARGEST_F32:
                    self._fail(expression, "this number is too large for f32")
                return Constant(float(number))
            case ast.Name(id="m" | "n") | ast.BinOp(op=ast.Mod() | ast.FloorDiv()):
                return Position(*self._index(expression))
            case ast.Name():
                return self._named(expression)
            case ast.Subscript():
                return self._element(expression)
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return self._value(operand, nesting + 1)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                value = self._value(operand, nesting + 1)
                if isinstance(value, Constant):
                    return Constant(0.0 - value.value)
                return self._counted(expression, negate(value))
            case ast.BinOp(left=left, op=operator, right=right) if type(operator) in OPERATORS:
                function, operands = OPERATORS[type(operator)], [left, right]
            case ast.Compare(left=left, ops=[comparison], comparators=[right]) if type(comparison) in COMPARISONS:
                function, operands = COMPARISONS[type(comparison)], [left, right]
            case ast.Call(func=ast.Name(id=name), args=operands, keywords=[]) if name in ACROSS_COLUMNS:
                return self._counted(expression, self._across_columns(expression, name, operands, nesting))
            case ast.Call(func=ast.Name(id=name), args=operands, keywords=[]) if name in FUNCTIONS:
                function = FUNCTIONS[name]
                self._check_count(expression, name, function.arity, operands)
            case _:
                self._fail(expression, _remedy(expression))
        values = [self._value(operand, nesting + 1) for operand in operands]
        if (node := function(*values)).variation.shared_by:
            self._refuse_whole_row(expression, node)
        return self._counted(expression, node)

    def _across_columns(self, call: ast.expr, name: str, operands: list[ast.expr], nesting: int) -> Node:
        operation, has_width = ACROSS_COLUMNS[name]
        self._check_count(call, name, 1 + has_width, operands)
        value = self._value(operands[0], nesting + 1)
        self._refuse_whole_row(call, value)
        return AcrossColumns(operation, (value,), self._width(operands[1]) if has_width else 0)

    def _width(self, expression: ast.expr) -> int:
        width, n, most = _whole_number(expression), self._context.n, language.MAX_BLOCK >> self._context.gated
        if not 2 <= width <= most or width & (width - 1):
            self._fail(expression, f"the width should be a power of two from 2 to {most}")
        if n % width:
            self._fail(expression, f"the width should divide n, which is {n}")
        return width

    def _counted(self, place: ast.expr, node: Node) -> Node:
        if node.variation.depth > language.MAX_DEPTH + self._free_depth:
            self._fail(place, TOO_DEEP)
        self._operations.add(node)
        if len(self._operations) > language.MAX_OPERATIONS:
            self._fail(place, f"this passes the limit of {language.MAX_OPERATIONS} operations")
        if sum(isinstance(operation, AcrossColumns) for operation in self._operations) > language.MAX_ACROSS_COLUMNS:
            self._fail(place, f"this passes the limit of {language.MAX_ACROSS_COLUMNS} functions across columns")
        return node

    def _check_count(self, call: ast.expr, name: str, wanted: int, operands: list[ast.expr]) -> None:
        if len(operands) != wanted:
            self._fail(call, f"{name} takes {wanted} argument{'s' * (wanted > 1)}, not {len(operands)}")

    def _refuse_whole_row(self, place: ast.expr, value: Node) -> None:
        if value.variation.needs_whole_row:
            problem = (
                "row_sum and row_max are known only when the whole row is done, so only an output [m] can use them"
            )
            self._fail(place, f"{problem}; use block_sum or block_max, or apply the result in the next GEMM")

    # Names and arrays.

    def _named(self, name: ast.Name) -> Node:
        if name.id in self._values or name.id in self._sums:
            return self._values.get(name.id) or self._sums[name.id]
        if name.id in self._tensors:
            self._fail(name, f"{name.id} is an array, so it needs its indices")
        if name.id in self._assigned:
            self._fail(name, f"{name.id} is read before it is assigned")
        if name.id in ("acc", "gate", "up"):
            fields = (
                "with a gate, the sums are gate and up" if self._context.gated else "without a gate, the sum is acc"
            )
            self._fail(name, f"{fields}, and not {name.id}")
        self._check_argument(name)
        self._numbers.setdefault(name.id, name)
        if len(self._numbers) > MAX_NUMBERS:
            self._fail(name, f"this passes the limit of {MAX_NUMBERS} numbers that a call may give")
        return Number(name.id)

    def _element(self, subscript: ast.Subscript) -> Node:
        name = self._name_of(subscript).id
        if name in self._assigned and name not in self._values:
            self._fail(subscript, f"{name} is read before it is assigned; an input needs a name of its own")
        if name in self._sums or (name in self._values and name not in self._tensors):
            self._fail(subscript, f"{name} is no array, so it takes no indices")
        tensor = self._tensor(subscript)
        return self._values.get(name) or Load(tensor)

    def _tensor(self, subscript: ast.Subscript) -> Tensor:
        name = self._name_of(subscript)
        given = subscript.slice.elts if isinstance(subscript.slice, ast.Tuple) else [subscript.slice]
        indices = list(map(self._index, given))
        if [axis for axis, _ in indices] not in (["m", "n"], ["m"], ["n"]):
            self._fail(subscript, "the indices should be [m, n], [m] or [n]")
        folds: dict[Axis, Fold] = dict(indices)
        self._check_size(subscript, folds)
        axes: tuple[Axis, ...] = ("member", *folds) if "m" in folds else ("n",)
        tensor = Tensor(name.id, axes, rows=folds.get("m", UNFOLDED), columns=folds.get("n", UNFOLDED))
        dtype = self._types[name.id][0] if name.id in self._types else language.default_type(tensor)
        tensor = replace(tensor, dtype="out" if dtype == self._context.out_dtype else dtype, standard=name.id == "d")
        if name.id in self._numbers:
            self._fail(subscript, f"{name.id} has no indices elsewhere, where it is a number")
        if name.id != "d":
            self._check_argument(name)
        if self._tensors.setdefault(name.id, tensor) != tensor:
            self._fail(subscript, f"{name.id} has other indices elsewhere")
        if len(self._tensors.keys() - {"d"}) > MAX_TENSORS:
            self._fail(subscript, f"this passes the limit of {MAX_TENSORS} arrays besides D")
        return tensor

    def _check_size(self, subscript: ast.Subscript, folds: Mapping[Axis, Fold]) -> None:
        """An index with % fixes the array's length, and the tuner has to allocate all of it."""
        n, rows = self._context.n, folds.get("m", UNFOLDED).modulus
        columns = folds["n"].extent(n) if "n" in folds else 1
        if columns > max(n, language.MAX_BLOCK):
            self._fail(subscript, f"this array would have {columns} columns, but n is only {n}")
        if rows * columns > language.MAX_TABLE:
            self._fail(subscript, f"{rows} × {columns} elements pass an array's limit of {language.MAX_TABLE}")

    def _index(self, expression: ast.expr) -> tuple[Literal["m", "n"], Fold]:
        axis, fold = expression, UNFOLDED
        if isinstance(expression, ast.BinOp) and isinstance(expression.op, ast.Mod | ast.FloorDiv):
            axis, size = expression.left, _whole_number(expression.right)
            if not 2 <= size <= _LARGEST_FOLD:
                self._fail(expression.right, _INDEX_FORMS)
            fold = Fold(modulus=size) if isinstance(expression.op, ast.Mod) else Fold(divisor=size)
        if not isinstance(axis, ast.Name) or axis.id not in ("m", "n"):
            self._fail(expression, _INDEX_FORMS)
        return "m" if axis.id == "m" else "n", fold

    def _name_of(self, target: ast.expr) -> ast.Name:
        name = target.value if isinstance(target, ast.Subscript) else target
        if not isinstance(name, ast.Name):
            self._fail(target, "should be a name, perhaps with indices, as in residual[m, n]")
        return name

    def _check_name(self, name: ast.Name) -> None:
        if name.id in ("m", "n", "acc", *self._sums, *_CALLED):
            self._fail(name, f"{name.id} has a meaning of its own; choose another name")
        if len(name.id) > language.MAX_NAME_LENGTH:
            self._fail(name, f"a name has at most {language.MAX_NAME_LENGTH} characters")

    def _check_argument(self, name: ast.Name) -> None:
        self._check_name(name)
        if name.id in self._context.taken and name.id in _IN_THE_SUMS:
            self._fail(name, f"{name.id} is already applied in {' and '.join(self._sums)}; leave it out")
        if name.id in self._context.taken:
            self._fail(name, f"the call already has an argument {name.id}; choose another name")


def _whole_number(expression: ast.expr) -> int:
    """Or 0, if it is none."""
    return expression.value if isinstance(expression, ast.Constant) and type(expression.value) is int else 0


def _remedy(expression: ast.expr) -> str:
    match expression:
        case ast.Call(keywords=[_, *_]):
            return "functions take no keywords"
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            if close := get_close_matches(name, _CALLED, n=1):
                return f"there is no such function; did you mean {close[0]}(…)?"
            return f"there is no such function; they are {', '.join(_CALLED)}"
        case ast.BinOp(op=ast.Pow()):
            return "there is no **; write x * x, or use sqrt, rsqrt or exp"
        case ast.IfExp():
            return "write where(condition, x, y)"
        case ast.Compare() | ast.BoolOp():
            return "compare two values at a time. A comparison gives 1 or 0, so multiply two for `and`"
    return "should be a number, a name, an array with its indices, + - * /, a comparison or a function"

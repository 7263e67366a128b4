"""The expression that gives an element of a tensor, in the operations of the field `epilogue`, and its text."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from gemmsmith.torch.backend.nodes import FLOATS, Node, Unsupported, example

_INFIX = ("+", "-", "*", "/", "<", "<=", ">", ">=", "==", "!=")
_LEAVES = ("number", "sum", "load", "n")
_SMOOTH: dict[str, Callable[..., float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "negate": operator.neg,
    "exp": math.exp,
    "tanh": math.tanh,
    "erf": math.erf,
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
}
_ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "silu": lambda x: x / (1 + math.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + math.erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}
_SAMPLES = (0.7, -1.3, 2.9, -0.2, 0.04, -2.6, 1.6, 5.5, -6.1, 21.0, -17.0, 1e9)


class Input(NamedTuple):
    """A contiguous array that the kernel reads."""

    node: Node
    row: str  # its index, such as "m // 77", if it has one
    period: int = 0  # the columns after which it repeats, or 0 if it has no index for them
    block: int = 1  # the columns that share an element

    def indices(self, n: int) -> str:
        column = f"n // {self.block}" if self.block > 1 else f"n % {self.period}" if self.period < n else "n"
        return ", ".join(filter(None, (self.row, column * bool(self.period))))


@dataclass(frozen=True, eq=False)
class Expr:
    """Equal ones are the same object."""

    operation: str
    operands: tuple["Expr", ...]
    detail: Any  # a number's value, a sum's projection, a load's `Input`, or the width of a block

    @cached_property
    def first_projection(self) -> float:
        """Of those whose sums it reads."""
        own = self.detail if self.operation == "sum" else math.inf
        return min((operand.first_projection for operand in self.operands), default=own)


_made: WeakValueDictionary[object, Expr] = WeakValueDictionary()


def apply(operation: str, *operands: Expr | float, detail: Any = None) -> Expr:
    parts = tuple(part if isinstance(part, Expr) else number(part) for part in operands)
    if operation in ("+", "*"):  # so that `x + acc` and `acc + x` are one function
        parts = tuple(sorted(parts, key=lambda part: part.first_projection))
    return _made.setdefault((operation, parts, detail), Expr(operation, parts, detail))


def number(value: float) -> Expr:
    """As the kernel will round it, since PyTorch has already rounded some constants to f32, and others not."""
    if not abs(value) <= float(np.finfo(np.float32).max):
        raise Unsupported("a constant is not finite in f32")
    return apply("number", detail=float(str(np.float32(value))))


def sum_of(projection: int) -> Expr:
    return apply("sum", detail=projection)


def load(array: Input) -> Expr:
    return apply("load", detail=array)


def in_order(results: Iterable[Expr], follows: Callable[[Expr], bool] = lambda expr: True) -> list[Expr]:
    """Each part once, after its operands. Those of a part that is not followed are left out."""
    found: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in found:
            for operand in expr.operands if follows(expr) else ():
                visit(operand)
            found[expr] = None

    for result in results:
        visit(result)
    return list(found)


def with_activation(expr: Expr) -> Expr:
    """PyTorch and models spell an activation out in many ways, so it is recognised by its values."""
    if expr.operation not in ("*", "/"):
        return expr
    parts = in_order([expr], lambda part: part.operation in _SMOOTH)
    if not any(part.operation in ("exp", "tanh", "erf", "sigmoid") for part in parts):
        return expr
    for x in (part for part in parts[:-1] if part.operation != "number"):
        for name, activation in _ACTIVATIONS.items():
            values = ((_value(expr, x, sample), activation(sample)) for sample in _SAMPLES)
            if all(math.isclose(*pair, rel_tol=1e-6, abs_tol=1e-7) for pair in values):
                return apply(name, x)
    return expr


def _value(expr: Expr, x: Expr, sample: float) -> float:
    """NaN, unless it is a smooth function of x alone."""

    @cache
    def value(part: Expr) -> float:
        if part is x or part.operation == "number":
            return sample if part is x else part.detail
        return _SMOOTH[part.operation](*map(value, part.operands))

    try:
        return value(expr)
    except (KeyError, ArithmeticError):
        return math.nan


def side_by_side(exprs: Sequence[Expr], starts: Sequence[int]) -> Expr:
    """Each of them in the columns from its start on. What neighbours have in common is computed once."""
    result = exprs[0]
    for (before, expr), start in zip(pairwise(exprs), starts[1:], strict=True):
        result = result if expr is before else _joined(result, expr, start)
    return result


def _joined(left: Expr, right: Expr, boundary: int) -> Expr:
    before = apply("<", apply("n"), boundary)

    @cache
    def alike(one: Expr, other: Expr) -> bool:
        if one.operation in _LEAVES and other.operation in _LEAVES:
            return True
        same = (one.operation, one.detail) == (other.operation, other.detail)
        return same and all(map(alike, one.operands, other.operands))

    @cache
    def join(one: Expr, other: Expr) -> Expr:
        if one is other:
            return one
        if one.operands and alike(one, other):
            return apply(one.operation, *map(join, one.operands, other.operands), detail=one.detail)
        return apply("where", before, one, other)

    return join(left, right)


def substituted(expr: Expr, old: Expr, new: Expr) -> Expr:
    found = {old: new}
    for part in in_order([expr]):
        found.setdefault(part, apply(part.operation, *map(found.__getitem__, part.operands), detail=part.detail))
    return found[expr]


def text_of(outputs: Mapping[str, Expr], n: int, *, gated: bool) -> tuple[str, dict[str, Node]]:
    """The statements that assign these targets, and the inputs by the names that those give them."""
    parts = in_order(outputs.values())
    uses = Counter([*outputs.values(), *(operand for part in parts for operand in part.operands)])
    statements, inputs, texts = [], dict[str, Node](), dict[Expr, str]()
    for part in parts:
        operands = [texts[operand] for operand in part.operands]
        if part.operation == "load":
            inputs[name := f"x{len(inputs)}"] = part.detail.node
            statements.append(f"{name}: {FLOATS[example(part.detail.node).dtype]}")
            texts[part] = f"{name}[{part.detail.indices(n)}]"
        elif part.operation == "sum":
            texts[part] = ("gate", "up")[part.detail] if gated else "acc"
        elif operands and uses[part] > 1:
            texts[part] = f"t{len(statements)}"
            statements.append(f"{texts[part]} = {_spelt(part, operands)}")
        else:
            texts[part] = _spelt(part, operands)
    return "; ".join([*statements, *(f"{target} = {texts[expr]}" for target, expr in outputs.items())]), inputs


def _spelt(expr: Expr, operands: list[str]) -> str:
    if expr.operation in _INFIX:
        return f"({f' {expr.operation} '.join(operands)})"
    if expr.operation == "negate":
        return f"(-{operands[0]})"
    if expr.operation in _LEAVES:
        return "n" if expr.operation == "n" else repr(expr.detail)
    return f"{expr.operation}({', '.join(operands + [str(expr.detail)] * bool(expr.detail))})"

"""The nodes of an epilogue. Each stands for one number at each place in D, in the type that the kernel computes in."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from inspect import signature
from typing import Any, Literal

Axis = Literal["member", "group", "m", "n"]  # of the batch, of the groups, A's rows, and B's columns
Half = Literal["whole", "gate", "up"]  # with a gate, each column of D comes from two of B


class Node:
    """Equal nodes are one node, and are computed once."""

    operands: tuple["Node", ...] = ()

    def __add__(self, other: "Node | float") -> "Node":
        return add(self, other)

    def __mul__(self, other: "Node | float") -> "Node":
        return multiply(self, other)

    def walk(self) -> Iterator["Node"]:
        """Each node that this one needs, after its own operands; and then this one."""
        for operand in self.operands:
            yield from operand.walk()
        yield self


@dataclass(frozen=True)
class Accumulator(Node):
    """The sum over K."""

    half: Half = "whole"


@dataclass(frozen=True)
class Constant(Node):
    value: float


@dataclass(frozen=True)
class Scalar(Node):
    """A number that each call gives."""

    name: Literal["alpha", "beta"]


@dataclass(frozen=True)
class Tensor:
    """An array that each call gives. One with both `m` and `n` is laid out like D, and any other is dense."""

    name: str
    axes: tuple[Axis, ...]
    dtype: Literal["f32", "out"] = "f32"  # "out" is D's type
    unless_zero: Scalar | None = None  # it is not read, and need not be given, when this is 0

    @property
    def like_d(self) -> bool:
        return "m" in self.axes and "n" in self.axes


@dataclass(frozen=True)
class Load(Node):
    tensor: Tensor
    half: Half = "whole"


@dataclass(frozen=True)
class Function:
    """An operation, written three times over so that each version can judge the others.

    The C++ expressions name its operands `x`, `y` and `z`.
    """

    name: str
    arity: int
    cuda: str  # in the kernel's type, `Real`. It may call anything in kernels/activations.cuh
    reference: str  # in double. It shares no code with `cuda`
    error: str  # the most that `cuda` can then be off by, if its operands are off by up to `dx`, `dy` and `dz`
    pytorch: Callable[..., Any] = field(compare=False)  # takes the module `torch`, and then the operands
    rounds: bool = False  # its result is rounded to `Real`, which `error` leaves out
    integers: bool = False  # it also serves an integer D

    def __call__(self, *operands: Node | float) -> Node:
        assert len(operands) == self.arity
        return Apply(self, tuple(operand if isinstance(operand, Node) else Constant(operand) for operand in operands))


@dataclass(frozen=True)
class Apply(Node):
    function: Function
    operands: tuple[Node, ...] = field()


@dataclass(frozen=True)
class Epilogue:
    d: Node  # what is stored

    @cached_property
    def nodes(self) -> list[Node]:
        """In an order that they can be computed in."""
        return list(dict.fromkeys(self.d.walk()))

    @property
    def tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(node.tensor for node in self.nodes if isinstance(node, Load)))

    @property
    def functions(self) -> list[Function]:
        return list(dict.fromkeys(node.function for node in self.nodes if isinstance(node, Apply)))


def primitive(**versions: Any) -> Callable[[Callable[..., Any]], Function]:
    """Makes a `Function` of its PyTorch version and its other fields."""
    return lambda body: Function(body.__name__, len(signature(body).parameters) - 1, pytorch=body, **versions)


@primitive(cuda="x + y", reference="x + y", error="dx + dy", rounds=True, integers=True)
def add(torch: Any, x: Any, y: Any) -> Any:
    return x + y


@primitive(cuda="x * y", reference="x * y", error="dx * fabs(y) + (fabs(x) + dx) * dy", rounds=True, integers=True)
def multiply(torch: Any, x: Any, y: Any) -> Any:
    return x * y

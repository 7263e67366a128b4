"""The nodes of an epilogue. Each stands for one number at each place in D, in the type that the kernel computes in."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from inspect import signature
from math import gcd
from typing import Any, Literal, NamedTuple

from gemmsmith.intrins.dtype import Type

Axis = Literal["member", "group", "m", "n"]  # of the batch, of the groups, A's rows, and the columns
Half = Literal["whole", "gate", "up"]  # with a gate, each column of D comes from two of B

MAX_TENSORS = 12  # besides D, and those that a workload's other fields bring
MAX_NUMBERS = 4
MOST_IN_A_RUN = 8  # neighbours in a row that a thread finishes together, if the epilogue goes by rows
TENSOR_SLOTS = tuple(f"tensor{index}" for index in range(MAX_TENSORS))
NUMBER_SLOTS = tuple(f"number{index}" for index in range(MAX_NUMBERS))


class Fold(NamedTuple):
    """From a row or column to an index: `i // divisor`, or `i % modulus`."""

    divisor: int = 1
    modulus: int = 0

    def extent(self, count: int) -> int:
        return self.modulus or -(-count // self.divisor)


UNFOLDED = Fold()


class Variation(NamedTuple):
    """What a node's value depends on."""

    by_row: bool = False
    shared_by: int = 0  # so many neighbouring columns have one value, or 0 if a whole row does
    needs_whole_row: bool = False  # it is known only when all of a row's tiles are done
    depth: int = 0


class Node:
    """Equal nodes are one node, and are computed once."""

    operands: tuple["Node", ...] = ()

    def __add__(self, other: "Node | float") -> "Node":
        return add(self, other)

    def __mul__(self, other: "Node | float") -> "Node":
        return multiply(self, other)

    @cached_property
    def variation(self) -> Variation:
        parts = [operand.variation for operand in self.operands]
        return Variation(
            by_row=any(part.by_row for part in parts),
            shared_by=gcd(*(part.shared_by for part in parts)),
            needs_whole_row=any(part.needs_whole_row for part in parts),
            depth=max((part.depth + 1 for part in parts), default=0),
        )


def in_order(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Each node that the roots need, once, after its operands. The operands of a node to `stop` at are left out."""
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in found:
            for operand in () if stop(node) else node.operands:
                visit(operand)
            found[node] = None

    for root in roots:
        visit(root)
    return list(found)


@dataclass(frozen=True)
class Accumulator(Node):
    """The sum over K."""

    half: Half = "whole"

    @cached_property
    def variation(self) -> Variation:
        return Variation(by_row=True, shared_by=1)


@dataclass(frozen=True)
class Constant(Node):
    value: float


@dataclass(frozen=True)
class Scalar(Node):
    """`alpha` or `beta`."""

    name: Literal["alpha", "beta"]


@dataclass(frozen=True)
class Number(Node):
    """A further number that each call gives."""

    name: str


@dataclass(frozen=True)
class Position(Node):
    """The row or the column, as a number."""

    axis: Literal["m", "n"]
    fold: Fold = UNFOLDED

    @cached_property
    def variation(self) -> Variation:
        return Variation(by_row=True) if self.axis == "m" else Variation(shared_by=self.fold.divisor)


@dataclass(frozen=True)
class Tensor:
    """An array of each call. One with a value for each of D's is laid out like D, and any other is dense."""

    name: str
    axes: tuple[Axis, ...]
    dtype: Type | Literal["out"] = "f32"  # "out" is the workload's `out_dtype`
    rows: Fold = UNFOLDED
    columns: Fold = UNFOLDED
    standard: bool = False  # `gemmsmith_args` has a field for it. If it is a vector, it runs along B's columns
    unless_zero: Scalar | None = None  # it is not read, and need not be given, when this is 0

    @property
    def is_matrix(self) -> bool:
        return "m" in self.axes and "n" in self.axes

    @property
    def like_d(self) -> bool:
        return self.is_matrix and self.rows == self.columns == UNFOLDED


D = Tensor("d", ("member", "m", "n"), "out", standard=True)


@dataclass(frozen=True)
class Load(Node):
    tensor: Tensor
    half: Half = "whole"

    @cached_property
    def variation(self) -> Variation:
        axes = self.tensor.axes
        return Variation(by_row="m" in axes, shared_by=self.tensor.columns.divisor if "n" in axes else 0)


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
    pytorch: Callable[..., Any] = field(compare=False, repr=False)  # takes the module `torch`, and then the operands
    rounds: bool = False  # its result is rounded to `Real`, which `error` leaves out
    integers: bool = False  # it also serves an integer D
    selects: bool = False  # its first operand picks one of the others, and the rest may be undefined
    positive: str = ""  # the operand that should be positive for it to be defined

    def __call__(self, *operands: Node | float) -> Node:
        assert len(operands) == self.arity
        nodes = tuple(operand if isinstance(operand, Node) else Constant(operand) for operand in operands)
        return Apply(self, nodes, sha256(repr(nodes).encode()).digest())


@dataclass(frozen=True)
class Apply(Node):
    function: Function
    operands: tuple[Node, ...] = field(compare=False, repr=False)
    digest: bytes = field()  # of the operands. Comparing those would visit a shared node once for each way to it


@dataclass(frozen=True)
class AcrossColumns(Node):
    """An operation on each block of `width` neighbouring columns, or with a width of 0 on each whole row."""

    operation: Literal["sum", "max", "rotate_half"]
    operands: tuple[Node] = field()
    width: int = 0

    @cached_property
    def variation(self) -> Variation:
        operand = self.operands[0].variation
        shared_by = 1 if self.operation == "rotate_half" else self.width
        return Variation(operand.by_row, shared_by, needs_whole_row=not self.width, depth=operand.depth + 1)

    def columns_of_a_result(self, n: int) -> int:
        """How many of a row's `n` columns share one."""
        return self.variation.shared_by or n


class Store(NamedTuple):
    tensor: Tensor
    value: Node


@dataclass(frozen=True)
class Epilogue:
    stores: tuple[Store, ...]  # in the order that a call returns them

    @classmethod
    def of(cls, d: Node) -> "Epilogue":
        return cls((Store(D, d),))

    @property
    def d(self) -> Store:
        return next(store for store in self.stores if store.tensor.standard)

    @cached_property
    def nodes(self) -> list[Node]:
        """In an order that they can be computed in."""
        return in_order(store.value for store in self.stores)

    @cached_property
    def inputs(self) -> list[Tensor]:
        return list(dict.fromkeys(node.tensor for node in self.nodes if isinstance(node, Load)))

    @cached_property
    def tensor_slots(self) -> dict[Tensor, str]:
        """What kernels and manifests call each array that is not a standard one. Its own name reaches no source."""
        tensors = [*self.inputs, *(store.tensor for store in self.stores)]
        return dict(zip((tensor for tensor in tensors if not tensor.standard), TENSOR_SLOTS, strict=False))

    @cached_property
    def number_slots(self) -> dict[str, str]:
        return dict(zip((node.name for node in self.nodes if isinstance(node, Number)), NUMBER_SLOTS, strict=False))

    @property
    def functions(self) -> list[Function]:
        return list(dict.fromkeys(node.function for node in self.nodes if isinstance(node, Apply)))

    @cached_property
    def across_columns(self) -> list[AcrossColumns]:
        return [node for node in self.nodes if isinstance(node, AcrossColumns)]

    @cached_property
    def row_reductions(self) -> list[AcrossColumns]:
        return [node for node in self.across_columns if not node.width]

    @cached_property
    def row_stores(self) -> list[Store]:
        return [store for store in self.stores if "n" not in store.tensor.axes]

    @cached_property
    def widest_block(self) -> int:
        """A tile's width must be a multiple of this."""
        return max([1, *(node.width for node in self.across_columns)])

    @cached_property
    def by_rows(self) -> bool:
        """Whether threads should take runs of a row. Else each finishes the sums that it holds, one by one."""
        reads_matrices = any(tensor.is_matrix for tensor in self.tensor_slots)
        return reads_matrices or bool(self.across_columns) or [store.tensor for store in self.stores] != [D]

    @cached_property
    def positive_inputs(self) -> set[Tensor]:
        """Those that reach a root, a logarithm or a divisor."""
        applied = (node for node in self.nodes if isinstance(node, Apply) and node.function.positive)
        reaching = in_order(node.operands["xyz".index(node.function.positive)] for node in applied)
        return {node.tensor for node in reaching if isinstance(node, Load)}


def primitive(**versions: Any) -> Callable[[Callable[..., Any]], Function]:
    """Makes a `Function` of its PyTorch version and its other fields."""
    return lambda body: Function(body.__name__, len(signature(body).parameters) - 1, pytorch=body, **versions)


@primitive(cuda="sum_of(x, y)", reference="x + y", error="dx + dy", rounds=True, integers=True)
def add(torch: Any, x: Any, y: Any) -> Any:
    return x + y


@primitive(cuda="x * y", reference="x * y", error="dx * fabs(y) + (fabs(x) + dx) * dy", rounds=True, integers=True)
def multiply(torch: Any, x: Any, y: Any) -> Any:
    return x * y

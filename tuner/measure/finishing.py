"""From the reference's product to what each output should be: the host's side of `kernels/comparison.cu`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.tuner.epilogue.graph import Epilogue, Tensor
from gemmsmith.tuner.measure.harness import ABSENT, Buffer, DeviceMatrix, Harness
from gemmsmith.tuner.workload.fields import Workload

_GATES = ("none", "halves", "interleaved")
_OPERATIONS = ("sum", "max", "rotate_half")
_TRUTH_BYTES = 16


def folds_scales(w: Workload) -> bool:
    """Whether the reference scales A itself, and not the product."""
    return w.scale == "block" or w.a_from != "none"


def along_axes(matrix: DeviceMatrix, tensor: Tensor, w: Workload) -> DeviceMatrix:
    """As a matrix for each member of the batch, or each group, with a stride of 0 along any axis that it lacks."""
    by_row, by_column = "m" in tensor.axes, "n" in tensor.axes
    stacked = (w.groups > 1 and "group" in tensor.axes) or (w.batch > 1 and "member" in tensor.axes)
    return matrix.along((stacked, by_row, by_column))


@dataclass(frozen=True)
class Finishing:
    """A product, and what makes outputs of it: the struct of that name, but for `beta`."""

    workload: Workload
    epilogue: Epilogue
    product: Buffer
    rows: int
    alpha: float = 1
    tensors: Mapping[Tensor, DeviceMatrix] = field(default_factory=dict)  # the epilogue's inputs
    numbers: Sequence[float] = ()
    sum_error: float = 0
    folding_error: float = 0
    errors: Buffer | None = None
    groups: Buffer | None = None
    tokens: Buffer | None = None
    written: bool = False  # a user's epilogue has a part in it
    across: Sequence[Buffer] = ()  # the results of each function across columns

    @property
    def d(self) -> DeviceMatrix:
        """Its shape, and the type that decides the arithmetic."""
        return replace(DeviceMatrix.of(self.workload.operand("d")), dtype=self.workload.out_dtype).with_rows(self.rows)

    def ready(self, harness: Harness) -> "Finishing":
        """With the functions across columns evaluated."""
        w, nodes = self.workload, self.epilogue.across_columns
        shapes = [(w.batch, self.rows, w.n // node.columns_of_a_result(w.n)) for node in nodes]
        ready = replace(self, across=[Buffer(harness, _TRUTH_BYTES * prod(shape)) for shape in shapes])
        for index, shape in enumerate(shapes):
            results = DeviceMatrix("f64", shape, (shape[1] * shape[2], shape[2], 1))
            harness.evaluating("across_columns", self.epilogue, results, *ready.d.words, *ready.words(0), index)
        return ready

    def words(self, beta: float) -> tuple[float, ...]:
        """Those after `d`."""
        w = self.workload
        a, b = DTYPES[w.a_dtype], DTYPES[w.b_dtype]
        sums = replace(
            ABSENT, dtype=("s32" if a.signed or b.signed else "u32") if a.integer and not folds_scales(w) else "f64"
        )
        tensors = [*map(self.tensors.__getitem__, self.epilogue.inputs), ABSENT]
        across = [
            (_OPERATIONS.index(node.operation), node.width or w.n, node.columns_of_a_result(w.n), results.address)
            for node, results in zip(self.epilogue.across_columns, self.across, strict=True)
        ]
        return (
            *sums.words,
            *(buffer.address if buffer else 0 for buffer in (self.product, self.errors, self.groups, self.tokens)),
            _GATES.index(w.gate),
            *map(float, (self.alpha, beta, self.sum_error, self.folding_error)),
            self.written,
            *(word for matrix in tensors for word in matrix.words),
            *map(float, (*self.numbers, 0)),
            *(word for words in (*across, (0, 0, 0, 0)) for word in words),
        )

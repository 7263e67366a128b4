"""What a call should give, in f64, by cuBLAS and the files in `kernels/`. It shares no arithmetic with the GEMMs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import sqrt
from typing import NamedTuple

import numpy as np

from gemmsmith.intrins.dtype import DTYPES, FP8_TYPES
from gemmsmith.tuner.epilogue.graph import Accumulator, Epilogue, Tensor
from gemmsmith.tuner.measure.harness import ABSENT, Buffer, DeviceMatrix, Harness
from gemmsmith.tuner.measure.inputs import Inputs
from gemmsmith.tuner.workload.fields import SCALE_BLOCK, Workload
from gemmsmith.tuner.workload.operand import ceil_div
from gemmsmith.tuner.workload.routing import Indices, group_sizes

_GATES = ("none", "halves", "interleaved")
_LIMITS = {"e4m3": 448.0, "e5m2": 57344.0, "s8": 127.0}
_UNROUNDED = replace(ABSENT, dtype="f64")


def _folds_scales(w: Workload) -> bool:
    """Whether the reference scales A itself, and not the product."""
    return w.scale == "block" or w.a_from != "none"


def sum_error(w: Workload) -> float:
    """What rounding may cost a sum of K products of unit normals: several times what it does, and no more.

    It tells f32 from tf32, and promoted FP8 sums from short ones. Dropped terms are the exact case's to find.
    """
    a, k = DTYPES[w.a_dtype], w.k + 16
    if a.integer:
        return 2.0**-40 * k if _folds_scales(w) else 0  # the reference's own
    unit = 2.0**-53 if w.a_dtype == "f64" else 2.0**-24
    if w.accumulate == "fast" and w.a_dtype in ("f16", *FP8_TYPES) and not w.weights_only:
        unit = 2.0**-11 if w.a_dtype == "f16" else 2.0**-14
    truncation = 0 if w.a_dtype in ("f32", "f64") or unit == 2.0**-11 else sqrt(k) / 2  # biased, so it adds up
    error = unit * k * (8 + truncation)
    if w.a_dtype == "tf32":  # the factors themselves are rounded
        error += 2.0**-a.mantissa * 8 * sqrt(k)
    if a.bits == 8:  # within each promoted batch
        error += 2.0**-13 * 48 * sqrt(k)
    return error * (3 if w.group_size or _folds_scales(w) else 1)  # scaled factors are larger


class Scaling(NamedTuple):
    """The members of `Expansion` that turn a matrix's elements into values."""

    scales: DeviceMatrix = ABSENT
    zeros: DeviceMatrix = ABSENT
    real: DeviceMatrix = _UNROUNDED
    rows: int = 1
    columns: int = 1
    groups: Buffer | None = None


@dataclass(frozen=True)
class Finishing:
    """A product, and what makes outputs of it: the struct of that name, but for `d`, `alpha` and `beta`."""

    workload: Workload
    epilogue: Epilogue
    product: Buffer
    tensors: Mapping[str, DeviceMatrix] = field(default_factory=dict)  # the epilogue's, by name
    sum_error: float = 0
    folding_error: float = 0
    errors: Buffer | None = None
    groups: Buffer | None = None
    tokens: Buffer | None = None

    def words(self, alpha: float, beta: float) -> tuple[float, ...]:
        w = self.workload
        a, b = DTYPES[w.a_dtype], DTYPES[w.b_dtype]
        sums = replace(
            ABSENT, dtype=("s32" if a.signed or b.signed else "u32") if a.integer and not _folds_scales(w) else "f64"
        )
        tensors = [(self.tensors[tensor.name], tensor.like_d) for tensor in self.epilogue.tensors] + [(ABSENT, False)]
        return (
            *sums.words,
            *(buffer.address if buffer else 0 for buffer in (self.product, self.errors, self.groups, self.tokens)),
            _GATES.index(w.gate),
            *map(float, (alpha, beta, self.sum_error, self.folding_error)),
            *(word for matrix, like_d in tensors for word in (*matrix.words, like_d)),
        )


def _along_axes(matrix: DeviceMatrix, tensor: Tensor, w: Workload) -> DeviceMatrix:
    """As a matrix for each member of the batch, or each group, with a stride of 0 along any axis that it lacks."""
    if tensor.like_d:
        return matrix
    by_row, by_column = "m" in tensor.axes, "n" in tensor.axes
    stacked = ("group" if w.groups > 1 else "member") in tensor.axes
    return replace(matrix, strides=(stacked * (w.m if by_row else w.b_columns if by_column else 1), by_row, by_column))


class Reference:
    def __init__(self, harness: Harness, inputs: Inputs, alpha: float, *, exact: bool) -> None:
        self._harness, self._inputs, self._exact = harness, inputs, exact
        w, indices = inputs.workload, inputs.indices
        self._sizes = None if indices is None else group_sizes(w, indices)
        self._groups = None if self._sizes is None else self._indices(np.repeat(np.arange(w.groups), self._sizes))
        self._rows = w.m if self._sizes is None else int(self._sizes.sum())  # of each GEMM
        self.written_rows = w.m if w.top_k else self._rows
        self._alpha = 1 if w.top_k else alpha
        if w.top_k and indices is not None:
            self._finishing = self._layer(indices.ravel(), alpha)
        else:
            self._finishing = self._gemm(w, self._a(w.m), "b")
        self.epilogue = self._finishing.epilogue

    def words(self, beta: float) -> tuple[float, ...]:
        return self._finishing.words(self._alpha, beta)

    def _gemm(self, w: Workload, a: Buffer, weights: str, tokens: Buffer | None = None) -> Finishing:
        """`weights` is the name of its B."""
        names = {"bias": "down_bias", "b_scale": "down_scale"} if weights == "down" else {}
        tensors = {
            tensor.name: _along_axes(self._inputs[names.get(tensor.name, tensor.name)], tensor, w)
            for tensor in w.epilogue_graph.tensors
        }
        shrinking = 1 if "b_scale" in tensors else self._inputs.shrinking(weights)  # else that scale shrinks it later
        return Finishing(
            w,
            w.epilogue_graph,
            self._product(w, a, weights),
            tensors | ({"a_scale": ABSENT} if _folds_scales(w) else {}),
            sum_error=0 if self._exact else sum_error(w) * shrinking,
            folding_error=0 if self._exact else 2.0**-23,
            groups=self._groups,
            tokens=tokens,
        )

    def _layer(self, ids: Indices, alpha: float) -> Finishing:
        """Nothing is rounded on the way. What rounding may cost is carried along instead."""
        inputs, w = self._inputs, self._inputs.workload
        valid = np.flatnonzero((ids >= 0) & (ids < w.groups))
        pairs, rows = valid[np.argsort(ids[valid], kind="stable")], np.full(len(ids), -1)
        rows[pairs] = np.arange(len(pairs))

        tokens = self._indices(pairs // (w.top_k or 1))
        quantising = 0 if w.a_from == "none" else 2.0 ** -(DTYPES[w.a_dtype].mantissa + 1)
        up = self._gemm(w.up, self._a(len(pairs), tokens), "b", tokens)
        hidden, squares = self._settle(up, alpha, quantising=quantising)
        down = self._gemm(w.down, hidden, "down")
        results = self._settle(down, 1, self._product(w.down, squares, "down", squared=True))

        sums, errors = self._doubles(w.m * w.k), self._doubles(w.m * w.k)
        assert self._groups
        buffers = (self._indices(rows), self._groups, *results, sums, errors)
        words = (*inputs["weights"].words, *(buffer.address for buffer in buffers))
        self._harness.over("mix_experts", DeviceMatrix.of(w.operand("d")), *words)
        return Finishing(w.down, Epilogue(Accumulator()), sums, errors=errors)

    def _settle(
        self, finishing: Finishing, alpha: float, inherited: Buffer | None = None, quantising: float = 0
    ) -> tuple[Buffer, Buffer]:
        d = DeviceMatrix.of(finishing.workload.operand("d")).with_rows(self._rows)
        values, squares = self._doubles(self._rows * d.shape[2]), self._doubles(self._rows * d.shape[2])
        words = (
            *finishing.words(alpha, 0),
            *finishing.tensors.get("b_scale", ABSENT).words,
            inherited.address if inherited else 0,
            float(quantising),
            values.address,
            squares.address,
        )
        self._harness.settle(finishing.epilogue, d, *words)
        return values, squares

    def _a(self, rows: int, tokens: Buffer | None = None) -> Buffer:
        inputs, w = self._inputs, self._inputs.workload
        scaling = Scaling(inputs["a_scale"], columns=SCALE_BLOCK) if w.scale == "block" else Scaling()
        dense = self._doubles(w.batch * rows * w.k)
        self._expand(inputs["a"].with_rows(rows), scaling, dense, tokens)
        if w.a_from != "none":
            segment = SCALE_BLOCK if w.scale == "block" else w.k
            largest, to = (
                self._doubles(rows * ceil_div(w.k, segment)),
                DeviceMatrix(w.a_dtype, (1, rows, w.k), (0, w.k, 1)),
            )
            self._harness.set_bytes(largest.address, 0, largest.size)
            for measuring in (True, False):
                words = (segment, measuring, _LIMITS[w.a_dtype], dense.address, largest.address)
                self._harness.over("quantise", to, *inputs["a_scale"].words, *words)
        return dense

    def _scaling(self, w: Workload, name: str) -> Scaling:
        """Of the weights of that name."""
        inputs = self._inputs
        if w.group_size:
            groups = None if inputs.order is None else self._indices(np.argsort(inputs.order) // w.group_size)
            real = replace(ABSENT, dtype=w.a_dtype)
            return Scaling(inputs[f"{name}_scales"], inputs[f"{name}_zeros"], real, w.group_size, groups=groups)
        return (
            Scaling(inputs[f"{name}_scale"], rows=SCALE_BLOCK, columns=SCALE_BLOCK) if w.scale == "block" else Scaling()
        )

    def _product(self, w: Workload, a: Buffer, name: str, *, squared: bool = False) -> Buffer:
        """With the weights of that name. Groups are widened one at a time, since all may not fit."""
        n, k, b, scaling = w.b_columns, w.k, self._inputs[name], self._scaling(w, name)
        product, wide = self._doubles(w.batch * self._rows * n), self._doubles(w.batch * k * n)
        top = 0
        for group, rows in enumerate([w.m] if self._sizes is None else self._sizes.tolist()):
            if not rows:
                continue
            if self._sizes is None:
                self._expand(b, scaling, wide, transposed=True)
            else:
                own = scaling._replace(scales=scaling.scales.member(group), zeros=scaling.zeros.member(group))
                self._expand(b.member(group), own, wide, squared=squared, transposed=True)
            addresses = product.address + 8 * top * n, a.address + 8 * top * k, wide.address
            self._harness.multiply(*addresses, w.batch, rows, n, k)
            top += rows
        return product

    def _expand(
        self,
        matrix: DeviceMatrix,
        scaling: Scaling,
        dense: Buffer,
        rows: Buffer | None = None,
        *,
        squared: bool = False,
        transposed: bool = False,
    ) -> None:
        indices = (array.address if array else 0 for array in (rows, scaling.groups))
        matrices = (*scaling.scales.words, *scaling.zeros.words, *scaling.real.words)
        words = (scaling.rows, scaling.columns, *indices, squared, transposed, dense.address)
        self._harness.over("expand", matrix, *matrices, *words)

    def _doubles(self, count: int) -> Buffer:
        return Buffer(self._harness, 8 * count)

    def _indices(self, values: Indices) -> Buffer:
        buffer = Buffer(self._harness, values.nbytes)
        self._harness.upload(buffer.address, values)
        return buffer

"""What a call should give, in f64, by `kernels/reference.cu` and cuBLAS. It shares nothing with the kernels."""

from dataclasses import dataclass, replace
from math import sqrt

import numpy as np

from gemmsmith.intrins.dtype import DTYPES, FP8_TYPES
from gemmsmith.tuner.measure.harness import ABSENT, Buffer, Harness, Matrix
from gemmsmith.tuner.measure.inputs import Inputs
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.routing import Indices, group_sizes

_ACTIVATIONS = ("none", "relu", "gelu", "gelu_tanh", "silu", "swiglu_oai")
_GATES = ("none", "halves", "interleaved")


def sum_error(w: Workload) -> float:
    """What rounding may cost a sum of K products of unit normals: several times what it does, and no more.

    It tells f32 from tf32, and promoted FP8 sums from short ones. Dropped terms are the exact case's to find.
    """
    a, k = DTYPES[w.a_dtype], w.k + 16
    if a.integer:
        return 0
    unit = 2.0**-53 if w.a_dtype == "f64" else 2.0**-24
    if w.accumulate == "fast" and w.a_dtype in ("f16", *FP8_TYPES) and not w.group_size:
        unit = 2.0**-11 if w.a_dtype == "f16" else 2.0**-14
    truncation = 0 if w.a_dtype in ("f32", "f64") or unit == 2.0**-11 else sqrt(k) / 2  # biased, so it adds up
    error = unit * k * (8 + truncation)
    if w.a_dtype == "tf32" or w.group_size:  # the factors themselves are rounded
        error += 2.0**-a.mantissa * 8 * sqrt(k)
    if a.bits == 8:  # within each promoted batch
        error += 2.0**-13 * 48 * sqrt(k)
    return error * (3 if w.group_size else 1)


@dataclass(frozen=True)
class Finishing:
    """A product, and what makes outputs of it: the struct of that name, but for `d`, `alpha` and `beta`."""

    workload: Workload
    product: Buffer
    sum_error: float = 0
    epsilon: float = 0
    c: Matrix = ABSENT
    bias: Matrix = ABSENT
    a_scale: Matrix = ABSENT
    b_scale: Matrix = ABSENT
    errors: Buffer | None = None
    groups: Buffer | None = None

    def words(self, alpha: float, beta: float) -> tuple[float, ...]:
        w = self.workload
        a, b = DTYPES[w.a_dtype], DTYPES[w.b_dtype]
        sums = replace(ABSENT, dtype=("s32" if a.signed or b.signed else "u32") if a.integer else "f64")
        return (
            *(word for each in (sums, self.c, self.bias, self.a_scale, self.b_scale) for word in each.words),
            *(each.address if each else 0 for each in (self.product, self.errors, self.groups)),
            _ACTIVATIONS.index(w.activation),
            _GATES.index(w.gate),
            *map(float, (alpha, beta, self.sum_error, self.epsilon)),
        )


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
            self._finishing = self._first_gemm(w, self._expand(inputs["a"]))

    def words(self, beta: float) -> tuple[float, ...]:
        return self._finishing.words(self._alpha, beta)

    def _first_gemm(self, w: Workload, a: Buffer) -> Finishing:
        inputs, by_row = self._inputs, int(w.scale == "row")
        product = self._product(w, a, inputs["b"], inputs["scales"], inputs["zeros"])
        return Finishing(
            w,
            product,
            sum_error=0 if self._exact else sum_error(w) * inputs.magnitude("b"),
            epsilon=0 if self._exact else 2.0**-53 if w.out_dtype == "f64" else 2.0**-24,
            c=inputs["c"],
            bias=replace(inputs["bias"], strides=(w.b_columns * (w.groups > 1), 0, 1)),
            a_scale=replace(inputs["a_scale"], strides=(w.m * by_row, by_row, 0)),
            b_scale=replace(inputs["b_scale"], strides=(w.b_columns * by_row, 0, by_row)),
            groups=self._groups,
        )

    def _layer(self, ids: Indices, alpha: float) -> Finishing:
        """Nothing is rounded on the way. What rounding may cost is carried along instead."""
        inputs, w = self._inputs, self._inputs.workload
        valid = np.flatnonzero((ids >= 0) & (ids < w.groups))
        pairs, rows = valid[np.argsort(ids[valid], kind="stable")], np.full(len(ids), -1)
        rows[pairs] = np.arange(len(pairs))

        a = self._expand(inputs["a"].with_rows(len(pairs)), rows=self._indices(pairs // (w.top_k or 1)))
        hidden, squares = self._settle(self._first_gemm(w.up, a), alpha)
        down = Finishing(
            w.down,
            self._product(w.down, hidden, inputs["down"]),
            sum_error=sum_error(w.down) * inputs.magnitude("down"),
            epsilon=2.0**-24,
            bias=replace(inputs["down_bias"], strides=(w.k, 0, 1)),
            groups=self._groups,
        )
        results = self._settle(down, 1, self._product(w.down, squares, inputs["down"], squared=True))

        sums, errors = self._doubles(w.m * w.k), self._doubles(w.m * w.k)
        assert self._groups
        buffers = (self._indices(rows), self._groups, *results, sums, errors)
        words = (*inputs["weights"].words, *(each.address for each in buffers))
        self._harness.over("mix_experts", Matrix.of(w.operand("d")), *words)
        return Finishing(w.down, sums, errors=errors)

    def _settle(self, finishing: Finishing, alpha: float, inherited: Buffer | None = None) -> tuple[Buffer, Buffer]:
        d = Matrix.of(finishing.workload.operand("d")).with_rows(self._rows)
        values, squares = self._doubles(self._rows * d.shape[2]), self._doubles(self._rows * d.shape[2])
        words = (*finishing.words(alpha, 0), inherited.address if inherited else 0, values.address, squares.address)
        self._harness.over("settle", d, *words)
        return values, squares

    def _product(self, w: Workload, a: Buffer, *b: Matrix, squared: bool = False) -> Buffer:
        """`b` is the matrix, and any scales and zeros. Groups are widened one at a time, since all may not fit."""
        n, k = w.b_columns, w.k
        product = self._doubles(w.batch * self._rows * n)
        if self._sizes is None:
            self._harness.multiply(product.address, a.address, (wide := self._expand(*b)).address, w.batch, w.m, n, k)
            return product
        top, wide = 0, self._doubles(k * n)
        for group, rows in enumerate(self._sizes.tolist()):
            if rows:
                self._expand(*(each.member(group) for each in b), squared=squared, into=wide)
                addresses = product.address + 8 * top * n, a.address + 8 * top * k, wide.address
                self._harness.multiply(*addresses, 1, rows, n, k)
                top += rows
        return product

    def _expand(
        self,
        matrix: Matrix,
        scales: Matrix = ABSENT,
        zeros: Matrix = ABSENT,
        *,
        rows: Buffer | None = None,
        squared: bool = False,
        into: Buffer | None = None,
    ) -> Buffer:
        dense = into or self._doubles(matrix.shape[0] * matrix.shape[1] * matrix.shape[2])
        group_size = self._inputs.workload.group_size or 1
        words = (*scales.words, *zeros.words, group_size, rows.address if rows else 0, squared, dense.address)
        self._harness.over("expand", matrix, *words)
        return dense

    def _doubles(self, count: int) -> Buffer:
        return Buffer(self._harness, 8 * count)

    def _indices(self, values: Indices) -> Buffer:
        buffer = Buffer(self._harness, values.nbytes)
        self._harness.upload(buffer.address, values)
        return buffer

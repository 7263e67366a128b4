"""What a call should give, in f64, by cuBLAS and the files in `kernels/`. It shares no arithmetic with the GEMMs."""

from collections.abc import Callable
from dataclasses import replace
from math import sqrt
from typing import NamedTuple

import numpy as np

from gemmsmith.intrins.dtype import DTYPES, FP8_TYPES
from gemmsmith.tuner.epilogue.graph import Accumulator, Epilogue
from gemmsmith.tuner.measure.finishing import Finishing, along_axes, folds_scales
from gemmsmith.tuner.measure.harness import ABSENT, Buffer, DeviceMatrix, Harness
from gemmsmith.tuner.measure.inputs import Inputs
from gemmsmith.tuner.workload.fields import SCALE_BLOCK, Workload
from gemmsmith.tuner.workload.operand import ceil_div
from gemmsmith.tuner.workload.routing import Indices, group_sizes

_LIMITS = {"e4m3": 448.0, "e5m2": 57344.0, "s8": 127.0}
_UNROUNDED = replace(ABSENT, dtype="f64")


def sum_error(w: Workload) -> float:
    """What rounding may cost a sum of K products of unit normals: several times what it does, and no more.

    It tells f32 from tf32, and promoted FP8 sums from short ones. Dropped terms are the exact case's to find.
    """
    a, k = DTYPES[w.a_dtype], w.k + 16
    if a.integer:
        return 2.0**-40 * k if folds_scales(w) else 0  # the reference's own
    unit = 2.0**-53 if w.a_dtype == "f64" else 2.0**-24
    if w.accumulate == "fast" and w.a_dtype in ("f16", *FP8_TYPES) and not w.weights_only:
        unit = 2.0**-11 if w.a_dtype == "f16" else 2.0**-14
    truncation = 0 if w.a_dtype in ("f32", "f64") or unit == 2.0**-11 else sqrt(k) / 2  # biased, so it adds up
    error = unit * k * (8 + truncation)
    if w.a_dtype == "tf32":  # the factors themselves are rounded
        error += 2.0**-a.mantissa * 8 * sqrt(k)
    if a.bits == 8:  # within each promoted batch
        error += 2.0**-13 * 48 * sqrt(k)
    return error * (3 if w.group_size or folds_scales(w) else 1)  # scaled factors are larger


class Scaling(NamedTuple):
    """The members of `Expansion` that turn a matrix's elements into values."""

    scales: DeviceMatrix = ABSENT
    zeros: DeviceMatrix = ABSENT
    real: DeviceMatrix = _UNROUNDED
    rows: int = 1
    columns: int = 1
    groups: Buffer | None = None
    window: int = 0


class Reference:
    def __init__(
        self,
        harness: Harness,
        inputs: Inputs,
        alpha: float,
        cached: Callable[[Callable[[], Buffer]], Buffer],
        *,
        exact: bool,
    ) -> None:
        """`cached` gives a product that it has kept, or calls its argument to make one."""
        self._harness, self._inputs, self._exact = harness, inputs, exact
        w, indices = inputs.workload, inputs.indices
        self._sizes = None if indices is None else group_sizes(w, indices)
        self._groups = None if self._sizes is None else self._indices(np.repeat(np.arange(w.groups), self._sizes))
        self._rows = w.m if self._sizes is None else int(self._sizes.sum())  # of each GEMM
        if w.top_k and indices is not None:
            self.finishing = self._layer(indices.ravel(), alpha)
        else:
            self.finishing = self._gemm(w, cached(lambda: self._product(w, self._a(w.m), "b")), "b", alpha)

    def _gemm(
        self, w: Workload, product: Buffer, weights: str, alpha: float, tokens: Buffer | None = None
    ) -> Finishing:
        """`weights` is the name of its B."""
        epilogue, inputs = w.epilogue_graph, self._inputs
        renamed = {"bias": "down_bias", "b_scale": "down_scale"} if weights == "down" else {}
        names = {tensor: renamed.get(tensor.name, tensor.name) for tensor in epilogue.inputs} | epilogue.tensor_slots
        tensors = {
            tensor: ABSENT
            if names[tensor] == "a_scale" and folds_scales(w)
            else along_axes(inputs[names[tensor]], tensor, w)
            for tensor in epilogue.inputs
        }
        scaled_later = w.scale in ("tensor", "row")
        shrinking = 1 if scaled_later else inputs.shrinking(weights)
        return Finishing(
            w,
            epilogue,
            product,
            self._rows,
            alpha,
            tensors,
            [inputs.numbers[slot] for slot in epilogue.number_slots.values()],
            sum_error=0 if self._exact else sum_error(w) * shrinking,
            folding_error=0 if self._exact else 2.0**-23,
            groups=self._groups,
            tokens=tokens,
            written=bool(w.epilogue),
        ).ready(self._harness)

    def _layer(self, ids: Indices, alpha: float) -> Finishing:
        """Nothing is rounded on the way. What rounding may cost is carried along instead."""
        inputs, w = self._inputs, self._inputs.workload
        valid = np.flatnonzero((ids >= 0) & (ids < w.groups))
        pairs, rows = valid[np.argsort(ids[valid], kind="stable")], np.full(len(ids), -1)
        rows[pairs] = np.arange(len(pairs))

        tokens = self._indices(pairs // (w.top_k or 1))
        quantising = 0 if w.a_from == "none" else 2.0 ** -(DTYPES[w.a_dtype].mantissa + 1)
        up = self._gemm(w.up, self._product(w.up, self._a(len(pairs), tokens), "b"), "b", alpha, tokens)
        hidden, squares = self._settle(up, quantising=quantising)
        down = self._gemm(w.down, self._product(w.down, hidden, "down"), "down", 1)
        results = self._settle(down, self._product(w.down, squares, "down", squared=True))

        sums, errors = self._doubles(w.m * w.k), self._doubles(w.m * w.k)
        assert self._groups
        buffers = (self._indices(rows), self._groups, *results, sums, errors)
        words = (*inputs["weights"].words, *(buffer.address for buffer in buffers))
        self._harness.over("mix_experts", DeviceMatrix.of(w.operand("d")), *words)
        return Finishing(w.down, Epilogue.of(Accumulator()), sums, w.m, errors=errors, written=bool(w.epilogue))

    def _settle(
        self, finishing: Finishing, inherited: Buffer | None = None, quantising: float = 0
    ) -> tuple[Buffer, Buffer]:
        d = finishing.d
        gains = (matrix for tensor, matrix in finishing.tensors.items() if tensor.standard and tensor.name == "b_scale")
        values, squares = self._doubles(self._rows * d.shape[2]), self._doubles(self._rows * d.shape[2])
        words = (
            *finishing.words(0),
            *next(gains, ABSENT).words,
            inherited.address if inherited else 0,
            float(quantising),
            values.address,
            squares.address,
        )
        self._harness.evaluating("settle", finishing.epilogue, d, *words)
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
        if w.group_size and w.w4a8:  # which rounds no weight, but for MXFP4's that are far below their neighbours
            window = 128 // w.group_size if w.scale_dtype else 0
            return Scaling(inputs[f"{name}_scales"], inputs[f"{name}_zeros"], rows=w.group_size, window=window)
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
        words = (scaling.rows, scaling.columns, *indices, scaling.window, squared, transposed, dense.address)
        self._harness.over("expand", matrix, *matrices, *words)

    def _doubles(self, count: int) -> Buffer:
        return Buffer(self._harness, 8 * count)

    def _indices(self, values: Indices) -> Buffer:
        buffer = Buffer(self._harness, values.nbytes)
        self._harness.upload(buffer.address, values)
        return buffer

"""Weights in the form that `Function.pack` takes: quantised, read from a checkpoint, or pruned. NumPy in and out."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.runtime.packed_integers import values_and_zeros
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.operand import ceil_div
from gemmsmith.tuner.workload.rules import GROUP_SIZES

Array = NDArray[Any]

_FLOATS: dict[str, Any] = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}


@dataclass(frozen=True, eq=False)
class Quantised:
    """B = (q - zeros) * scales, where a row of `scales` and `zeros` serves a group of rows of `q`.

    A group's rows are consecutive, or else consecutive in `order`.
    """

    q: Array
    scales: Array
    zeros: Array | None
    workload: dict[str, Any]  # the fields of the workload that takes these, all but m
    order: NDArray[np.int32] | None = None  # of act-order: the rows of `q`, sorted by group

    def dequantise(self) -> NDArray[np.float32]:
        """The [k, n] matrix that the integers stand for."""
        group = np.arange(len(self.q)) // self.workload["group_size"]
        if self.order is not None:
            group = group[np.argsort(self.order)]
        values = self.q.astype(np.float32)
        if self.zeros is not None:
            values -= self.zeros.astype(np.float32)[group]
        values *= self.scales.astype(np.float32)[group]
        return values


def quantise(
    matrix: ArrayLike, *, a_dtype: str = "f16", b_dtype: str = "s4", group_size: int = 128, zero_point: bool = False
) -> Quantised:
    """Rounds a [k, n] matrix to the nearest step, with the finest steps that cover each group."""
    given = _matrix("matrix", matrix)
    w = _workload(given, a_dtype, b_dtype, group_size, zero_point)
    values, integers = _floats("matrix", given, w.a_dtype), DTYPES[w.b_dtype]
    assert w.group_size
    starts, group = np.arange(0, w.k, w.group_size), np.arange(w.k) // w.group_size
    low = np.minimum.reduceat(values, starts).astype(np.float64).clip(max=0)
    high = np.maximum.reduceat(values, starts).astype(np.float64).clip(min=0)

    if w.zero_point:
        least = (high - low) / (integers.highest - integers.lowest)
    elif integers.signed:
        least = np.maximum(high / integers.highest, low / integers.lowest)
    elif low.any():
        raise InvalidInput("zero_point", f"is needed for negative values in {w.b_dtype}; or use s{integers.bits}")
    else:
        least = high / integers.highest
    scales = _rounded_up(np.where(least > 0, least, 1), _FLOATS[w.a_dtype])

    steps = scales.astype(np.float32)
    zeros = integers.lowest + np.rint(-low / steps) if w.zero_point else np.zeros_like(low)
    q = np.rint(values / steps[group]) + zeros.astype(np.float32)[group]
    q = q.clip(integers.lowest, integers.highest).astype(np.int8 if integers.signed else np.uint8)
    return _quantised(w, q, scales, zeros)


def unpack_gptq(
    qweight: ArrayLike,
    qzeros: ArrayLike,
    scales: ArrayLike,
    g_idx: ArrayLike | None,
    *,
    bits: int,
    group_size: int,
    checkpoint_format: Literal["gptq", "gptq_v2"],
    a_dtype: str = "f16",
) -> Quantised:
    """Reads one layer of a GPTQ checkpoint.

    `g_idx` and `checkpoint_format` have no defaults, since no tensor's shape would betray a wrong guess at either.
    """
    if bits not in (4, 8):
        raise InvalidInput("bits", f"{bits} is not supported; kernels take 4 or 8")
    if checkpoint_format not in ("gptq", "gptq_v2"):
        raise InvalidInput("checkpoint_format", f"should be gptq or gptq_v2, not {checkpoint_format!r}")
    q, zeros = values_and_zeros(np, checkpoint_format, bits, _words("qweight", qweight), _words("qzeros", qzeros))
    return _from_checkpoint(q, zeros, scales, g_idx, bits, group_size, a_dtype)


def unpack_awq(
    qweight: ArrayLike,
    qzeros: ArrayLike,
    scales: ArrayLike,
    *,
    group_size: int,
    a_dtype: str = "f16",
    g_idx: ArrayLike | None = None,
) -> Quantised:
    """Reads one layer of a 4-bit AWQ checkpoint whose `version` is GEMM. `g_idx` vouches for a short last group."""
    q, zeros = values_and_zeros(np, "awq", 4, _words("qweight", qweight), _words("qzeros", qzeros))
    return _from_checkpoint(q, zeros, scales, g_idx, 4, group_size, a_dtype)


def prune(matrix: ArrayLike, *, sparse: Literal["a", "b"] = "b", pairs: bool = False) -> Array:
    """Keeps the 2 largest of every 4 values along K, of B [k, n] or A [m, k]. 4-bit types need 2 of every 4 `pairs`."""
    if sparse not in ("a", "b"):
        raise InvalidInput("sparse", f"should be a or b, not {sparse!r}")
    pruned = _matrix("matrix", matrix).copy(order="K")
    along_k = pruned if sparse == "a" else pruned.T
    (lines, k), width = along_k.shape, 2 if pairs else 1
    sizes = np.pad(np.abs(along_k.astype(np.float64)), ((0, 0), (0, -k % (4 * width))))
    if not np.isfinite(sizes).all():
        raise InvalidInput("matrix", "has values that are not finite")
    cells = np.hypot.reduce(sizes.reshape(lines, -1, 4, width), axis=-1)
    ranks = (-cells).argsort(stable=True).argsort()
    along_k[(ranks >= 2).reshape(lines, -1).repeat(width, axis=1)[:, :k]] = 0
    return pruned


def _matrix(name: str, value: ArrayLike) -> Array:
    array = np.asarray(value)
    if array.ndim != 2 or not array.size:
        raise InvalidInput(name, f"has shape {array.shape}, but should be a matrix that is not empty")
    if not np.can_cast(array.dtype, np.float64):
        raise InvalidInput(name, f"has type {array.dtype}, but should hold real numbers")
    return array


def _floats(name: str, array: Array, a_dtype: str) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        values = array.astype(np.float32, copy=False)
        largest = np.abs(values).max().astype(_FLOATS[a_dtype])
    if not np.isfinite(largest):
        raise InvalidInput(name, f"has values that are not finite in {a_dtype}")
    return values


def _workload(b: Array, a_dtype: str, b_dtype: str, group_size: int, zero_point: bool) -> Workload:
    (k, n), types = b.shape, {"a_dtype": a_dtype, "b_dtype": b_dtype}
    workload = Workload.parse({"m": 1, "n": n, "k": k, "group_size": group_size, "zero_point": zero_point} | types)
    if not workload.group_size:
        raise InvalidInput("b_dtype", "should be s4, u4, s8 or u8, with a group_size")
    return workload


def _quantised(w: Workload, q: Array, scales: Array, zeros: Array) -> Quantised:
    dtype = _FLOATS[w.a_dtype]
    return Quantised(
        q,
        scales.astype(dtype, order="C"),
        zeros.astype(dtype, order="C") if w.zero_point else None,
        {name: getattr(w, name) for name in ("n", "k", "a_dtype", "b_dtype", "group_size", "zero_point")},
    )


def _rounded_up(values: Array, dtype: Any) -> Array:
    """A scale that was rounded down would clip the ends of its group."""
    nearest = values.astype(dtype)
    return np.where(nearest.astype(np.float64) < values, np.nextafter(nearest, dtype(np.inf)), nearest)


def _words(name: str, value: ArrayLike) -> NDArray[np.uint32]:
    array = _matrix(name, value)
    if array.dtype not in (np.int32, np.uint32):
        raise InvalidInput(name, f"has type {array.dtype}, but this layout packs into int32")
    return array.view(np.uint32)


def _checkpoint_group(group_size: int, k: int) -> int:
    if group_size == -1 or group_size >= k:
        return k
    if group_size <= 0 or group_size % GROUP_SIZES[0]:
        raise InvalidInput("group_size", f"should be a multiple of {GROUP_SIZES[0]}, or -1 for all of K")
    return group_size


def _check_whole_groups(k: int, group_size: int) -> None:
    """A shard that starts inside a group has the very shapes of a layer whose last group is short."""
    if group_size > 0 and k % group_size:
        raise InvalidInput(
            "g_idx",
            f"is needed, as {k} rows are not whole groups of {group_size} and may be a shard that starts inside one; "
            f"if they start with a group, as a whole layer does, pass g_idx=numpy.arange({k}) // {group_size}",
        )


def order_of(g_idx: Array, k: int, group_size: int) -> NDArray[np.int32] | None:
    """The rows sorted by group, unless they already are."""
    in_order = np.arange(k) // group_size
    if not np.array_equal(np.sort(g_idx), in_order):
        raise InvalidInput(
            "g_idx",
            f"does not divide {k} rows into groups of {group_size}; check bits and group_size. "
            "A shard must cut no group, and number its groups from 0",
        )
    return None if np.array_equal(g_idx, in_order) else np.argsort(g_idx, stable=True).astype(np.int32)


def _from_checkpoint(
    q: Array, zeros: Array, scales: ArrayLike, g_idx: ArrayLike | None, bits: int, stated_group: int, a_dtype: str
) -> Quantised:
    (k, n), steps = q.shape, _matrix("scales", scales)
    group_size = _checkpoint_group(stated_group, k)
    order = None if g_idx is None else order_of(np.ravel(g_idx), k, group_size)
    shape = ceil_div(k, group_size), n
    for name, array in (("scales", steps), ("qzeros", zeros)):
        if array.shape != shape:
            problem = f"holds {array.shape} values, but {bits}-bit weights {q.shape} in groups of {group_size} need"
            raise InvalidInput(name, f"{problem} {shape}; check the checkpoint's layout and group_size")
    if g_idx is None:
        _check_whole_groups(k, stated_group)
    # A group that is larger than kernels take becomes several with the same scale.
    size = k if group_size == k else max(size for size in GROUP_SIZES if group_size % size == 0)
    rows = np.arange(0, k, size) // group_size
    w = _workload(q, a_dtype, f"u{bits}", size, zero_point=True)
    weights = _quantised(w, q, _floats("scales", steps, w.a_dtype)[rows], zeros[rows])
    return weights if order is None else replace(weights, order=order, workload=weights.workload | {"act_order": True})

"""What the packed operands of a release stand for, by its docs and in NumPy alone."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}
SCALE_TYPES = {"e4m3": ml_dtypes.float8_e4m3fn, "e8m0": ml_dtypes.float8_e8m0fnu}


@dataclass
class Saved:
    data: np.ndarray
    pack_format: str
    arrays: dict  # that were packed


def saved_operands(release, name):
    """B, and `down` if the function has it."""
    files = {path.name.split(".")[1]: dict(np.load(path)) for path in release.folder.glob(f"packed/{name}.*.npz")}
    return {key: Saved(arrays.pop("data"), str(arrays.pop("pack_format")), arrays) for key, arrays in files.items()}


def dense(w, values, scales=None, zeros=None, order=None):
    if scales is None:
        return values.astype(float)
    if w.scale_dtype:
        values = E2M1[np.stack([values & 15, values >> 4], -2)].reshape(*values.shape[:-2], -1, values.shape[-1])
        scales, zeros = scales.view(SCALE_TYPES[w.scale_dtype]), np.zeros(scales.shape)
    group_of_row = (np.arange(values.shape[-2]) if order is None else np.argsort(order)) // w.group_size
    return (values - zeros.astype(float)[..., group_of_row, :]) * scales.astype(float)[..., group_of_row, :]


def call_and_result(w, saved, m):
    """A call's other arrays, its D, and how far off D may be. A is ternary, so every first sum is exact."""
    random = np.random.default_rng(m)
    a = random.integers(-1, 2, (m, w.k)) / 16  # which keeps a gate's product inside f16
    arrays, sums = {"a": a.astype(TYPES[w.a_dtype])}, a @ dense(w, **saved["b"].arrays)
    if w.gate == "halves":
        sums = np.maximum(sums[..., : w.n], 0) * sums[..., w.n :]
    d = sums.astype(TYPES[w.out_dtype]).astype(float)
    if w.top_k:
        ids = np.argsort(random.random((m, w.groups)))[:, : w.top_k].astype(np.int32)
        arrays |= {"ids": ids, "weights": np.full(ids.shape, 0.5, np.float32)}
        arrays |= {
            "bias": np.zeros((w.groups, 2 * w.n), np.float16),
            "down_bias": np.zeros((w.groups, w.k), np.float16),
        }
        d = (d @ dense(w, **saved["down"].arrays))[ids, np.arange(m)[:, None]].sum(1) * 0.5
    elif w.groups > 1:
        arrays["offsets"] = np.linspace(0, m, w.groups + 1).astype(np.int32)[1:]
        d = d[np.searchsorted(arrays["offsets"], np.arange(m), "right"), np.arange(m)]
    return arrays, d, 0 if w.gate == "none" else np.abs(d).max() * 2**-9

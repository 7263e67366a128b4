"""Learns where the cost model is wrong: a Gaussian process on the log of measured over estimated time.

It predicts one M from the timings at that M and at those nearby. The timings also decide how far to trust the model.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import log2, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmsmith.intrins.catalogue import MULTIPLY
from gemmsmith.tuner.manifest.schedule import Schedule

Array = NDArray[np.floating]

# Standard deviations, in log time. Distrust multiplies the second and third.
OVERALL = 1.0  # the GPU is faster or slower than the cost model's
EACH_CHOICE = 0.03  # a choice costs or saves the same everywhere
TOGETHER = 0.06  # similar schedules are wrong alike
SLOPE = 0.6  # the model over- or understates its own differences
NOISE = 0.015
DISTRUST = (1, 2, 4, 8)  # of the cost model. The one that makes the timings likeliest is taken
OUTLIER = 0.7  # above the best: a worse time is clipped, since it says no more about similar schedules
OCTAVES = 3  # of M, over which the correlation of the cost model's errors falls to 1/e


@lru_cache(1 << 16)
def features(s: Schedule) -> Array:
    """Scaled so that a difference of 1 makes two schedules rather unlike."""
    multiply = MULTIPLY[s.intrinsic]
    values = [
        *(2.0 * multiply.family.startswith(family) for family in ("wgmma", "mma", "wmma")),
        log2(multiply.shape.m * multiply.shape.k),
        multiply.d == "f16",
        *(log2(size) for size in (s.block_m, s.block_n, s.cluster_m, s.cluster_n, s.split_k)),
        log2(s.block_m * s.block_n / s.split_k / s.slices_k),  # which decides how many blocks there are
        *(log2(size) * 0.7 for size in (s.warp_m, s.warp_n, s.slices_k, s.a_offset_factor, s.b_offset_factor)),
        *(log2(size) * 0.5 for size in (s.block_k, s.matrices)),
        log2(s.stages * s.block_k * (s.block_m + s.block_n)) * 0.7,
        log2(s.band) * 0.3,
        s.swap,
        s.pingpong,
        s.elastic * 0.7,
        s.tma_producer,
        s.stream_b * 0.4,
        (s.store == "direct") * 0.5,
    ]
    return np.array(values, np.float32)


def nearest(wanted: Schedule, among: Sequence[Schedule]) -> Schedule:
    return among[int(((np.array(list(map(features, among))) - features(wanted)) ** 2).sum(axis=1).argmin())]


class Points(NamedTuple):
    """Schedules, each at some M."""

    features: Array
    octaves: Array  # log2 of M
    lags: Array  # its estimate over the best estimate at that M, in log time

    @classmethod
    def of(cls, schedules: Sequence[Schedule], m: Sequence[int], lags: Sequence[float]) -> "Points":
        table = np.array(list(map(features, schedules)), np.float32)
        return cls(table, np.log2(np.array(m, np.float32)), np.array(lags, np.float32))

    def at(self, index: int) -> "Points":
        return Points(*(column[index : index + 1] for column in self))


def _covariances(rows: Points, columns: Points) -> tuple[Array, Array]:
    """The part that distrust leaves alone, and the part that it multiplies."""
    distance = np.abs(rows.octaves[:, None] - columns.octaves)
    alike, squares = np.zeros_like(distance), np.zeros_like(distance)
    theirs = np.ascontiguousarray(columns.features.T)
    for row, ours in enumerate(rows.features):
        square = np.square(ours[:, None] - theirs)
        squares[row], alike[row] = square.sum(axis=0), np.exp(square * -0.5).sum(axis=0)
    correlation = np.exp(-distance / OCTAVES)
    fixed = OVERALL**2 * (distance == 0) + SLOPE**2 * correlation * rows.lags[:, None] * columns.lags
    return fixed, correlation * (EACH_CHOICE**2 * alike + TOGETHER**2 * np.exp(-np.sqrt(squares) / 2))


class Surrogate:
    """The posterior at `wanted`, given the log times of `timed`, each over the best estimate at its M."""

    def __init__(self, wanted: Points, timed: Points | None, times: Array) -> None:
        self._wanted, self._distrust, self._mean = wanted, 1, wanted.lags.astype(float)
        self._factors: Array = np.empty((0, len(self._mean)))
        if timed:
            best = np.where(timed.octaves[:, None] == timed.octaves, times, np.inf).min(axis=1)
            errors = np.minimum(times, np.maximum(best + OUTLIER, timed.lags + best)) - timed.lags
            fixed, scaled = _covariances(timed, timed)
            noises = np.diag(np.square(NOISE + np.minimum(times - best, OUTLIER) / 8))
            roots = {distrust: np.linalg.cholesky(fixed + distrust**2 * scaled + noises) for distrust in DISTRUST}
            self._distrust = min(roots, key=lambda distrust: _negative_log_likelihood(roots[distrust], errors))
            whitening = np.linalg.inv(roots[self._distrust])
            self._factors = whitening @ self._prior(timed)
            self._mean += whitening @ errors @ self._factors
        choices = EACH_CHOICE**2 * wanted.features.shape[1] + TOGETHER**2
        self._variance = OVERALL**2 + (SLOPE * wanted.lags) ** 2 + self._distrust**2 * choices
        self._variance = self._variance - np.square(self._factors).sum(axis=0)

    def expect(self, index: int) -> None:
        """Shrinks the variance as if a pending trial had been timed, so that a batch does not repeat itself."""
        row = self._prior(self._wanted.at(index))[0] - self._factors[:, index] @ self._factors
        row /= sqrt(max(0, row[index]) + NOISE**2)
        self._factors, self._variance = np.vstack([self._factors, row]), self._variance - row**2

    def lower_bounds(self, optimism: float) -> Array:
        """Each schedule's mean log time, less so many standard deviations."""
        bounds: Array = self._mean - optimism * np.sqrt(np.maximum(self._variance, 0))
        return bounds

    def _prior(self, rows: Points) -> Array:
        fixed, scaled = _covariances(rows, self._wanted)
        prior: Array = fixed + self._distrust**2 * scaled
        return prior


def _negative_log_likelihood(root: Array, errors: Array) -> float:
    """Takes the Cholesky factor of the covariance."""
    return float(np.square(np.linalg.solve(root, errors)).sum() / 2 + np.log(root.diagonal()).sum())

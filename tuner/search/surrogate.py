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
OVERALL = 1.0  # the card is not the model's
EACH_CHOICE = 0.03  # a choice costs or saves the same everywhere
TOGETHER = 0.06  # similar schedules are wrong alike
SLOPE = 0.6  # the model over- or understates its own differences
NOISE = 0.015
DISTRUST = (1, 2, 4, 8)
DISASTER = 0.7  # above the best: a worse time says no more about its neighbours
OCTAVES = 3  # of M, over which the model's errors lose all but 1/e of their likeness


@lru_cache(1 << 16)
def features(s: Schedule) -> Array:
    """Scaled so that a difference of 1 makes two schedules rather unlike."""
    multiply = MULTIPLY[s.intrinsic]
    values = [
        *(2.0 * multiply.family.startswith(array) for array in ("wgmma", "mma", "wmma")),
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
    lags: Array  # behind the model's favourite at that M, in log time

    @classmethod
    def of(cls, schedules: Sequence[Schedule], m: Sequence[int], lags: Sequence[float]) -> "Points":
        table = np.array(list(map(features, schedules)), np.float32)
        return cls(table, np.log2(np.array(m, np.float32)), np.array(lags, np.float32))

    def at(self, index: int) -> "Points":
        return Points(*(distrust[index : index + 1] for distrust in self))


def _covariances(rows: Points, columns: Points) -> tuple[Array, Array]:
    """The part that distrust leaves alone, and the part that it multiplies."""
    apart = np.abs(rows.octaves[:, None] - columns.octaves)
    alike, squares = np.zeros_like(apart), np.zeros_like(apart)
    for ours, theirs in zip(rows.features.T, columns.features.T, strict=True):
        square = np.square(ours[:, None] - theirs)
        squares += square
        alike += np.exp(-square / 2)
    kinship = np.exp(-apart / OCTAVES)
    fixed = OVERALL**2 * (apart == 0) + SLOPE**2 * kinship * rows.lags[:, None] * columns.lags
    return fixed, kinship * (EACH_CHOICE**2 * alike + TOGETHER**2 * np.exp(-np.sqrt(squares) / 2))


class Surrogate:
    """The beliefs about `wanted`, given the log times of `timed`, each over that of the model's favourite at its M."""

    def __init__(self, wanted: Points, timed: Points | None, times: Array) -> None:
        self._wanted, self._distrust, self._mean = wanted, 1, wanted.lags.astype(float)
        self._factors: Array = np.empty((0, len(self._mean)))
        if timed:
            best = np.where(timed.octaves[:, None] == timed.octaves, times, np.inf).min(axis=1)
            errors = np.minimum(times, np.maximum(best + DISASTER, timed.lags + best)) - timed.lags
            fixed, scaled = _covariances(timed, timed)
            noises = np.diag(np.square(NOISE + np.minimum(times - best, DISASTER) / 8))
            roots = {distrust: np.linalg.cholesky(fixed + distrust**2 * scaled + noises) for distrust in DISTRUST}
            self._distrust = min(roots, key=lambda kernel: _surprise(roots[kernel], errors))
            whitening = np.linalg.inv(roots[self._distrust])
            self._factors = whitening @ self._prior(timed)
            self._mean += whitening @ errors @ self._factors
        choices = EACH_CHOICE**2 * wanted.features.shape[1] + TOGETHER**2
        self._variance = OVERALL**2 + (SLOPE * wanted.lags) ** 2 + self._distrust**2 * choices
        self._variance = self._variance - np.square(self._factors).sum(axis=0)

    def expect(self, index: int) -> None:
        """A schedule counts as known while it is still compiling, which spreads the proposals out."""
        row = self._prior(self._wanted.at(index))[0] - self._factors[:, index] @ self._factors
        row /= sqrt(max(0, row[index]) + NOISE**2)
        self._factors, self._variance = np.vstack([self._factors, row]), self._variance - row**2

    def lower_bounds(self, optimism: float) -> Array:
        """A hopeful log time for every schedule."""
        bounds: Array = self._mean - optimism * np.sqrt(np.maximum(self._variance, 0))
        return bounds

    def _prior(self, rows: Points) -> Array:
        fixed, scaled = _covariances(rows, self._wanted)
        prior: Array = fixed + self._distrust**2 * scaled
        return prior


def _surprise(root: Array, errors: Array) -> float:
    """The negative log likelihood, given the Cholesky factor of the covariance."""
    return float(np.square(np.linalg.solve(root, errors)).sum() / 2 + np.log(root.diagonal()).sum())

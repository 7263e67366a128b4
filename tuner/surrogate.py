"""Learns where the cost model is wrong: a Gaussian process on the log of measured over estimated time."""

from collections.abc import Mapping, Sequence
from math import log2

import numpy as np
from numpy.typing import NDArray

from gemmsmith.tuner.schedule import Schedule
from gemmsmith.tuner.space import Space

Vector = NDArray[np.float64]

# Standard deviations, in log time.
OVERALL = 1.0  # the card is not the model's
EACH_CHOICE = 0.05  # a choice costs or saves the same everywhere
TOGETHER = 0.07  # similar schedules are wrong alike
SLOPE = 0.4  # the model over- or understates its own differences
NOISE = 0.012


def features(s: Schedule) -> list[float]:
    """Scaled so that a difference of 1 makes two schedules rather unlike."""
    family = s.intrinsic.split("_m")[0]
    return [
        *(2.0 * family.startswith(each) for each in ("wgmma", "mma", "wmma")),
        *(log2(size) for size in (s.block_m, s.block_n, s.cluster_m, s.cluster_n, s.split_k)),
        *(log2(size) * 0.7 for size in (s.warp_m, s.warp_n, s.slices_k, s.a_offset_factor, s.b_offset_factor)),
        *(log2(size) * 0.5 for size in (s.block_k, s.matrices)),
        log2(s.stages * s.block_k * (s.block_m + s.block_n)) * 0.7,
        log2(s.band) * 0.3,
        s.swap,
        s.pingpong,
        s.stream_b * 0.4,
        (s.store == "direct") * 0.5,
    ]


class Surrogate:
    def __init__(self, space: Space) -> None:
        self._features = np.array([features(schedule) for schedule in space])
        self._intrinsics = np.array([s.intrinsic if not s.intrinsic.startswith("wgmma") else "" for s in space])
        self._prior: Vector = np.log(np.fromiter(space.values(), float))
        self._lead = np.minimum(self._prior - self._prior.min(), 0.3)
        self._rows: dict[int, Vector] = {}

    def distances(self, schedule: Schedule) -> Vector:
        distances: Vector = ((self._features - features(schedule)) ** 2).sum(axis=1)
        return distances

    def lower_bounds(self, times: Mapping[int, float], pending: Sequence[int], optimism: float) -> Vector:
        """A hopeful log time for every schedule. Those being compiled count as known, which spreads proposals out."""
        mean = self._prior.copy()
        if times:
            rows = self._covariances(list(times))
            errors = np.log(list(times.values())) - self._prior[list(times)]
            errors = np.minimum(errors, np.median(errors) + 0.4)  # a disaster says little about its neighbours
            mean += _solve(rows[:, list(times)], errors) @ rows
        known = [*times, *pending]
        if not known:
            return mean
        rows = self._covariances(known)
        variance = self._variances() - (rows * _solve(rows[:, known], rows)).sum(axis=0)
        bounds: Vector = mean - optimism * np.sqrt(np.maximum(variance, 0))
        return bounds

    def _variances(self) -> Vector:
        constant = OVERALL**2 + EACH_CHOICE**2 * (self._features.shape[1] + 1) + TOGETHER**2
        variances: Vector = constant + (SLOPE * self._lead) ** 2
        return variances

    def _covariances(self, indices: Sequence[int]) -> Vector:
        for index in set(indices) - self._rows.keys():
            squares = np.column_stack(
                [(self._features - self._features[index]) ** 2, self._intrinsics != self._intrinsics[index]]
            )
            self._rows[index] = (
                OVERALL**2
                + EACH_CHOICE**2 * np.exp(-squares / 2).sum(axis=1)
                + TOGETHER**2 * np.exp(-np.sqrt(squares.sum(axis=1)))
                + SLOPE**2 * self._lead * self._lead[index]
            )
        return np.array([self._rows[index] for index in indices])


def _solve(covariance: Vector, values: Vector) -> Vector:
    solved: Vector = np.linalg.solve(covariance + NOISE**2 * np.eye(len(covariance)), values).astype(float)
    return solved

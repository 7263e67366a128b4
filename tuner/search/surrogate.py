"""Learns where the cost model is wrong: a Gaussian process on the log of measured over estimated time."""

from math import log, log2, sqrt

import numpy as np
from numpy.typing import NDArray

from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.space.legal import Space

Vector = NDArray[np.float64]

# Standard deviations, in log time.
OVERALL = 1.0  # the card is not the model's
EACH_CHOICE = 0.05  # a choice costs or saves the same everywhere
TOGETHER = 0.07  # similar schedules are wrong alike
SLOPE = 0.4  # the model over- or understates its own differences
NOISE = 0.012


def features(s: Schedule) -> list[float]:
    """Scaled so that a difference of 1 makes two schedules rather unlike."""
    return [
        *(2.0 * s.family.startswith(each) for each in ("wgmma", "mma", "wmma")),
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


class _Posterior:
    """A covariance given noisy observations, conditioned on one at a time."""

    def __init__(self, size: int) -> None:
        self._factors: Vector = np.empty((0, size))

    def __len__(self) -> int:
        return len(self._factors)

    def observe(self, index: int, prior_row: Vector) -> tuple[Vector, float]:
        """Returns how far each schedule moves for one deviation of surprise at `index`, and that deviation."""
        # einsum stays on this thread. BLAS would start its own, which spin on the cores that are compiling.
        row = prior_row - np.einsum("j,jn->n", self._factors[:, index], self._factors)
        deviation = sqrt(row[index] + NOISE**2)
        self._factors = np.vstack([self._factors, row / deviation])
        return self._factors[-1], deviation


class Surrogate:
    """Schedules are known by their place in the space."""

    def __init__(self, space: Space) -> None:
        self._features = np.array([features(schedule) for schedule in space])
        self._intrinsics = np.array([s.intrinsic if not s.intrinsic.startswith("wgmma") else "" for s in space])
        self._mean: Vector = np.log(np.fromiter(space.values(), float))
        self._lead = np.minimum(self._mean - self._mean.min(), 0.3)
        constant = OVERALL**2 + EACH_CHOICE**2 * (self._features.shape[1] + 1) + TOGETHER**2
        self._variance: Vector = constant + (SLOPE * self._lead) ** 2
        self._proposed, self._measured = _Posterior(len(space)), _Posterior(len(space))

    def distances(self, schedule: Schedule) -> Vector:
        distances: Vector = ((self._features - features(schedule)) ** 2).sum(axis=1)
        return distances

    def expect(self, index: int) -> None:
        """A schedule counts as known while it is still compiling, which spreads the proposals out."""
        self._variance -= self._proposed.observe(index, self._covariances(index))[0] ** 2

    def learn(self, index: int, time_us: float) -> None:
        surprise = log(time_us) - self._mean[index]
        if len(self._measured) > 3:
            surprise = min(surprise, 0.3)  # a disaster says little about its neighbours
        shift, deviation = self._measured.observe(index, self._covariances(index))
        self._mean += shift * surprise / deviation

    def lower_bounds(self, optimism: float) -> Vector:
        """A hopeful log time for every schedule."""
        bounds: Vector = self._mean - optimism * np.sqrt(np.maximum(self._variance, 0))
        return bounds

    def _covariances(self, index: int) -> Vector:
        differences = (self._features - self._features[index]) ** 2, self._intrinsics != self._intrinsics[index]
        squares = np.column_stack(differences)
        row: Vector = (
            OVERALL**2
            + EACH_CHOICE**2 * np.exp(-squares / 2).sum(axis=1)
            + TOGETHER**2 * np.exp(-np.sqrt(squares.sum(axis=1)))
            + SLOPE**2 * self._lead * self._lead[index]
        )
        return row

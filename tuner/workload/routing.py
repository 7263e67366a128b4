"""Seeded routings of rows to groups, and of tokens to experts: what such kernels are tuned on and checked against."""

from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from gemmsmith.tuner.workload.fields import Workload

Routing = Literal["even", "skewed", "one", "wild"]
Indices = NDArray[np.int64]

TIMED: tuple[Routing, ...] = ("even", "skewed")  # launch i of a timing has TIMED[i % 2], with the seed i
FEW_TOKENS = 16  # past which it hardly matters that a token's experts all differ
DESCRIPTION = "seeded and in turn: even (every group as likely), and skewed (log-normal odds with a sigma of 1)"


def draw(w: Workload, routing: Routing, seed: int) -> Indices:
    """A call's `ids`, or without top_k its `offsets`.

    `one` sends everything to the last group. `wild` has empty groups and all that a caller may get wrong.
    """
    random = np.random.default_rng([seed, w.groups])
    if routing == "one":
        return np.full((w.m, w.top_k), w.groups - 1) if w.top_k else np.arange(1, w.groups + 1) // w.groups * w.m
    if routing == "wild":
        return _wild_ids(w, random) if w.top_k else _wild_offsets(w, random)
    odds = _odds(w.groups, routing, random)
    if not w.top_k:
        return np.cumsum(random.multinomial(w.m, odds))
    waits = random.standard_exponential((w.m, w.groups), np.float32) / odds.astype(np.float32)
    ids = np.full((w.m, w.top_k), w.groups)  # if there are fewer experts than top_k, the rest are another GPU's
    ids[:, : w.groups] = np.argsort(waits)[:, : w.top_k]
    return ids


def timed(w: Workload, launch: int) -> Indices:
    return draw(w, TIMED[launch % len(TIMED)], launch)


def group_sizes(w: Workload, indices: Indices) -> Indices:
    """The rows that each group has, as a kernel reads those ids or offsets."""
    if w.top_k:
        return np.bincount(indices[(indices >= 0) & (indices < w.groups)], minlength=w.groups)
    return np.diff(np.maximum.accumulate(indices.clip(0, w.m)), prepend=0)


@lru_cache(maxsize=4096)
def expected_tiles(rows: int, groups: int, height: int) -> float:
    """How many tiles of `height` cover every group's rows."""
    return float(np.mean(np.sum(-(-_samples(rows, groups) // height), axis=1)))


def groups_touched(w: Workload) -> float:
    if w.top_k and w.m <= FEW_TOKENS:
        return float(np.mean([np.count_nonzero(group_sizes(w, timed(w, launch))) for launch in range(4)]))
    rows = w.m * (w.top_k or 1)
    return expected_tiles(rows, w.groups, rows) if w.groups > 1 else 1


@lru_cache(maxsize=256)
def busiest(rows: int, groups: int) -> int:
    """The rows of a busy group: all but a tenth of the rows are in groups no larger."""
    sizes = np.sort(_samples(rows, groups), axis=None)
    return int(sizes[np.searchsorted(np.cumsum(sizes), 0.9 * sizes.sum())])


@lru_cache(maxsize=256)
def _samples(rows: int, groups: int) -> Indices:
    random = np.random.default_rng(groups)
    return np.array([random.multinomial(rows, _odds(groups, routing, random)) for routing in TIMED * 2])


def _odds(groups: int, routing: Routing, random: np.random.Generator) -> NDArray[np.float64]:
    odds = random.lognormal(sigma=float(routing == "skewed"), size=groups)
    odds /= odds.sum()
    return odds


def _wild_ids(w: Workload, random: np.random.Generator) -> Indices:
    """A token may name an expert twice. An id's low 32 bits alone may look valid."""
    choices = [*range(0, w.groups, 3), w.groups - 1, -1, w.groups, 2**32]
    return random.choice(choices, (w.m, w.top_k or 0))


def _wild_offsets(w: Workload, random: np.random.Generator) -> Indices:
    """They fall here and there, and either stop short of M or pass it."""
    offsets = np.sort(random.integers(0, w.m, w.groups, endpoint=True))
    offsets[1::3] = random.choice([-(2**31), -1, 0, w.m // 2], len(offsets[1::3]))
    offsets[-1] = 2**31 - 1 if w.m % 2 else offsets[-1] * 7 // 8
    return offsets

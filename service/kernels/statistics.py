"""How the best kernels fare against their baselines, on one model of GPU at a time."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import exp
from operator import sub
from typing import NamedTuple

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from gemmsmith.service.kernels.results import IS_BEST, IS_CONTENDED, IS_PINNED, IS_UNPINNED
from gemmsmith.service.store.tables import KernelRow, MeasurementRow

EDGES = (0.67, 0.8, 0.9, 0.95, 1, 1.05, 1.1, 1.25, 1.5)  # about symmetric in the logarithm, so that neither side hides


@dataclass(frozen=True)
class Histogram:
    geometric_mean: float
    bins: Sequence[int]  # below the first edge, between each two, and from the last up

    @property
    def losses(self) -> int:
        return sum(self.bins[: EDGES.index(1) + 1])

    @property
    def wins(self) -> int:
        return sum(self.bins) - self.losses


class Summary(NamedTuple):
    """Of the best kernels on one GPU. The winners of pinned searches are only counted."""

    histogram: Histogram | None
    contended: int
    pinned: int


class SpeedupRange(NamedTuple):
    """Of one function's best kernels."""

    gpu: str
    worst: float | None
    best: float | None
    tuned: int
    losses: int
    contended: int


def gpus(session: Session) -> list[str]:
    """The models that have measured a kernel. Read once in a session."""
    if "gpus" not in session.info:
        session.info["gpus"] = sorted(session.scalars(select(MeasurementRow.gpu).distinct()))
    return list(session.info["gpus"])


def count_on(session: Session, gpu: str) -> int:
    return session.scalars(select(func.count()).where(MeasurementRow.gpu == gpu)).one()


def summary(session: Session, gpu: str) -> Summary:
    speedup = MeasurementRow.speedup
    below = (func.count().filter(speedup < edge) for edge in EDGES)
    query = select(func.count(), func.coalesce(func.sum(func.ln(speedup)), 0.0), *below, func.count(speedup))
    query = query.where(MeasurementRow.gpu == gpu)
    # All less the pinned few, since the index of best kernels cannot tell them apart, and the table is twice as slow.
    every, pinned = (session.execute(query.where(condition)).one() for condition in (IS_BEST, IS_PINNED))
    _, log_sum, *totals = map(sub, every, pinned)
    bins = [high - low for low, high in pairwise([0, *totals])]
    contended = session.scalars(select(func.count()).where(MeasurementRow.gpu == gpu, IS_CONTENDED, IS_UNPINNED)).one()
    return Summary(Histogram(exp(log_sum / totals[-1]), bins) if totals[-1] > 0 else None, contended, pinned[0])


def speedup_ranges(session: Session, function_ids: Collection[str]) -> dict[str, list[SpeedupRange]]:
    """For each function, one for each GPU that has tuned it."""
    k, m = KernelRow, MeasurementRow
    query = (
        select(k.function_id, m.gpu, func.min(m.speedup), func.max(m.speedup))
        .add_columns(func.count(), func.count().filter(m.speedup < 1), func.count().filter(IS_CONTENDED))
        .join(m)
        .where(k.function_id.in_(function_ids), IS_BEST)
        .group_by(k.function_id, m.gpu)
        .order_by(m.gpu)
    )
    ranges = defaultdict(list)
    for row in session.execute(query):
        ranges[row[0]].append(SpeedupRange._make(row[1:]))
    return ranges

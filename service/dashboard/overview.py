"""The overview: what is running, and how the best kernels fare on each model of GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import exp
from operator import sub

from fastapi import APIRouter, Request, Response
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from gemmsmith.service.dashboard import models, outcomes, results, snippets
from gemmsmith.service.dashboard.pages import Filter, PageRoute, render
from gemmsmith.service.dashboard.selection import Selection
from gemmsmith.service.http.web import Db
from gemmsmith.service.jobs import store as jobs
from gemmsmith.service.store import registry
from gemmsmith.service.store.database import newest_rows
from gemmsmith.service.store.tables import JobRow, MeasurementRow

router = APIRouter(route_class=PageRoute)

SHOWN_JOBS, SHOWN_KERNELS = 4, 6
EDGES = (0.67, 0.8, 0.9, 0.95, 1, 1.05, 1.1, 1.25, 1.5)  # about symmetric in the logarithm, so that neither side hides


@dataclass(frozen=True)
class CallCounts:
    geometric_mean: float
    bins: Sequence[int]  # below the first edge, between each two, and from the last up

    @classmethod
    def of_the_best(cls, session: Session, gpu: str) -> "CallCounts | None":
        speedup = MeasurementRow.speedup
        below = (func.count().filter(speedup < edge) for edge in EDGES)
        query = select(func.coalesce(func.sum(func.ln(speedup)), 0.0), *below, func.count(speedup))
        query = query.where(MeasurementRow.gpu == gpu)
        # All less the pinned few, since the index of titles cannot tell them apart, and the table is twice as slow.
        every, pinned = (
            session.execute(query.where(condition)).one() for condition in (results.IS_BEST, results.IS_PINNED)
        )
        log_sum, *totals = map(sub, every, pinned)
        bins = [high - low for low, high in pairwise([0, *totals])]
        return cls(exp(log_sum / totals[-1]), bins) if totals[-1] > 0 else None

    @property
    def losses(self) -> int:
        return sum(self.bins[: EDGES.index(1) + 1])

    @property
    def wins(self) -> int:
        return sum(self.bins) - self.losses


@router.get("/")
def overview_page(request: Request, database: Db, gpu: Filter = "") -> Response:
    with database.transaction() as session:
        if request.headers.get("HX-Target") == "activity":  # polled often, so it leaves the kernels alone
            return render(request, "activity.html", **_activity(session))
        values = _activity(session) | _speedups(session, gpu)
    return render(request, "overview.html", server=snippets.server(request), **values)


def _activity(session: Session) -> dict[str, object]:
    workers = sorted(registry.alive(session), key=lambda worker: (not worker.gpu, worker.host))
    queue = select(JobRow).filter_by(state="queued").order_by(JobRow.priority.desc(), JobRow.created_at)
    return {
        "workers": [
            (worker, worker.job_id and jobs.present(session, jobs.row_of(session, worker.job_id))) for worker in workers
        ],
        "has_gpu": any(worker.gpu and not worker.fault for worker in workers),
        "queue": [jobs.present(session, row) for row in session.scalars(queue.limit(SHOWN_JOBS))],
        "queued": session.scalar(select(func.count()).where(JobRow.state == "queued")),
        "latest": outcomes.listed(session, newest_rows(session, JobRow, SHOWN_JOBS, None)),
        "models": models.newest(session, 0, SHOWN_JOBS),
    }


def _speedups(session: Session, gpu: str) -> dict[str, object]:
    """On one model of GPU: by default, the one with the most kernels."""
    m = MeasurementRow
    gpus = session.scalars(select(m.gpu).group_by(m.gpu).order_by(func.count().desc(), m.gpu)).all()
    gpu = gpu or next(iter(gpus), "")
    wins, losses = (Selection(status="unpinned", gpu=gpu, show=show) for show in ("wins", "losses"))
    count = select(func.count()).where(m.gpu == gpu)
    return {
        "gpu": gpu,
        "gpus": sorted(gpus),
        "tally": CallCounts.of_the_best(session, gpu),
        "pinned": session.scalar(count.where(results.IS_PINNED)),
        "contended": session.scalar(count.where(results.IS_CONTENDED, results.IS_UNPINNED)),
        "unserved": results.unserved(session, m.gpu == gpu),
        "edges": EDGES,
        "wins": results.load(session, wins.keys(session, SHOWN_KERNELS)),
        "losses": results.load(session, losses.keys(session, SHOWN_KERNELS)),
    }

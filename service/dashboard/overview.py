"""The overview: what is running, and how the best kernels fare against cuBLASLt."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from fastapi import APIRouter, Request, Response
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from gemmsmith.service.dashboard import results
from gemmsmith.service.dashboard.pages import PageRoute, render
from gemmsmith.service.dashboard.selection import Selection
from gemmsmith.service.jobs import store as jobs
from gemmsmith.service.tables import BestRow, JobRow, MeasurementRow
from gemmsmith.service.web import Db
from gemmsmith.service.workers import registry

router = APIRouter(route_class=PageRoute)

SHOWN = 6  # rows of each short list
EDGES = (0.67, 0.8, 0.9, 0.95, 1, 1.05, 1.1, 1.25, 1.5)  # about symmetric in the logarithm, so that neither side hides


@dataclass(frozen=True)
class Tally:
    geometric_mean: float
    bins: Sequence[int]  # below the first edge, between each two, and from the last up

    @classmethod
    def of(cls, speedups: Sequence[float]) -> "Tally":
        bins = [0] * (len(EDGES) + 1)
        for speedup in speedups:
            bins[bisect_right(EDGES, speedup)] += 1
        return cls(geometric_mean(speedups), bins)

    @property
    def losses(self) -> int:
        return sum(self.bins[: EDGES.index(1) + 1])

    @property
    def wins(self) -> int:
        return sum(self.bins) - self.losses


@router.get("/")
def overview_page(request: Request, database: Db) -> Response:
    with database.transaction() as session:
        if request.headers.get("HX-Target") == "activity":  # polled often, so it leaves the kernels alone
            return render(request, "activity.html", **_activity(session))
        return render(request, "overview.html", **_activity(session), **_speedups(session))


def _activity(session: Session) -> dict[str, object]:
    workers = sorted(registry.alive(session), key=lambda worker: (not worker.gpu, worker.host))
    queue = select(JobRow).filter_by(state="queued").order_by(JobRow.priority.desc(), JobRow.created_at)
    return {
        "workers": [
            (worker, worker.job_id and jobs.present(session, jobs.row_of(session, worker.job_id))) for worker in workers
        ],
        "queue": [jobs.present(session, row) for row in session.scalars(queue.limit(SHOWN))],
        "queued": session.scalar(select(func.count()).where(JobRow.state == "queued")),
        "latest": jobs.newest(session, SHOWN),
    }


def _speedups(session: Session) -> dict[str, object]:
    raced = select(MeasurementRow.speedup).join(BestRow, results.IS_BEST).where(MeasurementRow.speedup > 0)
    speedups = session.connection().scalars(raced).all()
    extremes = {
        "wins": Selection(status="best", outcome="win", sort="wins"),
        "losses": Selection(status="best", outcome="loss", sort="losses"),
    }
    return {
        "tally": Tally.of(speedups) if speedups else None,
        "edges": EDGES,
        **{name: results.load(session, session.execute(each.query().limit(SHOWN))) for name, each in extremes.items()},
    }

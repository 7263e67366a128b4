"""The overview: what is running, and how the best kernels fare on each model of GPU."""

from fastapi import APIRouter, Request, Response
from sqlalchemy.orm import Session

from gemmsmith.service.dashboard import snippets
from gemmsmith.service.dashboard.pages import PageRoute, render
from gemmsmith.service.http.web import Db
from gemmsmith.service.jobs import outcomes, queries
from gemmsmith.service.jobs import store as jobs
from gemmsmith.service.kernels import results, statistics
from gemmsmith.service.kernels.selection import Selection
from gemmsmith.service.models import coverage
from gemmsmith.service.schemas import Filter
from gemmsmith.service.store import registry

router = APIRouter(route_class=PageRoute)

SHOWN_JOBS, SHOWN_KERNELS = 4, 6


@router.get("/")
def overview_page(request: Request, database: Db, gpu: Filter = "") -> Response:
    with database.transaction() as session:
        if request.headers.get("HX-Target") == "activity":  # polled often, so it leaves the speedups alone
            return render(request, "activity.html", **_activity(session))
        values = _activity(session) | _speedups(session, gpu)
    return render(request, "overview.html", server=snippets.server(request), **values)


def _activity(session: Session) -> dict[str, object]:
    workers = sorted(registry.alive(session), key=lambda worker: (not worker.gpu, worker.host))
    return {
        "workers": [
            (worker, worker.job_id and jobs.present(session, jobs.row_of(session, worker.job_id))) for worker in workers
        ],
        "has_gpu": any(worker.gpu and not worker.fault for worker in workers),
        "queue": jobs.present_all(session, queries.queued(session, SHOWN_JOBS)),
        "queued": queries.count_queued(session),
        "latest": outcomes.listed(session, queries.newest(session, 0, SHOWN_JOBS)),
        "models": coverage.newest(session, 0, SHOWN_JOBS),
    }


def _speedups(session: Session, gpu: str) -> dict[str, object]:
    """On one model of GPU: by default, the one with the most kernels."""
    gpus = statistics.gpus(session)
    gpu = gpu or max(gpus, key=lambda name: len(gpus) == 1 or statistics.count_on(session, name), default="")
    wins, losses = (Selection(status="unpinned", gpu=gpu, show=show) for show in ("wins", "losses"))
    return {
        "gpu": gpu,
        "gpus": gpus,
        **statistics.summary(session, gpu)._asdict(),
        "unserved": results.unserved_on(session, gpu),
        "edges": statistics.EDGES,
        "wins": results.load(session, wins.keys(session, SHOWN_KERNELS)),
        "losses": results.load(session, losses.keys(session, SHOWN_KERNELS)),
    }

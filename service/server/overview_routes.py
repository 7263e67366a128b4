"""What the installation can do and is doing."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from gemmsmith.service import catalogue
from gemmsmith.service.http.web import Db, other_parameters
from gemmsmith.service.schemas import IntrinsicEntry, Page, Text, Worker
from gemmsmith.service.server import metrics
from gemmsmith.service.store import registry

router = APIRouter(tags=["overview"])


@router.get("/v1/intrinsics")
def list_intrinsics(
    request: Request, arch: Text | None = None, intrinsic: Annotated[list[Text] | None, Query()] = None
) -> Page[IntrinsicEntry]:
    """Filter by `dtype`, `arch` and `intrinsic` globs. Give a workload's fields to learn which apply, and why not."""
    return Page(items=catalogue.entries(other_parameters(request, "arch", "intrinsic"), arch, intrinsic or ()))


@router.get("/v1/workers")
def list_workers(database: Db) -> Page[Worker]:
    with database.transaction() as session:
        return Page(items=registry.alive(session))


@router.get("/metrics", response_class=Response)
def get_metrics(database: Db) -> Response:
    """In Prometheus's text format."""
    return Response(metrics.exposition(database), media_type=CONTENT_TYPE_LATEST)


@router.get("/healthz")
def health(database: Db) -> dict[str, str]:
    """A worker's fault leaves the answer 200, or a load balancer would drop every server for it."""
    with database.transaction() as session:
        workers = registry.alive(session)
    if faulty := sum(bool(worker.fault) for worker in workers):
        return {"status": "degraded", "detail": f"{faulty} of {len(workers)} workers cannot work; /v1/workers says why"}
    return {"status": "ok"}

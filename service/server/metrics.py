"""Prometheus metrics: of this process's requests, and of the whole installation as the database has it."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from functools import cache
from http import HTTPMethod
from typing import get_args

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gemmsmith.service.kernels import certification
from gemmsmith.service.schemas import State, Worker
from gemmsmith.service.store import registry, size
from gemmsmith.service.store.database import Database
from gemmsmith.service.store.tables import JobRow, KernelRow, now

_PROCESS = CollectorRegistry()
ProcessCollector(registry=_PROCESS)
_REQUESTS = Histogram(
    "gemmsmith_http_request_seconds",
    "Time to answer a request",
    ["method", "route", "status"],
    buckets=(0.002, 0.01, 0.05, 0.25, 1, 5, 30),
    registry=_PROCESS,
)
_series = cache(_REQUESTS.labels)

log = logging.getLogger(__name__)


class Observer:
    """Middleware that times every request, and logs all but the reads that went well."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, status = time.perf_counter(), 500

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        finally:
            seconds, method = time.perf_counter() - began, scope["method"]
            # Labels come from our own routes and from fixed sets, so that callers cannot multiply the series.
            route = getattr(scope.get("route"), "path", "other")
            _series(method if method in HTTPMethod.__members__ else "other", route, status).observe(seconds)
            if method not in ("GET", "HEAD") or status in (401, 403) or status >= 500:
                caller = scope.get("state", {}).get("caller")
                fields = {"method": method, "path": scope["path"], "status": status, "seconds": round(seconds, 4)}
                log.info("request", extra=fields | {"caller": caller and caller.name})


def exposition(database: Database) -> bytes:
    return generate_latest(_PROCESS) + generate_latest(_Installation(database))


class _Installation(Collector):
    def __init__(self, database: Database) -> None:
        self._database = database

    def collect(self) -> Iterator[GaugeMetricFamily]:
        with self._database.transaction() as session:
            states = dict(session.execute(select(JobRow.state, func.count()).group_by(JobRow.state)).all())
            oldest = session.scalar(select(func.min(JobRow.created_at)).where(JobRow.state == "queued"))
            kernels = session.execute(select(KernelRow.arch, func.count()).group_by(KernelRow.arch)).all()
            store_bytes = size.total_bytes(session)
            older = certification.older_by_arch(session)
            workers = Counter((w.gpu or "none", _state(w)) for w in registry.alive(session))
        yield _gauge("jobs", "Jobs", ["state"], {(state,): states.get(state, 0) for state in get_args(State)})
        yield _gauge("kernels", "Stored kernels", ["arch"], {(arch,): count for arch, count in kernels})
        due: dict[tuple[str, ...], float] = {(arch,): older.get(arch, 0) for arch, _ in kernels}
        yield _gauge("kernels_to_recheck", "Kernels that have only passed an older certification", ["arch"], due)
        yield _gauge("workers", "Live workers", ["gpu", "state"], dict(workers.items()))
        yield _gauge("store_bytes", "Size of the database", [], {(): store_bytes})
        age = (now() - oldest).total_seconds() if oldest else 0
        yield _gauge("oldest_queued_seconds", "Age of the oldest queued job", [], {(): age})


def _state(worker: Worker) -> str:
    return "faulty" if worker.fault else "busy" if worker.job_id else "idle"


def _gauge(name: str, meaning: str, labels: list[str], values: dict[tuple[str, ...], float]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"gemmsmith_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family

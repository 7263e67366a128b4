"""The web application."""

import anyio
from fastapi import FastAPI, Request, Response

from gemmsmith.service.bundles import blob_routes
from gemmsmith.service.bundles import routes as bundle_routes
from gemmsmith.service.dashboard import routes as dashboard
from gemmsmith.service.http import access, limits, openapi, problems, requester
from gemmsmith.service.http.web import BareGet
from gemmsmith.service.imports import routes as import_routes
from gemmsmith.service.jobs import routes as job_routes
from gemmsmith.service.kernels import routes as kernel_routes
from gemmsmith.service.models import routes as model_routes
from gemmsmith.service.server import metrics, overview_routes
from gemmsmith.service.store.database import Database
from gemmsmith.service.workers import damage


def create_app(database: Database, policy: access.Policy | None = None, command: str = "") -> FastAPI:
    """Expects a migrated database. `command` is the id of the one that it serves, if it runs inside one."""
    app = openapi.Application()
    app.state.database, app.state.command = database, command
    app.state.queue_slots = anyio.Semaphore(requester.AT_ONCE)
    app.state.candidates = kernel_routes.candidate_reader(database)
    app.state.open_jobs = job_routes.openness_reader(database)
    app.state.stopping = lambda: False
    problems.install(app)
    for kind in damage.ERRORS:
        app.add_exception_handler(kind, _handle_damage)
    app.add_middleware(limits.BodyLimit)
    app.add_middleware(access.Gate, database, policy or access.Policy())
    app.add_middleware(metrics.Observer)
    # The busiest route comes first, without FastAPI's handling around it. Its twin in the router documents it.
    app.router.routes.append(BareGet("/v1/kernels/best", kernel_routes.get_best))
    app.include_router(kernel_routes.router)
    app.include_router(job_routes.router)
    app.include_router(model_routes.router)
    app.include_router(import_routes.router)
    app.include_router(bundle_routes.router)
    app.include_router(blob_routes.router)
    app.include_router(overview_routes.router)
    dashboard.install(app)
    return app


def _handle_damage(request: Request, error: Exception) -> Response:
    damage.handle(request.app.state.database, error)
    return problems.response(error)

"""The web application."""

from fastapi import FastAPI

from gemmsmith.service import access, blobs, overview_routes, problems
from gemmsmith.service.database import Database
from gemmsmith.service.imports import routes as import_routes
from gemmsmith.service.jobs import routes as job_routes
from gemmsmith.service.jobs.queue import Queue
from gemmsmith.service.kernels import routes as kernel_routes
from gemmsmith.service.schemas import Problem


def create_app(database: Database, policy: access.Policy | None = None) -> FastAPI:
    """Expects a migrated database."""
    problem = {"description": "A problem", "content": {problems.MEDIA_TYPE: {"schema": Problem.model_json_schema()}}}
    app = FastAPI(title="gemmsmith", version="1", responses={"4XX": problem}, docs_url=None, redoc_url=None)
    app.state.database, app.state.queue = database, Queue(database)
    problems.install(app)
    app.add_middleware(access.Gate, database, policy or access.Policy())
    app.include_router(job_routes.router)
    app.include_router(kernel_routes.router)
    app.include_router(import_routes.router)
    app.include_router(blobs.router)
    app.include_router(overview_routes.router)
    return app

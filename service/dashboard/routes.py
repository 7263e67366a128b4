"""Every page, none of which is part of the API's description."""

from fastapi import FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles

from gemmsmith.service.dashboard import (
    functions,
    intrinsics,
    jobs,
    kernel,
    kernels,
    models,
    overview,
    reference,
    sign_in,
    submit,
    upload,
)
from gemmsmith.service.dashboard.pages import error_page
from gemmsmith.service.errors import NotFound
from gemmsmith.service.http import access, problems


def install(app: FastAPI) -> None:
    for pages in (overview, submit, upload, models, functions, jobs, kernels, kernel, intrinsics, reference, sign_in):
        app.include_router(pages.router, include_in_schema=False)
    app.mount("/static", StaticFiles(packages=[(__package__, "static")]))
    for status in (404, 405):
        app.add_exception_handler(status, _no_such_page)


async def _no_such_page(request: Request, error: Exception) -> Response:
    """The API's errors stay problem documents, whoever asks."""
    if "text/html" not in request.headers.get("Accept", "") or access.scope_of(request.method, request.url.path):
        return problems.response(error)
    return error_page(request, NotFound(f"There is no page at {request.url.path}."))

"""Every page, none of which is part of the API's description."""

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from gemmsmith.service.dashboard import intrinsics, jobs, kernel, kernels, overview, reference, sign_in, submit, upload


def install(app: FastAPI) -> None:
    for pages in (overview, submit, upload, jobs, kernels, kernel, intrinsics, reference, sign_in):
        app.include_router(pages.router, include_in_schema=False)
    app.mount("/static", StaticFiles(packages=[(__package__, "static")]))

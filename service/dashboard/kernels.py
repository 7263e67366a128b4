"""The kernels page, and its export."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.intrins.dtype import TYPES
from gemmsmith.service.dashboard import export, plots
from gemmsmith.service.dashboard.pages import PAGE_SIZE, PageRoute, render
from gemmsmith.service.http.web import Db
from gemmsmith.service.kernels import results, statistics
from gemmsmith.service.kernels.selection import Selection

router = APIRouter(route_class=PageRoute)


@router.get("/kernels")
def kernels_page(request: Request, database: Db, selection: Annotated[Selection, Query()]) -> Response:
    with database.transaction() as session:
        keys = selection.keys(session, PAGE_SIZE + 1)
        rows = results.load(session, keys[:PAGE_SIZE])
        gpus = statistics.gpus(session)
    return render(
        request,
        "kernels.html",
        selection=selection,
        rows=rows,
        more=len(keys) > PAGE_SIZE,
        choices={"dtype": TYPES, "arch": ARCHS, "gpu": gpus},
        rooflines=plots.rooflines(rows),
    )


@router.get("/kernels.csv")
def export_kernels(database: Db, selection: Annotated[Selection, Query()]) -> Response:
    """Every page of the selection."""
    with database.transaction() as session:
        keys = selection.keys(session)
    headers = {"Content-Disposition": 'attachment; filename="kernels.csv"'}
    return StreamingResponse(export.lines(database, keys), media_type="text/csv", headers=headers)

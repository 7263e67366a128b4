"""The kernels page, and its export."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from sqlalchemy import select

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.intrins.dtype import TYPES
from gemmsmith.service.dashboard import export, plots, results
from gemmsmith.service.dashboard.pages import PageRoute, Sheet, render
from gemmsmith.service.dashboard.selection import Selection
from gemmsmith.service.tables import BestRow
from gemmsmith.service.web import Db

router = APIRouter(route_class=PageRoute)

MAX_POINTS = 512


@router.get("/kernels")
def kernels_page(request: Request, database: Db, selection: Annotated[Selection, Query()]) -> Response:
    with database.transaction() as session:
        sheet = Sheet.fetch(
            selection.page,
            lambda offset, limit: results.load(session, session.execute(selection.query().offset(offset).limit(limit))),
        )
        best = Selection(function=selection.function, status="best").query().limit(MAX_POINTS)
        of_function = results.load(session, session.execute(best)) if selection.function else []
        gpus = session.scalars(select(BestRow.gpu).distinct().order_by(BestRow.gpu)).all()
    return render(
        request,
        "kernels.html",
        selection=selection,
        sheet=sheet,
        choices={"dtype": TYPES, "arch": ARCHS, "gpu": gpus},
        against_m=plots.speedup_against_m(of_function),
        roofline=plots.roofline(sheet.rows),
    )


@router.get("/kernels.csv")
def export_kernels(database: Db, selection: Annotated[Selection, Query()]) -> Response:
    """Every page of the selection."""
    with database.transaction() as session:
        keys = session.execute(selection.query()).all()
    headers = {"Content-Disposition": 'attachment; filename="kernels.csv"'}
    return StreamingResponse(export.lines(database, keys), media_type="text/csv", headers=headers)

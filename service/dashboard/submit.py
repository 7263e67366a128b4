"""The submit form."""

from collections.abc import Mapping
from itertools import groupby
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response

from gemmsmith.intrins.catalogue import MULTIPLIES
from gemmsmith.service.dashboard import form
from gemmsmith.service.dashboard.pages import PageRoute, redirect, render, varied
from gemmsmith.service.errors import ServiceError
from gemmsmith.service.http.requester import Requester
from gemmsmith.service.http.web import Db
from gemmsmith.service.jobs.submit import submit
from gemmsmith.service.store import registry
from gemmsmith.service.store.database import Database
from gemmsmith.service.store.tables import now
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.space.applicability import swaps
from gemmsmith.tuner.space.legal import explain
from gemmsmith.tuner.workload.spec import Spec

router = APIRouter(prefix="/submit", route_class=PageRoute)


async def _posted(request: Request) -> dict[str, str]:
    return form.filled(await request.form())


Posted = Annotated[dict[str, str], Depends(_posted)]


@router.get("")
def submit_page(request: Request, database: Db) -> Response:
    """The query fills the form in."""
    values = form.filled(request.query_params)
    if request.headers.get("HX-Target") == "applicable":
        epilogue = form.checked_epilogue(values)
        response = render(request, "applicable.html", epilogue=epilogue, **_applicable(database, values))
        response.headers["HX-Replace-Url"] = request.url.path + varied(request)
        return response
    return _page(request, database, values)


@router.post("")
def submit_form(request: Request, database: Db, values: Posted, caller: Requester) -> Response:
    began = now()
    try:
        form.check_top_k(Spec.parse(workload := form.workload_of(values)), values)
        job = submit(database, form.request_of(values, workload), caller)
    except InvalidInput as error:
        return _page(request, database, values, form.as_typed(error, values), 422)
    except ServiceError as error:
        return _page(request, database, values, InvalidInput("queue", str(error)), error.status)
    return redirect(request, f"/jobs/{job.id}" + "?joined=true" * (job.created_at < began))


def attached_gpus(database: Database) -> list[str]:
    with database.transaction() as session:
        return sorted({worker.gpu for worker in registry.alive(session) if worker.gpu and not worker.fault})


def _page(
    request: Request,
    database: Database,
    values: Mapping[str, str],
    error: InvalidInput | None = None,
    status: int = 200,
) -> Response:
    gpus = attached_gpus(database)
    fields = {
        "main": form.main_fields(),
        "folded": form.folded_fields(),
        "options": form.job_fields(gpus),
        "gpus": gpus,
    }
    return render(request, "submit.html", status, values=values, error=error, **fields, **_applicable(database, values))


def _applicable(database: Database, values: Mapping[str, str]) -> dict[str, object]:
    """For each family, the multiplies that could serve the largest M, or else the reason that none can."""
    if not values.keys() >= {"m", "n", "k"}:
        return {"families": {}, "obstacle": "Give m, n and k to see them."}
    try:
        workload = Spec.parse(form.workload_of(values)).workloads[-1]
        with database.transaction() as session:
            arch = registry.resolve_arch(session, values.get("arch"), values.get("gpu"), default=True)
    except InvalidInput as error:
        return {"families": {}, "obstacle": str(form.as_typed(error, values))}
    reasons, families = explain(workload, arch), {}
    for family, group in groupby(reversed(MULTIPLIES), lambda intrinsic: intrinsic.family):
        members = list(group)[::-1]
        # A mismatch of types tells least.
        nearest = max(members, key=lambda intrinsic: bool(swaps(intrinsic, workload)))
        families[family] = [member for member in members if not reasons[member.name]] or reasons[nearest.name]
    return {"families": families, "obstacle": None, "arch": arch.name}

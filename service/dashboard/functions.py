"""The list of functions, and the page of one: the workloads that differ only in M."""

from dataclasses import dataclass
from functools import partial

from fastapi import APIRouter, Request, Response
from sqlalchemy.orm import Session

from gemmsmith.service.dashboard import calls, form, plots, snippets
from gemmsmith.service.dashboard.dispatch import DispatchTable
from gemmsmith.service.dashboard.downloads import Download
from gemmsmith.service.dashboard.pages import PAGE_SIZE, Paged, PageNumber, PageRoute, render
from gemmsmith.service.errors import NotFound, ServiceError
from gemmsmith.service.http.web import Db
from gemmsmith.service.jobs import outcomes, queries
from gemmsmith.service.kernels import places, results, statistics
from gemmsmith.service.kernels.places import Place
from gemmsmith.service.kernels.results import Result
from gemmsmith.service.models import store as models
from gemmsmith.service.schemas import Filter, Text
from gemmsmith.tuner.bundle.names import DEFAULT_PREFIX
from gemmsmith.tuner.workload.spec import Spec

router = APIRouter(prefix="/functions", route_class=PageRoute)

SHOWN_JOBS = 10


@dataclass(frozen=True)
class TunedFunction:
    """As it stands in one place, with every M that was tuned there."""

    spec: Spec
    places: list[Place]
    place: Place
    kernels: dict[str, Result]  # by workload
    dispatch: DispatchTable | None

    @classmethod
    def read(cls, session: Session, function_id: str, gpu: str, arch: str, name: str | None = None) -> "TunedFunction":
        tuned_on = places.of_functions(session, [function_id])
        asked, first = _origin(session, function_id, tuned_on)
        place = places.pick(tuned_on, gpu, arch, first)
        values = places.tuned_values_of_m(session, function_id, place)
        workloads = [asked.workloads[0].replace(m=m) for m in values] or asked.workloads
        given_name = results.function_names(session, [function_id]).get(function_id, asked.name)
        spec = Spec.of(name or snippets.bundled_name(given_name, workloads[0]), workloads)
        kernels = places.serving(session, spec.workloads, place, pins=())
        return cls(spec, tuned_on, place, kernels, DispatchTable.of(session, spec, place, kernels) if kernels else None)

    @property
    def by_m(self) -> dict[int, Result | None]:
        return {workload.m: self.kernels.get(workload.id) for workload in self.spec.workloads}

    @property
    def tuning_form(self) -> str:
        """The address of a job that would tune and race whatever it lacks."""
        fields = self.spec.fields() | {"m": ", ".join(map(str, self.by_m))}
        return form.address_of(fields, *self.place)


def _origin(session: Session, function_id: str, tuned_on: list[Place]) -> tuple[Spec, Place]:
    """What was last asked for, and the place to show first. A function that `copy` brought has kernels but no job."""
    for job in queries.newest(session, 0, 1, function_id=function_id):
        return Spec.parse(job.request["workload"]), tuned_on[0] if tuned_on else Place(job.arch, None)
    for place in tuned_on:
        for kernel in results.history(session, function_id, *place, PAGE_SIZE):
            return Spec.of(kernel.name, [kernel.workload]), place
    raise NotFound(f"no function has the id {function_id}")


@router.get("")
def functions_page(request: Request, database: Db, q: Filter = "", page: PageNumber = 1) -> Response:
    with database.transaction() as session:
        paged = Paged.fetch(page, partial(queries.function_ids, session, q))
        latest = {function_id: queries.newest(session, 0, 1, function_id=function_id)[0] for function_id in paged.rows}
        names = results.function_names(session, paged.rows)
        ranges, unserved = statistics.speedup_ranges(session, paged.rows), results.unserved_of(session, paged.rows)
    return render(
        request, "functions.html", paged=paged, q=q, latest=latest, names=names, ranges=ranges, unserved=unserved
    )


@router.get("/{function_id}")
def function_page(request: Request, database: Db, function_id: Text, gpu: Filter = "", arch: Filter = "") -> Response:
    with database.transaction() as session:
        function = TunedFunction.read(session, function_id, gpu, arch)
        spec, place, dispatch = function.spec, function.place, function.dispatch
        workload = spec.workloads[0]
        return render(
            request,
            "function.html",
            function=function,
            kernels=results.by_id(session, [line.id for line in dispatch.lines] if dispatch else (), place.gpu),
            chart=place.gpu and dispatch and plots.function_against_m(function.kernels.values(), dispatch.spans),
            variables=calls.variables(workload),
            layers=models.layers_with(session, function_id, PAGE_SIZE),
            jobs=outcomes.listed(session, queries.newest(session, 0, SHOWN_JOBS, function_id=function_id)),
            history=results.history(session, function_id, *place, PAGE_SIZE),
            snippets=snippets.of(request, spec.name, spec.name, workload, **place.query, name=spec.name),
        )


@router.get("/{function_id}/bundle.tar.gz")
def download_bundle(
    database: Db,
    function_id: Text,
    gpu: Filter = "",
    arch: Filter = "",
    name: Text | None = None,
    prefix: Text = DEFAULT_PREFIX,
) -> Response:
    with database.transaction() as session:
        function = TunedFunction.read(session, function_id, gpu, arch, name)
        if not function.dispatch:
            raise ServiceError(409, f"no kernel serves {function.spec.name} on {function.place.gpu or 'any GPU'}")
        return Download.of(session, function.dispatch.lines, prefix).response()

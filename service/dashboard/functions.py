"""The list of functions, and the page of one: the workloads that differ only in M."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Request, Response
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from gemmsmith.service.dashboard import calls, outcomes, plots, results, served, snippets, words
from gemmsmith.service.dashboard.downloads import Download
from gemmsmith.service.dashboard.pages import PAGE_SIZE, Filter, PageNumber, PageRoute, Sheet, address, render
from gemmsmith.service.dashboard.results import Result
from gemmsmith.service.dashboard.served import Dispatch, Place
from gemmsmith.service.errors import NotFound, ServiceError
from gemmsmith.service.http.web import Db
from gemmsmith.service.schemas import Text
from gemmsmith.service.store.tables import JobRow, KernelRow, LayerRow, MeasurementRow, ModelRow
from gemmsmith.tuner.bundle.names import DEFAULT_PREFIX
from gemmsmith.tuner.workload.spec import Spec

router = APIRouter(prefix="/functions", route_class=PageRoute)

SHOWN_JOBS = 10


@dataclass(frozen=True)
class Function:
    """As it stands in one place, with every M that was tuned there."""

    spec: Spec
    places: list[Place]
    place: Place
    kernels: dict[str, Result]  # by workload
    dispatch: Dispatch | None

    @classmethod
    def read(cls, session: Session, function_id: str, gpu: str, arch: str, name: str | None = None) -> "Function":
        if not (latest := _jobs(session, function_id, 1)):
            raise NotFound(f"no function has the id {function_id}")
        asked, places = Spec.parse(latest[0].request["workload"]), served.places(session, [function_id])
        place = served.pick(places, gpu, arch, places[0] if places else Place(latest[0].arch, None))
        tuned = select(KernelRow.m).outerjoin(MeasurementRow).where(results.IS_SEARCHED)
        tuned = tuned.where(KernelRow.function_id == function_id, KernelRow.arch == place.arch)
        values = session.scalars(tuned.where(MeasurementRow.gpu == place.gpu) if place.gpu else tuned)
        workloads = [asked.workloads[0].replace(m=m) for m in set(values)] or asked.workloads
        spec = Spec.of(name or snippets.bundled_name(asked.name, asked.workloads[0]), workloads)
        kernels = served.serving(session, spec.workloads, place, pins=())
        return cls(spec, places, place, kernels, Dispatch.of(session, spec, place, kernels) if kernels else None)

    @property
    def by_m(self) -> dict[int, Result | None]:
        return {workload.m: self.kernels.get(workload.id) for workload in self.spec.workloads}

    @property
    def form(self) -> str:
        """The address of a job that would tune and race whatever it lacks."""
        fields = self.spec.fields() | {"m": ", ".join(map(str, self.by_m))}
        return address("/submit", **fields, arch=self.place.arch, gpu=self.place.gpu)


@router.get("")
def functions_page(request: Request, database: Db, q: Filter = "", page: PageNumber = 1) -> Response:
    query = select(JobRow.function_id).group_by(JobRow.function_id)
    for word in words.split(q):
        by_kernel = select(KernelRow.function_id).where(words.of_kernel(word))
        query = query.where(words.of_job(word) | JobRow.function_id.in_(by_kernel))
    query = query.order_by(func.max(JobRow.created_at).desc(), JobRow.function_id)
    with database.transaction() as session:
        sheet = Sheet.fetch(page, lambda offset, limit: session.scalars(query.offset(offset).limit(limit)).all())
        latest = {row: _jobs(session, row, 1)[0] for row in sheet.rows}
        standings = _standings(session, sheet.rows)
        unserved = results.unserved(session, KernelRow.function_id.in_(sheet.rows))
    return render(request, "functions.html", sheet=sheet, q=q, latest=latest, standings=standings, unserved=unserved)


@router.get("/{function_id}")
def function_page(request: Request, database: Db, function_id: Text, gpu: Filter = "", arch: Filter = "") -> Response:
    with database.transaction() as session:
        function = Function.read(session, function_id, gpu, arch)
        spec, place, dispatch = function.spec, function.place, function.dispatch
        made = results.keys().where(KernelRow.function_id == function_id, MeasurementRow.gpu == place.gpu)
        history = results.load(session, session.execute(made.order_by(KernelRow.created_at.desc()).limit(PAGE_SIZE)))
        layers = select(ModelRow.id, ModelRow.name, LayerRow.name).join(LayerRow).join(JobRow)
        layers = layers.where(JobRow.function_id == function_id).order_by(ModelRow.created_at.desc(), LayerRow.position)
        workload = spec.workloads[0]
        return render(
            request,
            "function.html",
            function=function,
            kernels=results.by_id(session, [line.id for line in dispatch.lines] if dispatch else (), place.gpu),
            chart=place.gpu and dispatch and plots.function_against_m(function.kernels.values(), dispatch.spans),
            variables=calls.variables(workload),
            layers=session.execute(layers.limit(PAGE_SIZE)).all(),
            jobs=outcomes.listed(session, _jobs(session, function_id, SHOWN_JOBS)),
            history=[past for past in history if past.arch == place.arch],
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
        function = Function.read(session, function_id, gpu, arch, name)
        if not function.dispatch:
            raise ServiceError(409, f"no kernel serves {function.spec.name} on {function.place.gpu or 'any GPU'}")
        return Download.of(session, function.dispatch.lines, prefix).response()


def _jobs(session: Session, function_id: str, limit: int) -> Sequence[JobRow]:
    query = select(JobRow).filter_by(function_id=function_id).order_by(JobRow.created_at.desc())
    return session.scalars(query.limit(limit)).all()


def _standings(session: Session, function_ids: Collection[str]) -> dict[str, list[Any]]:
    """For each function, a row for each GPU that sums up its best kernels there."""
    k, m = KernelRow, MeasurementRow
    query = (
        select(k.function_id, m.gpu, func.min(m.speedup).label("worst"), func.max(m.speedup).label("best"))
        .add_columns(func.count().label("tuned"), func.count().filter(m.speedup < 1).label("losses"))
        .add_columns(func.count().filter(results.IS_CONTENDED).label("contended"))
        .join(m)
        .where(k.function_id.in_(function_ids), results.IS_BEST)
        .group_by(k.function_id, m.gpu)
        .order_by(m.gpu)
    )
    standings = defaultdict(list)
    for row in session.execute(query):
        standings[row.function_id].append(row)
    return standings

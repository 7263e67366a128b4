"""The list of models, and the page of one."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from sqlalchemy.orm import Session

from gemmsmith.service.bundles.schemas import MAX_KERNELS
from gemmsmith.service.dashboard import figures, layers, plots, snippets
from gemmsmith.service.dashboard.dispatch import DispatchTable
from gemmsmith.service.dashboard.downloads import Download, attachment
from gemmsmith.service.dashboard.pages import Paged, PageNumber, PageRoute, address, check_sort, redirect, render
from gemmsmith.service.dashboard.progress import ModelProgress
from gemmsmith.service.errors import ServiceError
from gemmsmith.service.http import access
from gemmsmith.service.http.requester import Requester
from gemmsmith.service.http.web import Db
from gemmsmith.service.jobs.submit import submit
from gemmsmith.service.kernels import places, results
from gemmsmith.service.models import coverage, store
from gemmsmith.service.models.coverage import Coverage
from gemmsmith.service.schemas import Filter, JobRequest, Text
from gemmsmith.service.store.tables import ModelRow
from gemmsmith.tuner.bundle.names import DEFAULT_PREFIX, symbols
from gemmsmith.tuner.errors import InvalidInput

router = APIRouter(prefix="/models", route_class=PageRoute)

LAYERS_A_SECOND = 250  # a larger model's page costs more, and so waits longer between refreshes


@router.get("")
def models_page(request: Request, database: Db, page: PageNumber = 1) -> Response:
    with database.transaction() as session:
        paged = Paged.fetch(page, partial(coverage.newest, session))
    return render(request, "models.html", paged=paged)


@router.get("/{model_id}")
def model_page(
    request: Request,
    database: Db,
    model_id: Text,
    gpu: Filter = "",
    arch: Filter = "",
    tokens: Annotated[int | None, Query(ge=1)] = None,
    sort: Filter = "",
    page: PageNumber = 1,
) -> Response:
    check_sort(sort, layers.ORDERS)
    with database.transaction() as session:
        model, covered = _read(session, model_id, gpu, arch)
        place, times = covered.place, layers.Times(covered.layers, tokens)
        paged = Paged.cut(page, times.rows(sort))
        shown = [row.layer for row in paged.rows]
        spans = layers.spans_at(session, shown, place.gpu, times.total.tokens) if place.gpu else {}
        revoked_ids = [kernel.id for layer in shown for kernel in layer.unserved.values() if kernel]
        revoked, progress = results.by_id(session, revoked_ids, place.gpu), ModelProgress.of(session, covered.layers)
    obstacle = _obstacle(covered)
    return render(
        request,
        "model.html",
        model=model,
        coverage=covered,
        obstacle=obstacle,
        progress=progress,
        refresh_s=2 + len(covered.layers) // LAYERS_A_SECOND,
        times=times,
        timed=bool(place.gpu) and times.any_raced,
        chart=plots.model_against_tokens(times.whole, "the counted layers" if times.uncounted else "all layers"),
        paged=paged,
        sort=sort,
        spans=spans,
        revoked=revoked,
        snippets=not (progress or obstacle) and snippets.of_model(request, model, covered),
    )


@router.get("/{model_id}/bundle.tar.gz")
def download_bundle(
    database: Db, model_id: Text, gpu: Filter = "", arch: Filter = "", prefix: Text = DEFAULT_PREFIX
) -> Response:
    with database.transaction() as session:
        return _download(session, *_read(session, model_id, gpu, arch), prefix).response()


@router.get("/{model_id}/gemmsmith.lock")
def download_lock(request: Request, database: Db, model_id: Text, gpu: Filter = "", arch: Filter = "") -> Response:
    if request.state.caller == access.ANONYMOUS:  # who may store nothing for good
        access.demand(request, "tune")
    with database.transaction() as session:
        model, covered = _read(session, model_id, gpu, arch)
        download = _download(session, model, covered)
    lock = download.lock(database, [layer.spec for layer in covered.layers], covered.place.gpu)
    return attachment(lock.encoded(), "gemmsmith.lock")


@router.post("/{model_id}/tune")
def tune_the_rest(
    request: Request, database: Db, model_id: Text, caller: Requester, gpu: Filter = "", arch: Filter = ""
) -> Response:
    """A job for each layer that lacks a kernel there. The model's own record stays as it is."""
    with database.transaction() as session:
        _, covered = _read(session, model_id, gpu, arch)
    for layer in covered.idle:
        first = layer.stored.job
        same = {name: first.request[name] for name in ("intrinsics", "budget", "priority")}
        draft = first.draft and not covered.place.gpu
        submit(database, JobRequest(workload=layer.fields, **covered.place._asdict(), draft=draft, **same), caller)
    return redirect(request, address(f"/models/{model_id}", gpu=gpu, arch=arch))


def _read(session: Session, model_id: str, gpu: str, arch: str) -> tuple[ModelRow, Coverage]:
    return store.row_of(session, model_id), Coverage.of(session, store.layers(session, model_id), gpu, arch)


def _obstacle(covered: Coverage) -> str | None:
    """Why it has no bundle."""
    if covered.lacking:
        return f"it still needs kernels for {figures.listing([layer.name for layer in covered.lacking])}"
    if (count := sum(len(layer.kernels) for layer in covered.layers)) > MAX_KERNELS:
        return f"it needs {count:,} kernels, and the limit for one bundle is {MAX_KERNELS:,}"
    try:
        symbols(DEFAULT_PREFIX, [layer.name for layer in covered.layers])
    except InvalidInput as error:
        return error.problem
    return None


def _download(session: Session, model: ModelRow, covered: Coverage, prefix: str = DEFAULT_PREFIX) -> Download:
    if obstacle := _obstacle(covered):
        raise ServiceError(409, f"{model.name} has no bundle: {obstacle}")
    specs = [layer.spec for layer in covered.layers]
    workloads = [workload for spec in specs for workload in spec.workloads]
    kernels = places.serving(session, workloads, covered.place, covered.pins)
    if any(workload.id not in kernels for workload in workloads):
        raise ServiceError(409, f"{model.name} has no bundle: one of its kernels has just been revoked")
    lines = [line for spec in specs for line in DispatchTable.of(session, spec, covered.place, kernels).lines]
    return Download.of(session, lines, prefix)

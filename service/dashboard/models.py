"""The list of models, and the page of one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from sqlalchemy.orm import Session

from gemmsmith.service.bundles.schemas import MAX_KERNELS
from gemmsmith.service.dashboard import figures, plots, snippets
from gemmsmith.service.dashboard.dispatch import Dispatch
from gemmsmith.service.dashboard.downloads import Download, attachment
from gemmsmith.service.dashboard.layers import LayerView, Progress, Total, countable, totals
from gemmsmith.service.dashboard.pages import Paged, PageNumber, PageRoute, address, redirect, render
from gemmsmith.service.errors import ServiceError
from gemmsmith.service.http import access
from gemmsmith.service.http.requester import Requester
from gemmsmith.service.http.web import Db
from gemmsmith.service.jobs import store as jobs
from gemmsmith.service.jobs.submit import submit
from gemmsmith.service.kernels import places
from gemmsmith.service.kernels.places import Place
from gemmsmith.service.kernels.results import Result
from gemmsmith.service.models import store
from gemmsmith.service.schemas import OPEN_STATES, Filter, JobRequest, Text
from gemmsmith.service.store.tables import ModelRow, now
from gemmsmith.tuner.bundle.names import DEFAULT_PREFIX, symbols
from gemmsmith.tuner.errors import InvalidInput

router = APIRouter(prefix="/models", route_class=PageRoute)

MAX_CHOICES = 48  # of a number of tokens; a trace can have thousands


@dataclass(frozen=True)
class Model:
    """As it stands in one place."""

    row: ModelRow
    layers: list[LayerView]
    places: list[Place]
    place: Place
    kernels: dict[str, Result]  # by workload

    @classmethod
    def read(cls, session: Session, model_id: str, gpu: str, arch: str) -> "Model":
        row, stored = store.row_of(session, model_id), store.layers(session, model_id)
        presented = jobs.present_all(session, (job for _, job in stored))
        layers = [LayerView.of(stored_layer, job) for (stored_layer, _), job in zip(stored, presented, strict=True)]
        tuned_on, first = places.of_functions(session, {layer.function_id for layer in layers}), stored[0][1]
        asked = Place(first.arch, None if first.draft else first.gpu or first.ran_on)
        if not asked.gpu and not (first.draft and asked in tuned_on):
            asked = next((place for place in tuned_on if place.arch == first.arch), asked)
        place, pins = places.pick(tuned_on, gpu, arch, asked), layers[0].job.intrinsics
        workloads = (workload for layer in layers for workload in layer.spec.workloads)
        return cls(row, layers, tuned_on, place, places.serving(session, workloads, place, pins))

    @property
    def lacking(self) -> list[LayerView]:
        """The layers that have no kernel for some M."""
        return [layer for layer in self.layers if len(layer.kernels(self.kernels)) < len(layer.spec.workloads)]

    @property
    def idle(self) -> list[LayerView]:
        """Those of them that no job is working on."""
        return [layer for layer in self.lacking if layer.job.state not in OPEN_STATES]

    @property
    def obstacle(self) -> str | None:
        """Why it has no bundle."""
        if lacking := self.lacking:
            return f"it still needs kernels for {figures.listing([layer.spec.name for layer in lacking])}"
        if (count := sum(len(layer.spec.workloads) for layer in self.layers)) > MAX_KERNELS:
            return f"it needs {count:,} kernels, and the limit for one bundle is {MAX_KERNELS:,}"
        try:
            symbols(DEFAULT_PREFIX, [layer.spec.name for layer in self.layers])
        except InvalidInput as error:
            return error.problem
        return None

    def download(self, session: Session, prefix: str = DEFAULT_PREFIX) -> Download:
        if self.obstacle:
            raise ServiceError(409, f"{self.row.name} has no bundle: {self.obstacle}")
        dispatches = (Dispatch.of(session, layer.spec, self.place, self.kernels) for layer in self.layers)
        return Download.of(session, [line for dispatch in dispatches for line in dispatch.lines], prefix)


@router.get("")
def models_page(request: Request, database: Db, page: PageNumber = 1) -> Response:
    with database.transaction() as session:
        paged = Paged.fetch(page, partial(store.newest, session))
    return render(request, "models.html", paged=paged)


@router.get("/{model_id}")
def model_page(
    request: Request,
    database: Db,
    model_id: Text,
    gpu: Filter = "",
    arch: Filter = "",
    tokens: Annotated[int | None, Query(ge=1)] = None,
    page: PageNumber = 1,
) -> Response:
    with database.transaction() as session:
        model = Model.read(session, model_id, gpu, arch)
    progress, first = Progress.of(model.layers), model.layers[0].spec
    ready = not (progress.open or model.obstacle)
    return render(
        request,
        "model.html",
        model=model,
        progress=progress,
        seconds_left=progress.seconds_left(now()),
        paged=Paged.cut(page, model.layers),
        snippets=ready and snippets.of(request, model.row.name, first.name, first.workloads[0], **model.place.query),
        **_times(model, tokens),
    )


def _times(model: Model, tokens: int | None) -> dict[str, object]:
    """By default, at the fewest tokens at which the most layers were raced."""
    by_tokens = totals(model.layers, model.kernels) if model.place.gpu else {}
    fullest = sorted(by_tokens.values(), key=lambda total: -len(total.counted))[:MAX_CHOICES]
    tokens = tokens or (fullest[0].tokens if fullest else 0)
    total, summed = by_tokens.get(tokens) or Total(tokens, []), countable(model.layers)
    uncountable = _names(model.layers, but=summed)
    whole = [token for token in by_tokens.values() if len(token.counted) == len(summed)]
    return {
        "choices": sorted(fullest, key=lambda total: total.tokens),
        "total": total,
        "uncountable": uncountable,
        "unraced": _names(summed, but=[layer for layer, _ in total.counted]),
        "chart": plots.model_against_tokens(whole, "the counted layers" if uncountable else "all layers"),
    }


def _names(layers: Sequence[LayerView], but: Sequence[LayerView]) -> list[str]:
    skipped = {layer.spec.name for layer in but}
    return [layer.spec.name for layer in layers if layer.spec.name not in skipped]


@router.get("/{model_id}/bundle.tar.gz")
def download_bundle(
    database: Db, model_id: Text, gpu: Filter = "", arch: Filter = "", prefix: Text = DEFAULT_PREFIX
) -> Response:
    with database.transaction() as session:
        return Model.read(session, model_id, gpu, arch).download(session, prefix).response()


@router.get("/{model_id}/gemmsmith.lock")
def download_lock(request: Request, database: Db, model_id: Text, gpu: Filter = "", arch: Filter = "") -> Response:
    if request.state.caller == access.ANONYMOUS:  # who may store nothing for good
        access.demand(request, "tune")
    with database.transaction() as session:
        model = Model.read(session, model_id, gpu, arch)
        download = model.download(session)
    lock = download.lock(database, [layer.spec for layer in model.layers], model.place.gpu)
    return attachment(lock.encoded(), "gemmsmith.lock")


@router.post("/{model_id}/tune")
def tune_the_rest(
    request: Request, database: Db, model_id: Text, caller: Requester, gpu: Filter = "", arch: Filter = ""
) -> Response:
    """A job for each layer that lacks a kernel there. The model follows it from then on."""
    with database.transaction() as session:
        model = Model.read(session, model_id, gpu, arch)
    for layer in model.idle:
        same = layer.job.model_dump(include={"intrinsics", "budget", "priority"})
        draft = layer.job.draft and not model.place.gpu
        again = JobRequest(workload=layer.spec.fields(), **model.place._asdict(), draft=draft, **same)
        job = submit(database, again, caller)
        with database.transaction() as session:
            store.follow(session, model_id, layer.spec.name, job.id)
    return redirect(request, address(f"/models/{model_id}", gpu=gpu, arch=arch))

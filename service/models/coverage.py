"""What a model can serve on one model of GPU. Its jobs only say what it needs, and what is being tuned."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from sqlalchemy.orm import Session

from gemmsmith.service.jobs import queries
from gemmsmith.service.jobs.queries import JobSummary
from gemmsmith.service.kernels import places, statistics
from gemmsmith.service.kernels.inventory import Inventory, Stored
from gemmsmith.service.kernels.places import Place
from gemmsmith.service.models import store
from gemmsmith.service.models.store import ModelSummary, StoredLayer
from gemmsmith.service.store.tables import Json
from gemmsmith.tuner.workload.spec import Spec


@dataclass(frozen=True)
class LayerCoverage:
    stored: StoredLayer
    kernels: dict[int, Stored]  # by M
    unserved: dict[int, Stored | None]  # the other values of M, each with its revoked kernel if it had one
    job: JobSummary | None  # the one that works on it here, or last did

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def fields(self) -> Json:
        return {**self.stored.job.request["workload"], "name": self.name}

    @cached_property
    def spec(self) -> Spec:
        return Spec.parse(self.fields)

    @property
    def tuning(self) -> bool:
        return bool(self.job and self.job.open)


@dataclass(frozen=True)
class Coverage:
    layers: list[LayerCoverage]
    places: list[Place]  # all that have any of its kernels
    place: Place
    pins: Sequence[str]

    @classmethod
    def of(cls, session: Session, layers: Sequence[StoredLayer], gpu: str = "", arch: str = "") -> "Coverage":
        """With no `gpu` or `arch`, where its jobs ran."""
        fields = {layer.job.function_id: layer.job.request["workload"] for layer in layers}
        # Jobs are read before kernels, or one that ends in between would seem to have left none.
        others = queries.unfinished(session, fields)
        stock, pins = Inventory(session, fields), layers[0].job.request["intrinsics"]
        tuned_on = stock.places()
        place = places.pick(tuned_on, gpu, arch, _home(layers, tuned_on))
        serving, revoked, unfinished = stock.serving(place, fields, pins), stock.revoked(place), defaultdict(list)
        for job in others:
            if job.works_at(place) and (not pins or job.request["intrinsics"] == pins):
                unfinished[job.function_id].append(job)

        def covered(layer: StoredLayer) -> LayerCoverage:
            function_id, values = layer.job.function_id, layer.job.values_of_m
            by_m = serving[function_id]
            kernels = {m: by_m[m] for m in values if m in by_m}
            unserved = {m: revoked[function_id].get(m) for m in values if m not in kernels}
            job = _job_for(layer, place, unfinished[function_id], served=not unserved)
            return LayerCoverage(layer, kernels, unserved, job)

        return cls(list(map(covered, layers)), tuned_on, place, pins)

    @cached_property
    def lacking(self) -> list[LayerCoverage]:
        return [layer for layer in self.layers if layer.unserved]

    @property
    def idle(self) -> list[LayerCoverage]:
        """The layers that lack a kernel, and that no job is working on."""
        return [layer for layer in self.lacking if not layer.tuning]


def _home(layers: Sequence[StoredLayer], tuned_on: Sequence[Place]) -> Place:
    """A job that the store answered, or that still waits, may name no GPU."""
    first = layers[0].job
    asked = Place(first.arch, None if first.draft else next((layer.job.gpu for layer in layers if layer.job.gpu), None))
    if asked.gpu or (first.draft and asked in tuned_on):
        return asked
    return next((place for place in tuned_on if place.arch == first.arch), asked)


def _job_for(layer: StoredLayer, place: Place, unfinished: Sequence[JobSummary], *, served: bool) -> JobSummary | None:
    """Any job for the same workloads counts while the layer needs it, since tuning on another GPU changes no layer."""
    own = layer.job if layer.job.works_at(place) else None
    same = [job for job in unfinished if job.values_of_m == layer.job.values_of_m]
    if own and own.open:
        return own
    if served:  # but a job that has just stored its last kernel has yet to race the spans
        racing = (job for job in same if job.state == "running" and not job.request["retune"])
        return next(racing, own if own and own.state == "succeeded" else None)
    return max(same, key=lambda job: job.open, default=own)


class Status(NamedTuple):
    """What a list says of a model, on the GPU that its jobs ran on."""

    model: ModelSummary
    tuning: int  # layers
    unserved: int
    drafts: bool


def newest(session: Session, offset: int, limit: int) -> list[Status]:
    models = store.newest(session, offset, limit)
    one_gpu = all(model.one_gpu for model in models) or len(statistics.gpus(session)) == 1
    return [_status(session, model, one_gpu=one_gpu) for model in models]


def _status(session: Session, model: ModelSummary, *, one_gpu: bool) -> Status:
    """Looks at the kernels only of layers that may lack one, since a list is polled and a model may have thousands."""
    if model.open:
        return Status(model, model.open, 0, drafts=False)
    if not (layers := store.layers(session, model.id, only_in_doubt=one_gpu or model.one_gpu)):
        return Status(model, 0, 0, drafts=False)
    coverage = Coverage.of(session, layers)
    tuning = sum(layer.tuning for layer in coverage.layers)
    return Status(model, tuning, len(coverage.idle), drafts=not coverage.place.gpu)

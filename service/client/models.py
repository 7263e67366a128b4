"""Gives a model that a program tunes its page in the dashboard."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from gemmsmith.service.client.urls import without_secrets
from gemmsmith.service.models.schemas import Engine, Layer, ModelRequest
from gemmsmith.service.schemas import Job
from gemmsmith.tuner.workload.spec import Spec

if TYPE_CHECKING:
    from gemmsmith.service.client.rest import Client


class LayerOutline(NamedTuple):
    name: str  # unique in its model, and printable
    function: str  # the name of its spec, which other layers may share
    calls: int | None = None  # in one pass, if that is known


@dataclass(frozen=True)
class ModelOutline:
    name: str
    layers: Sequence[LayerOutline]
    left_out: Sequence[str] = ()  # what else it has, and why that is not tuned
    engine: Engine | None = None

    def job_fields(self, spec: Spec) -> dict[str, object]:
        """The spec's fields, under the name of the first layer that has it."""
        names = (layer.name for layer in self.layers if layer.function == spec.name)
        return spec.fields() | {"name": next(names, spec.name)}


def add_pages(client: "Client", model: ModelOutline, submitted: Iterable[tuple[Spec, Job]]) -> list[str]:
    """One for each architecture or GPU that the jobs ask for. Returns their paths."""
    by_place: dict[object, dict[str, str]] = defaultdict(dict)
    for spec, job in submitted:
        by_place[job.arch, job.gpu][spec.name] = job.id
    paths = []
    for job_ids in by_place.values():
        layers = [Layer(name=name, job_id=job_ids[function], count=calls) for name, function, calls in model.layers]
        request = ModelRequest.of(model.name, layers, model.left_out, model.engine)
        paths.append(client.add_model(**request.model_dump()))
    return paths


def whereabouts(path: str, server: str | None) -> str:
    """Of a page, in words for a message."""
    return without_secrets(server).rstrip("/") + path if server else f"{path} of `gemmsmith serve`"

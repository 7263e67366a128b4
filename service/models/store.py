"""Models and their layers in the database."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Row, func, select
from sqlalchemy.orm import Session

from gemmsmith.service.errors import NotFound
from gemmsmith.service.jobs import store as jobs
from gemmsmith.service.jobs.queries import GPU, SUMMARY, JobSummary
from gemmsmith.service.kernels.inventory import may_have_lost_a_kernel
from gemmsmith.service.models.schemas import Model, ModelRequest
from gemmsmith.service.schemas import OPEN_STATES
from gemmsmith.service.store.database import insert
from gemmsmith.service.store.tables import JobRow, LayerRow, ModelRow, now
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.fields import digest

_WORK = ("arch", "gpu", "intrinsics", "draft")  # of a request: what it asks for, and not how hard to look


class StoredLayer(NamedTuple):
    name: str
    calls: int | None  # in one pass, if the file says
    joined: bool
    job: JobSummary  # which has its workloads


class ModelSummary(NamedTuple):
    id: str
    name: str
    created_at: datetime
    place: str  # the GPU or architecture that it asked for
    layers: int
    open: int  # layers whose own jobs are
    left_out: int
    one_gpu: bool  # all its jobs ran on the same model


def record(session: Session, request: ModelRequest, began: datetime | None = None) -> Model:
    """The same layers under the same name are one model, which then has their latest jobs.

    A job was joined if it is older than `began`, or has the name of no layer.
    """
    names = Counter(layer.name for layer in request.layers)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise InvalidInput("layers", f"two are named {repeated[0]!r}; give one of them with the sum of their counts")
    if odd := [name for name in names if not name.isprintable() or name != name.strip()]:  # no function could have it
        raise InvalidInput("layers", f"the name {odd[0]!r} should be printable, with no space at either end")
    layers = [(layer, jobs.row_of(session, layer.job_id)) for layer in request.layers]
    model_id = digest([request.name, *([layer.name, layer.count, _work(job)] for layer, job in layers)])[:32]
    insert(session, ModelRow, replace=True, id=model_id, created_at=now(), **request.model_dump(exclude={"layers"}))
    for position, (layer, job) in enumerate(layers):
        joined = job.name not in names or bool(began and job.created_at < began)
        insert(
            session, LayerRow, replace=True, model_id=model_id, position=position, joined=joined, **layer.model_dump()
        )
    return Model(id=model_id, url=f"/models/{model_id}")


def _work(job: JobRow) -> list[object]:
    return [job.function_id, job.request["workload"]["m"], *(job.request[key] for key in _WORK)]


def row_of(session: Session, model_id: str) -> ModelRow:
    if not (row := session.get(ModelRow, model_id)):
        raise NotFound(f"no model has the id {model_id}")
    return row


def layers(session: Session, model_id: str, *, only_in_doubt: bool = False) -> list[StoredLayer]:
    """A layer is in doubt unless its job succeeded, and every kernel that its function has had is still good."""
    query = select(LayerRow.name, LayerRow.count, LayerRow.joined, *SUMMARY).join_from(LayerRow, JobRow)
    if only_in_doubt:
        query = query.where((JobRow.state != "succeeded") | JobRow.draft | may_have_lost_a_kernel(JobRow.function_id))
    rows = session.connection().execute(query.where(LayerRow.model_id == model_id).order_by(LayerRow.position))
    return [StoredLayer(name, calls, joined, JobSummary(*job)) for name, calls, joined, *job in rows]


def newest(session: Session, offset: int, limit: int) -> list[ModelSummary]:
    order = ModelRow.created_at.desc(), ModelRow.id
    one_gpu = (func.count(GPU) == func.count()) & (func.min(GPU) == func.max(GPU))
    page = select(ModelRow.id).order_by(*order).offset(offset).limit(limit)
    query = (
        select(ModelRow.id, ModelRow.name, ModelRow.created_at, func.min(func.coalesce(JobRow.gpu, JobRow.arch)))
        .add_columns(func.count(), func.count().filter(JobRow.state.in_(OPEN_STATES)))
        .add_columns(func.json_array_length(ModelRow.left_out), one_gpu)
        .join_from(ModelRow, LayerRow)
        .join(JobRow)
        .where(ModelRow.id.in_(page))
        .group_by(ModelRow.id)
    )
    return list(map(ModelSummary._make, session.execute(query.order_by(*order))))


def layers_with(session: Session, function_id: str, limit: int) -> Sequence[Row[str, str, str]]:
    """For each layer that has this function, its model's id and name and then its own name."""
    query = select(ModelRow.id, ModelRow.name, LayerRow.name).join(LayerRow).join(JobRow)
    query = query.where(JobRow.function_id == function_id).order_by(ModelRow.created_at.desc(), LayerRow.position)
    return session.execute(query.limit(limit)).all()

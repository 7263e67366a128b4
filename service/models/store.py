"""Models and their layers in the database."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import Row, func, select, update
from sqlalchemy.orm import Session

from gemmsmith.service.errors import NotFound
from gemmsmith.service.jobs import store as jobs
from gemmsmith.service.models.schemas import Model, ModelRequest
from gemmsmith.service.schemas import OPEN_STATES
from gemmsmith.service.store.database import insert
from gemmsmith.service.store.tables import JobRow, LayerRow, ModelRow, now
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.fields import digest

_WORK = ("arch", "gpu", "intrinsics", "draft")  # of a request: what it asks for, and not how hard to look


def record(session: Session, request: ModelRequest, began: datetime | None = None) -> Model:
    """The same layers under the same name are one model, which then follows their latest jobs.

    A job was joined if it is older than `began`, or has the name of no layer.
    """
    names = Counter(layer.name for layer in request.layers)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise InvalidInput("layers", f"two are named {repeated[0]!r}; give one of them with the sum of their counts")
    if odd := [name for name in names if not name.isprintable() or name != name.strip()]:  # no function could have it
        raise InvalidInput("layers", f"the name {odd[0]!r} should be printable, with no space at either end")
    layers = [(layer, jobs.row_of(session, layer.job_id)) for layer in request.layers]
    model_id = digest([request.name, *([layer.name, layer.count, _work(job)] for layer, job in layers)])[:32]
    insert(session, ModelRow, replace=True, id=model_id, name=request.name, left_out=request.left_out, created_at=now())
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


def layers(session: Session, model_id: str) -> Sequence[tuple[LayerRow, JobRow]]:
    query = select(LayerRow, JobRow).join(JobRow).where(LayerRow.model_id == model_id).order_by(LayerRow.position)
    return [(layer, job) for layer, job in session.execute(query)]


def newest(session: Session, offset: int, limit: int) -> list[Row[Any]]:
    """Each with a count of its layers, and of those whose jobs are open or did not succeed."""
    page = select(ModelRow.id).order_by(ModelRow.created_at.desc(), ModelRow.id).offset(offset).limit(limit)
    query = (
        select(ModelRow.id, ModelRow.name, ModelRow.created_at, func.count().label("layers"))
        .add_columns(func.count().filter(JobRow.state.in_(OPEN_STATES)).label("open"))
        .add_columns(func.count().filter(JobRow.state.in_(("failed", "cancelled"))).label("stopped"))
        .add_columns(func.min(func.coalesce(JobRow.gpu, JobRow.arch)).label("place"))
        .join_from(ModelRow, LayerRow)
        .join(JobRow)
        .where(ModelRow.id.in_(page))
        .group_by(ModelRow.id)
    )
    return list(session.execute(query.order_by(ModelRow.created_at.desc(), ModelRow.id)))


def layers_with(session: Session, function_id: str, limit: int) -> Sequence[Row[str, str, str]]:
    """For each layer that has this function, its model's id and name and then its own name."""
    query = select(ModelRow.id, ModelRow.name, LayerRow.name).join(LayerRow).join(JobRow)
    query = query.where(JobRow.function_id == function_id).order_by(ModelRow.created_at.desc(), LayerRow.position)
    return session.execute(query.limit(limit)).all()


def follow(session: Session, model_id: str, name: str, job_id: str) -> None:
    """Gives a layer a new job."""
    session.execute(update(LayerRow).filter_by(model_id=model_id, name=name).values(job_id=job_id, joined=False))

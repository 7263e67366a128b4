"""Submitting a file. The browser sends it for the preview and again to tune it, so nothing is kept in between."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from starlette.datastructures import UploadFile

from gemmsmith.models.rows import Options
from gemmsmith.service.dashboard import form
from gemmsmith.service.dashboard.pages import PageRoute, redirect, render
from gemmsmith.service.dashboard.submit import Posted, attached_gpus
from gemmsmith.service.errors import Forbidden, ServiceError
from gemmsmith.service.glossary import Field, workload_fields
from gemmsmith.service.http.requester import Requester
from gemmsmith.service.http.web import Db
from gemmsmith.service.imports.files import Imported, read_file
from gemmsmith.service.jobs.submit import submit
from gemmsmith.service.models import store
from gemmsmith.service.models.schemas import Layer, ModelRequest
from gemmsmith.service.schemas import JobRequest
from gemmsmith.service.store import registry
from gemmsmith.service.store.database import Database
from gemmsmith.service.store.tables import now
from gemmsmith.service.store.tokens import Caller
from gemmsmith.tuner.errors import InvalidInput

router = APIRouter(prefix="/submit/file", route_class=PageRoute)

SHOWN = 200  # rows of each table

FILE = Field("file", "A model's config.json, workload CSV or JSON, a profiler trace, or another tool's table or log")
MODEL = Field("model", "The title of its page", default="the file's name")


@dataclass(frozen=True)
class File:
    name: str
    data: bytes


async def _file(request: Request) -> File:
    upload = (await request.form()).get("file")
    return File(upload.filename or "", await upload.read()) if isinstance(upload, UploadFile) else File("", b"")


Upload = Annotated[File, Depends(_file)]


@router.get("")
def upload_page(request: Request, database: Db) -> Response:
    gpus = attached_gpus(database)
    fields = {"overrides": _overrides(), "others": form.other_fields(), "options": form.job_fields(gpus)}
    return render(request, "upload.html", gpus=gpus, file=FILE, model=MODEL, **fields)


@router.post("/preview")
def preview(request: Request, database: Db, values: Posted, file: Upload) -> Response:
    imported = None
    try:
        imported = _read(file, values)
        _job_options(database, values)
    except InvalidInput as error:
        return _preview(request, imported, error)
    return _preview(request, imported)


@router.post("")
def tune_all(request: Request, database: Db, values: Posted, file: Upload, caller: Requester) -> Response:
    """A workload that is refused does not hold the others back. Sending the file again joins the jobs already made."""
    imported, began = None, now()
    try:
        imported = _read(file, values)
        layers, refusals = _submit_each(caller, database, imported, _job_options(database, values))
        if not layers:
            raise InvalidInput("file", f"none of it can be tuned. {[*refusals, *imported.reasons][0]}")
    except InvalidInput as error:
        return _preview(request, imported, error)
    model = ModelRequest.of(values.get("model") or file.name, layers, [*imported.reasons, *refusals])
    with database.transaction() as session:
        return redirect(request, store.record(session, model, began).url)


def _submit_each(
    caller: Caller, database: Database, imported: Imported, options: JobRequest
) -> tuple[list[Layer], list[str]]:
    layers, refusals = [], []
    for index, spec in enumerate(imported.specs):
        try:
            job = submit(database, options.model_copy(update={"workload": spec.fields()}), caller)
        except (InvalidInput, Forbidden) as error:
            refusals.append(f"{spec.name}: {error}")
        except ServiceError as error:  # the queue is full, or the token's GPU time is taken
            refusals += [f"{spec.name}: {error}" for spec in imported.specs[index:]]
            break
        else:
            layers.append(Layer(name=spec.name, job_id=job.id, count=imported.counts.get(spec.name)))
    return layers, refusals


def _overrides() -> list[Field]:
    return [
        workload_fields()["m"],
        Field("dtype", choices=workload_fields()["dtype"].choices, default="the file's"),
        Field("tp", "GPUs that a model's layers are divided among", default="1"),
        Field("fuse", "A model's q, k and v as one layer, and so gate and up", checkbox=True),
        Field("experts", "A model's experts as one top_k workload", checkbox=True),
        Field("ep", "GPUs that those experts are divided among", default="1"),
    ]


def _read(file: File, values: Mapping[str, str]) -> Imported:
    tp, ep = _gpus(values, "tp") or 1, _gpus(values, "ep")
    return read_file(file.data, Options(form.workload_of(values), tp, "fuse" in values, "experts" in values, ep))


def _gpus(values: Mapping[str, str], name: str) -> int | None:
    if name in values and not re.fullmatch(r"[1-9][0-9]{0,5}", values[name]):
        raise InvalidInput(name, "should be a whole number of GPUs, from 1")
    return int(values[name]) if name in values else None


def _job_options(database: Database, values: Mapping[str, str]) -> JobRequest:
    options = form.request_of(values, {})
    with database.transaction() as session:
        registry.resolve_arch(session, options.arch, options.gpu, default=options.draft)
    return options


def _preview(request: Request, imported: Imported | None, error: InvalidInput | None = None) -> Response:
    """Also replaces the note of every field. An error that names none of them is about the file."""
    fields = {field.name: field for field in (FILE, *_overrides(), *form.other_fields(), *form.job_fields([]))}
    wrong = error and fields.get(error.field, FILE)
    notes = [(field, error if field is wrong else None) for field in fields.values()]
    jobs = {spec.workloads: spec.name for spec in reversed(imported.specs if imported else [])}  # named by the first
    return render(request, "preview.html", shown=SHOWN, notes=notes, imported=imported, jobs=jobs)

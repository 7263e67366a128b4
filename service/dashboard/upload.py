"""Submitting a file. The browser sends it for the preview and again to tune it, so nothing is kept in between."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from starlette.datastructures import UploadFile

from gemmsmith.models.reader import ENGINES
from gemmsmith.models.rows import Options
from gemmsmith.service.dashboard import form
from gemmsmith.service.dashboard.pages import PageRoute, redirect, render
from gemmsmith.service.dashboard.submit import Posted, attached_gpus
from gemmsmith.service.errors import Forbidden, ServiceError
from gemmsmith.service.glossary import Field, workload_fields
from gemmsmith.service.http.requester import Requester
from gemmsmith.service.http.web import Db
from gemmsmith.service.imports.files import Imported, read_file
from gemmsmith.service.jobs.submit import check_tunable, submit
from gemmsmith.service.models import store
from gemmsmith.service.models.schemas import Engine, Layer, ModelRequest
from gemmsmith.service.schemas import JobRequest
from gemmsmith.service.store import registry
from gemmsmith.service.store.database import Database
from gemmsmith.service.store.tables import now
from gemmsmith.service.store.tokens import Caller
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.spec import Spec

router = APIRouter(prefix="/submit/file", route_class=PageRoute)

SHOWN = 200  # rows of each table

FILE = Field("file", "A model's config.json, workload CSV or JSON, a profiler trace, or another tool's table or log")
QUANTISER = Field("quantiser", "Only if the checkpoint has an hf_quant_config.json or a quantize_config.json")


@dataclass(frozen=True)
class Upload:
    name: str
    data: bytes
    quantiser: bytes | None


async def _upload(request: Request) -> Upload:
    sent = await request.form()
    file, quantiser = sent.get(FILE.name), sent.get(QUANTISER.name)
    name, data = (file.filename or "", await file.read()) if isinstance(file, UploadFile) else ("", b"")
    return Upload(
        name, data, await quantiser.read() if isinstance(quantiser, UploadFile) and quantiser.filename else None
    )


Uploaded = Annotated[Upload, Depends(_upload)]


@dataclass(frozen=True)
class UploadPlan:
    """What tuning a file would do, which the preview shows and the button follows."""

    imported: Imported
    engine: Engine | None
    specs: list[Spec]
    left_out: list[str]

    @classmethod
    def read(cls, upload: Upload, values: Mapping[str, str]) -> "UploadPlan":
        tp, ep, engine = _gpus(values, "tp") or 1, _gpus(values, "ep"), values.get("for")
        options = Options(form.workload_of(values), tp, "fuse" in values, "experts" in values, ep, engine)
        imported = read_file(upload.data, options, upload.quantiser)
        return cls(imported, Engine.of(engine, tp, ep), imported.specs, imported.reasons)

    def checked(self, database: Database, job: JobRequest) -> "UploadPlan":
        """Without the layers that the job's architecture or intrinsics cannot serve. A check takes milliseconds,
        so those that the preview does not list get theirs when they are submitted.
        """
        with database.transaction() as session:
            arch = registry.resolve_arch(session, job.arch, job.gpu, default=job.draft)
        specs, refusals = [], []
        for spec in self.specs[:SHOWN]:
            try:
                check_tunable(spec, arch, job.intrinsics)
            except InvalidInput as error:
                refusals.append(f"{spec.name}: {error}")
            else:
                specs.append(spec)
        return replace(self, specs=specs + self.specs[SHOWN:], left_out=[*self.left_out, *refusals])


@router.get("")
def upload_page(request: Request, database: Db) -> Response:
    """The query fills the form in."""
    gpus, values = attached_gpus(database), form.filled(request.query_params)
    fields = {"of_model": _of_model(), "overrides": _overrides(), "options": form.job_fields(gpus)}
    return render(request, "upload.html", gpus=gpus, values=values, file=FILE, quantiser=QUANTISER, **fields)


@router.post("/preview")
def preview(request: Request, database: Db, values: Posted, upload: Uploaded) -> Response:
    plan = None
    try:
        plan = UploadPlan.read(upload, values)
        return _preview(request, values, plan.checked(database, form.request_of(values, {})))
    except InvalidInput as error:
        return _preview(request, values, plan, error)


@router.post("")
def tune_all(request: Request, database: Db, values: Posted, upload: Uploaded, caller: Requester) -> Response:
    """A workload that is refused does not hold the others back. Sending the file again joins the jobs already made."""
    plan, began = None, now()
    try:
        plan = UploadPlan.read(upload, values)
        plan = plan.checked(database, job := form.request_of(values, {}))
        layers, refusals = _submit(database, plan, job, caller)
        if not layers:
            raise InvalidInput("file", f"none of it can be tuned. {[*refusals, *plan.left_out][0]}")
    except InvalidInput as error:
        return _preview(request, values, plan, error)
    model = ModelRequest.of(values.get("model") or upload.name, layers, [*plan.left_out, *refusals], plan.engine)
    with database.transaction() as session:
        return redirect(request, store.record(session, model, began).url)


def _submit(database: Database, plan: UploadPlan, options: JobRequest, caller: Caller) -> tuple[list[Layer], list[str]]:
    layers, refusals = [], []
    for index, spec in enumerate(plan.specs):
        try:
            job = submit(database, options.model_copy(update={"workload": spec.fields()}), caller)
        except (InvalidInput, Forbidden) as error:
            refusals.append(f"{spec.name}: {error}")
        except ServiceError as error:  # the queue is full, or the token's GPU time is taken
            refusals += [f"{spec.name}: {error}" for spec in plan.specs[index:]]
            break
        else:
            layers.append(Layer(name=spec.name, job_id=job.id, count=plan.imported.counts.get(spec.name)))
    return layers, refusals


def _of_model() -> list[Field]:
    return [
        Field("model", "The title of its page", default="the file's name"),
        *(_override(workload_fields()[name]) for name in ("m", "dtype")),
        Field("for", "The very functions that this engine asks for", tuple(ENGINES), default="any program"),
        Field("tp", "GPUs that a model's layers are divided among", default="1"),
        Field("ep", "GPUs that its experts are divided among", default="1"),
        Field("fuse", "A model's q, k and v as one layer, and so gate and up", checkbox=True),
        Field("experts", "A model's experts as one top_k workload", checkbox=True),
    ]


def _overrides() -> list[Field]:
    return list(map(_override, form.other_fields()))


def _override(field: Field) -> Field:
    """Leaving it empty keeps the file's value, so the field's own default must be a choice, and so must false."""
    return replace(
        field, default="the file's", choices=("true", "false") if field.checkbox else field.choices, checkbox=False
    )


def _gpus(values: Mapping[str, str], name: str) -> int | None:
    if name in values and not re.fullmatch(r"[1-9][0-9]{0,5}", values[name]):
        raise InvalidInput(name, "should be a whole number of GPUs, from 1")
    return int(values[name]) if name in values else None


def _preview(
    request: Request, values: Mapping[str, str], plan: UploadPlan | None, error: InvalidInput | None = None
) -> Response:
    """Also replaces the note of every field. An error that names none of them is about the file."""
    fields = {field.name: field for field in (FILE, QUANTISER, *_of_model(), *_overrides(), *form.job_fields([]))}
    error = error and form.as_typed(error, values)
    wrong = error and fields.get(error.field, FILE)
    notes = [(field, error if field is wrong else None) for field in fields.values()]
    jobs = {spec.workloads: spec.name for spec in reversed(plan.specs if plan else [])}  # named by the first
    return render(request, "preview.html", shown=SHOWN, notes=notes, plan=plan, jobs=jobs)

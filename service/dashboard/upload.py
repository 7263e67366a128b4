"""Submitting a file. The browser sends it for the preview and again to tune it, so nothing is kept in between."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import APIRouter, File, Request, Response

from gemmsmith.service.dashboard import form
from gemmsmith.service.dashboard.pages import PageRoute, redirect, render
from gemmsmith.service.dashboard.submit import Posted, attached_gpus
from gemmsmith.service.errors import ServiceError
from gemmsmith.service.http.web import Db
from gemmsmith.service.imports.files import Imported, read_file
from gemmsmith.service.imports.rows import Options
from gemmsmith.service.jobs.submit import submit
from gemmsmith.service.store import registry
from gemmsmith.tuner.errors import InvalidInput

router = APIRouter(prefix="/submit/file", route_class=PageRoute)

SHOWN = 200  # rows of each table

Upload = Annotated[bytes, File()]


@router.get("")
def upload_page(request: Request, database: Db) -> Response:
    gpus = attached_gpus(database)
    fields = {"file": form.FILE, "overrides": form.FILE_FIELDS, "options": form.job_fields(gpus)}
    return render(request, "upload.html", gpus=gpus, **fields)


@router.post("/preview")
def preview(request: Request, values: Posted, file: Upload = b"") -> Response:
    try:
        return _preview(request, imported=_read(file, values))
    except InvalidInput as error:
        return _preview(request, error=error)


@router.post("")
def tune_all(request: Request, database: Db, values: Posted, file: Upload = b"") -> Response:
    """A workload that is refused does not hold the others back. Sending the file again joins the jobs already made."""
    imported = None
    try:
        imported = _read(file, values)
        options = form.request_of(values, {})
        with database.transaction() as session:
            registry.resolve_arch(session, options.arch, options.gpu, default=options.draft)
    except InvalidInput as error:
        return _preview(request, imported=imported, error=error)
    refused: dict[str, str] = {}
    for index, spec in enumerate(imported.specs):
        try:
            submit(database, request.app.state.queue, options.model_copy(update={"workload": spec.fields()}))
        except InvalidInput as error:
            refused[spec.name] = str(error)
        except ServiceError as error:  # the queue is full
            refused |= {each.name: str(error) for each in imported.specs[index:]}
            break
    return _preview(request, imported=imported, refused=refused) if refused else redirect(request, "/jobs")


def _read(data: bytes, values: Mapping[str, str]) -> Imported:
    tp = values.get("tp", "1")
    if not re.fullmatch(r"[1-9][0-9]{0,5}", tp):
        raise InvalidInput("tp", "should be a whole number of GPUs, from 1")
    return read_file(data, Options(form.workload_of(values), int(tp), "fuse" in values))


def _preview(request: Request, error: InvalidInput | None = None, **found: Any) -> Response:
    """Also replaces the note of every field. An error that names none of them is about the file."""
    fields = {each.name: each for each in (form.FILE, *form.FILE_FIELDS, *form.job_fields([]))}
    wrong = error and fields.get(error.field, form.FILE)
    notes = [(each, error if each is wrong else None) for each in fields.values()]
    return render(request, "preview.html", shown=SHOWN, notes=notes, **{"imported": None, "refused": {}} | found)

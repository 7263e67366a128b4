"""/v1/imports"""

from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool

from gemmsmith.models.rows import Options
from gemmsmith.service.http.web import other_parameters
from gemmsmith.service.imports.files import read_file
from gemmsmith.service.imports.schemas import Import
from gemmsmith.service.imports.workload_csv import flat

router = APIRouter(prefix="/v1/imports", tags=["imports"])

_FILE = {"required": True, "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


@router.post("", openapi_extra={"requestBody": _FILE})
async def import_file(
    request: Request,
    tp: Annotated[int, Query(ge=1)] = 1,
    fuse: bool = False,
    experts: bool = False,
    ep: Annotated[int | None, Query(ge=1)] = None,
    engine: Annotated[str | None, Query(alias="for")] = None,
) -> Import:
    """The body is the file. Other parameters are fields of a workload, and override the file's. Stores nothing."""
    options = Options(other_parameters(request, "tp", "fuse", "experts", "ep", "for"), tp, fuse, experts, ep, engine)
    data = await request.body()

    def read() -> Import:
        found = read_file(data, options)
        return Import(format=found.format, workloads=flat(found.specs), left_out=found.left_out, notes=found.notes)

    return await run_in_threadpool(read)

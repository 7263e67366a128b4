"""/v1/imports"""

from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool

from gemmsmith.service.http.web import other_parameters
from gemmsmith.service.imports.files import read_file
from gemmsmith.service.imports.rows import Options
from gemmsmith.service.imports.schemas import Import
from gemmsmith.service.imports.workload_csv import flat

router = APIRouter(prefix="/v1/imports", tags=["imports"])

_FILE = {"required": True, "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


@router.post("", openapi_extra={"requestBody": _FILE})
async def import_file(request: Request, tp: Annotated[int, Query(ge=1)] = 1, fuse: bool = False) -> Import:
    """The body is the file. Other parameters are fields of a workload, and override the file's. Stores nothing."""
    options, data = Options(other_parameters(request, "tp", "fuse"), tp, fuse), await request.body()

    def read() -> Import:
        imported = read_file(data, options)
        return Import(format=imported.format, workloads=flat(imported.specs), left_out=imported.left_out)

    return await run_in_threadpool(read)

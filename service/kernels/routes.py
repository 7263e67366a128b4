"""/v1/kernels"""

from collections.abc import Collection

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from sqlalchemy.orm import Session

from gemmsmith.intrins.arch import ARCHS, Arch
from gemmsmith.service.catalogue import checked_arch, checked_device
from gemmsmith.service.http import access
from gemmsmith.service.http.openapi import workload_query
from gemmsmith.service.http.web import Cursor, Db, Limit, blob_response, other_parameters, page
from gemmsmith.service.kernels import best, rebuild, revocation, store
from gemmsmith.service.schemas import Page, Revocation, Text
from gemmsmith.service.store import registry
from gemmsmith.service.store.batching import Batcher
from gemmsmith.service.store.database import Database
from gemmsmith.service.store.tables import KernelRow
from gemmsmith.tuner.manifest.format import Manifest
from gemmsmith.tuner.workload.fields import Workload

router = APIRouter(prefix="/v1/kernels", tags=["kernels"])


class _Wanted(BaseModel):
    arch: Text | None = None
    gpu: Text | None = None
    intrinsic: list[Text] = []
    allow_draft: bool = False


def candidate_reader(database: Database) -> Batcher[str, list[best.Candidate]]:
    def load(workload_ids: Collection[str]) -> dict[str, list[best.Candidate]]:
        with database.reading() as connection:
            return best.candidates(connection, workload_ids)

    return Batcher(load)


@router.get("/best", response_model=Manifest, openapi_extra=workload_query(_Wanted))
async def get_best(request: Request) -> Response:
    """Matches `m` exactly, and never starts a job. Prefers a kernel that was measured on `gpu`."""
    # Every build asks this, so a hit stays on the event loop, and skips FastAPI's parsing and serialising.
    workload, wanted = _read_query(request)
    among: list[best.Candidate] = await request.app.state.candidates.get(workload.id)
    device = checked_device(wanted.arch) if wanted.arch else _stored_arch(among, wanted)
    chosen = device and best.choose_for(device, among, workload, wanted.gpu, wanted.intrinsic, wanted.allow_draft)
    if not (device and chosen and chosen.served):
        database = request.app.state.database
        device, chosen = await run_in_threadpool(_choose_or_explain, database, among, workload, device, wanted)
    return Response(best.document(chosen, wanted.gpu, device.name), media_type="application/json")


def _read_query(request: Request) -> tuple[Workload, _Wanted]:
    fields = other_parameters(request, "intrinsic", "name")
    own = {name: fields.pop(name) for name in ("arch", "gpu", "allow_draft") if name in fields}
    try:
        wanted = _Wanted.model_validate(own | {"intrinsic": request.query_params.getlist("intrinsic")})
    except ValidationError as error:
        raise RequestValidationError(
            [problem | {"loc": ("query", *problem["loc"])} for problem in error.errors()]
        ) from None
    return Workload.parse(fields), wanted


def _stored_arch(among: list[best.Candidate], wanted: _Wanted) -> Arch | None:
    """The one that the stored kernels imply. A model's measurements tell its architecture when no worker has it."""
    archs = {candidate.arch for candidate in among if wanted.gpu in (None, candidate.gpu)}
    return ARCHS.get(archs.pop()) if len(archs) == 1 else None


def _choose_or_explain(
    database: Database, among: list[best.Candidate], workload: Workload, device: Arch | None, wanted: _Wanted
) -> tuple[Arch, best.Candidate]:
    with database.transaction() as session:
        device = device or registry.resolve_arch(session, None, wanted.gpu, default=True)
        if not (chosen := best.choose_for(device, among, workload, wanted.gpu, wanted.intrinsic, wanted.allow_draft)):
            raise best.miss(session, workload, device.name, wanted.intrinsic)
        store.mark_served(session, [chosen.id])
        return device, chosen


@router.get("")
def list_kernels(database: Db, arch: Text | None = None, limit: Limit = 100, cursor: Cursor = None) -> Page[Manifest]:
    """Newest first."""
    filters = {"arch": checked_arch(arch).name} if arch else {}
    with database.transaction() as session:
        return page(store.newest(session, limit + 1, cursor, **filters), limit, lambda manifest: manifest.id)


@router.get("/{kernel_id}")
def get_kernel(kernel_id: Text, database: Db, gpu: Text | None = None) -> Manifest:
    """With the figures from `gpu` if there are any, and otherwise the latest."""
    with database.transaction() as session:
        return store.manifest_of(session, _served(session, kernel_id), gpu)


@router.get("/{kernel_id}/binary", response_class=Response)
def get_binary(kernel_id: Text, request: Request, database: Db) -> Response:
    with database.transaction() as session:
        sha256 = _served(session, kernel_id).cubin_sha256
        return blob_response(request, sha256, rebuild.read(session, sha256))


@router.get("/{kernel_id}/source", response_class=Response)
def get_source(kernel_id: Text, request: Request, database: Db) -> Response:
    with database.transaction() as session:
        sha256 = _served(session, kernel_id).source_sha256
        return blob_response(request, sha256, rebuild.read(session, sha256), "text/plain")


@router.post("/{kernel_id}/revoke")
def revoke_kernel(kernel_id: Text, body: Revocation, request: Request, database: Db) -> Manifest:
    """Revokes every kernel with its cubin. None is ever best again. A fetch by id says who revoked it, and why."""
    return revocation.revoke(database, kernel_id, access.demand(request, "admin").name, body.reason)


def _served(session: Session, kernel_id: str) -> KernelRow:
    row = store.row_of(session, kernel_id)
    store.mark_served(session, [kernel_id])
    return row

"""/v1/kernels"""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from sqlalchemy import select

from gemmsmith.service import access, blobs
from gemmsmith.service.catalogue import checked_arch
from gemmsmith.service.kernels import best, store
from gemmsmith.service.schemas import Page, Revocation, Text
from gemmsmith.service.tables import KernelRow
from gemmsmith.service.web import Cursor, Db, Limit, other_parameters, page
from gemmsmith.service.workers import registry
from gemmsmith.tuner.manifest import Manifest
from gemmsmith.tuner.workload import Workload

router = APIRouter(prefix="/v1/kernels", tags=["kernels"])


@router.get("")
def list_kernels(database: Db, arch: Text | None = None, limit: Limit = 100, cursor: Cursor = None) -> Page[Manifest]:
    """Newest first."""
    filters = {"arch": checked_arch(arch).name} if arch else {}
    with database.transaction() as session:
        return page(store.newest(session, limit + 1, cursor, **filters), limit, lambda manifest: manifest.id)


@router.get("/best")
def get_best(
    request: Request,
    database: Db,
    arch: Text | None = None,
    gpu: Text | None = None,
    intrinsic: Annotated[list[Text] | None, Query()] = None,
    allow_draft: bool = False,
) -> Manifest:
    """The other parameters are the fields of a workload. Matches `m` exactly, and never starts a job."""
    workload = Workload.parse(other_parameters(request, "arch", "gpu", "intrinsic", "allow_draft", "name"))
    with database.transaction() as session:
        if not arch and not gpu:
            stored = session.scalars(select(KernelRow.arch).filter_by(workload_id=workload.id).distinct()).all()
            arch = stored[0] if len(stored) == 1 else None
        arch = registry.resolve_arch(session, arch, gpu, default=True).name
        if manifest := best.find(session, workload, arch, gpu, intrinsic or (), allow_draft=allow_draft):
            return manifest
        raise best.miss(session, workload, arch, intrinsic or ())


@router.get("/{kernel_id}")
def get_kernel(kernel_id: Text, database: Db, gpu: Text | None = None) -> Manifest:
    with database.transaction() as session:
        return store.manifest_of(session, store.row_of(session, kernel_id), gpu)


@router.post("/{kernel_id}/revoke")
def revoke_kernel(kernel_id: Text, body: Revocation, request: Request, database: Db) -> Manifest:
    """It is never best again. A fetch by id says who revoked it, and why."""
    with database.transaction() as session:
        return store.revoke(session, kernel_id, access.demand(request, "admin").name, body.reason)


@router.get("/{kernel_id}/binary", response_class=Response)
def get_binary(kernel_id: Text, request: Request, database: Db) -> Response:
    with database.transaction() as session:
        return blobs.respond(request, session, store.row_of(session, kernel_id).cubin_sha256)


@router.get("/{kernel_id}/source", response_class=Response)
def get_source(kernel_id: Text, request: Request, database: Db) -> Response:
    with database.transaction() as session:
        return blobs.respond(request, session, store.row_of(session, kernel_id).source_sha256, "text/plain")

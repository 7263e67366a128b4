"""/v1/bundles"""

from typing import Annotated

from fastapi import APIRouter, Query, Request

from gemmsmith.service.bundles import store
from gemmsmith.service.bundles.schemas import SHA256, Bundle, BundleRequest
from gemmsmith.service.http import access
from gemmsmith.service.http.web import Db
from gemmsmith.tuner.bundle.index import sha256

router = APIRouter(prefix="/v1/bundles", tags=["bundles"])


@router.post("")
def make_bundle(
    body: BundleRequest,
    request: Request,
    database: Db,
    temporary: Annotated[bool, Query(description="No lock or build will ask for it by its hash")] = False,
    pinned: Annotated[str | None, Query(pattern=SHA256, description="The hash that a lock has for it")] = None,
) -> Bundle:
    """Never starts a job. With the scope tune, the archive is kept for good unless it is `temporary`."""
    archive, index = store.restored(database, body, pinned) if pinned else store.made(database, body)
    if len(archive) > store.MAX_TEMPORARY_BYTES:
        access.demand(request, "tune")
    kept = store.save(database, archive, index, temporary=temporary or not request.state.caller.may("tune"))
    digest = sha256(archive)
    url = f"/v1/blobs/{digest}"
    return Bundle(sha256=digest, url=url, bytes=len(archive), functions=index.functions, temporary=not kept)

"""/v1/blobs"""

from fastapi import APIRouter, Request, Response
from sqlalchemy import select

from gemmsmith.service.bundles import store
from gemmsmith.service.http.web import Db, blob_response
from gemmsmith.service.kernels.rebuild import owns
from gemmsmith.service.kernels.store import mark_served
from gemmsmith.service.schemas import Text
from gemmsmith.service.store.tables import KernelRow

router = APIRouter(prefix="/v1/blobs", tags=["blobs"])


@router.get("/{sha256}", response_class=Response)
@router.head("/{sha256}", response_class=Response)
def get_blob(sha256: Text, request: Request, database: Db) -> Response:
    """Immutable bytes: a cubin, a source or a bundle."""
    owners = select(KernelRow.id).where(owns(sha256))
    with database.transaction() as session:
        mark_served(session, session.scalars(owners.order_by(KernelRow.served.desc()).limit(1)))  # one keeps the blob
        return blob_response(request, sha256, store.read(session, sha256))

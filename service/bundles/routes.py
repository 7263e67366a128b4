"""/v1/bundles"""

from fastapi import APIRouter

from gemmsmith.service.bundles.contents import functions_of, spans_of
from gemmsmith.service.bundles.schemas import Bundle, BundleRequest
from gemmsmith.service.http.web import Db
from gemmsmith.service.kernels import store
from gemmsmith.service.store import blobs
from gemmsmith.tuner.bundle.archive import to_archive
from gemmsmith.tuner.bundle.files import bundle_files
from gemmsmith.tuner.bundle.index import INDEX, Index

router = APIRouter(prefix="/v1/bundles", tags=["bundles"])


@router.post("")
def make_bundle(body: BundleRequest, database: Db) -> Bundle:
    """Never starts a job. The archive is kept for good."""
    with database.transaction() as session:
        functions = functions_of(session, body)
    files = bundle_files(functions, body.prefix, spans_of(body))
    archive, index = to_archive(files), Index.model_validate_json(files[INDEX])
    with database.transaction() as session:
        store.mark_served(session, (line.kernel_id for lines in index.functions.values() for line in lines))
        sha256 = blobs.put(session, archive)
    return Bundle(sha256=sha256, url=f"/v1/blobs/{sha256}", bytes=len(archive), functions=index.functions)

"""/v1/bundles"""

from fastapi import APIRouter, Request

from gemmsmith.service.bundles import store
from gemmsmith.service.bundles.contents import functions_of, spans_of
from gemmsmith.service.bundles.schemas import Bundle, BundleRequest
from gemmsmith.service.http.access import ANONYMOUS
from gemmsmith.service.http.web import Db
from gemmsmith.tuner.bundle.archive import to_archive
from gemmsmith.tuner.bundle.files import bundle_files
from gemmsmith.tuner.bundle.index import INDEX, Index, sha256

router = APIRouter(prefix="/v1/bundles", tags=["bundles"])


@router.post("")
def make_bundle(body: BundleRequest, request: Request, database: Db) -> Bundle:
    """Never starts a job. The archive is kept for good, unless only callers with no token have made it."""
    with database.transaction() as session:
        functions = functions_of(session, body)
    files = bundle_files(functions, body.prefix, spans_of(body))
    archive, index = to_archive(files), Index.model_validate_json(files[INDEX])
    kept = store.save(database, archive, index, anonymous=request.state.caller is ANONYMOUS)
    digest = sha256(archive)
    url = f"/v1/blobs/{digest}"
    return Bundle(sha256=digest, url=url, bytes=len(archive), functions=index.functions, temporary=not kept)

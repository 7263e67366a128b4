"""Immutable bytes, stored once under their hash."""

import hashlib

from fastapi import APIRouter, Request, Response
from sqlalchemy.orm import Session

from gemmsmith.service.database import insert
from gemmsmith.service.errors import NotFound
from gemmsmith.service.schemas import Text
from gemmsmith.service.tables import BlobRow
from gemmsmith.service.web import Db

router = APIRouter(prefix="/v1/blobs", tags=["blobs"])


def put(session: Session, data: bytes) -> str:
    sha256 = hashlib.sha256(data).hexdigest()
    insert(session, BlobRow, sha256=sha256, data=data)
    return sha256


def get(session: Session, sha256: str) -> bytes:
    if not (row := session.get(BlobRow, sha256)):
        raise NotFound(f"no blob has the hash {sha256}")
    return row.data


def respond(request: Request, session: Session, sha256: str, media_type: str = "application/octet-stream") -> Response:
    data = get(session, sha256)
    headers = {"ETag": f'"{sha256}"', "Cache-Control": "private, max-age=31536000, immutable"}
    if headers["ETag"] in request.headers.get("If-None-Match", ""):
        return Response(status_code=304, headers=headers)
    return Response(data, headers=headers, media_type=media_type)


@router.get("/{sha256}", response_class=Response)
@router.head("/{sha256}", response_class=Response)
def get_blob(sha256: Text, request: Request, database: Db) -> Response:
    with database.transaction() as session:
        return respond(request, session, sha256)

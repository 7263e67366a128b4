"""Immutable bytes, stored once under their hash."""

import hashlib

from fastapi import Request, Response
from sqlalchemy.orm import Session

from gemmsmith.service.errors import NotFound
from gemmsmith.service.store.database import insert
from gemmsmith.service.store.tables import BlobRow

LOCK = "blobs"  # `gc` holds it while it deletes kernels and blobs; whoever stores either, or refers to one, shares it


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

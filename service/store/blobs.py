"""Immutable bytes, stored once under their hash."""

import hashlib

from sqlalchemy import LargeBinary, cast, exists, select, update
from sqlalchemy.orm import Session

from gemmsmith.service.errors import NotFound, ServiceError
from gemmsmith.service.store.database import insert, share
from gemmsmith.service.store.tables import BlobRow, KernelRow

LOCK = "blobs"  # `gc` holds it while it deletes kernels and blobs; whoever stores either, or refers to one, shares it
IS_ARCHIVE = ~exists().where(KernelRow.cubin_sha256 == BlobRow.sha256) & ~exists().where(
    KernelRow.source_sha256 == BlobRow.sha256
)
GZIP = b"\x1f\x8b"  # how an archive starts


class Damaged(ServiceError):
    def __init__(self, sha256: str) -> None:
        remedy = "tune again, or run `gemmsmith lock --update`"
        super().__init__(500, f"the blob {sha256} is damaged in the store, and cannot be made again; {remedy}")
        self.sha256 = sha256


def put(session: Session, data: bytes) -> str:
    """Mends a damaged copy."""
    sha256 = hashlib.sha256(data).hexdigest()
    share(session, LOCK)
    insert(session, BlobRow, sha256=sha256, data=data)
    session.execute(update(BlobRow).filter_by(sha256=sha256).where(BlobRow.data != data).values(data=data))
    return sha256


def get(session: Session, sha256: str) -> bytes:
    """Only ever the bytes that have this hash."""
    # In SQLite, damage can change a value's type too.
    if (data := session.scalar(select(cast(BlobRow.data, LargeBinary)).where(BlobRow.sha256 == sha256))) is None:
        raise NotFound(f"no blob has the hash {sha256}")
    if hashlib.sha256(data).hexdigest() != sha256:
        raise Damaged(sha256)
    return data

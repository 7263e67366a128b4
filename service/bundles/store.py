"""Archives in the database. One that a lock may pin is kept for good, and the temporary ones share a quota."""

import logging
from contextlib import suppress

from sqlalchemy import delete, exists, func, select
from sqlalchemy.orm import Session

from gemmsmith.service.bundles.contents import functions_in, functions_of, spans_of
from gemmsmith.service.bundles.schemas import BundleRequest
from gemmsmith.service.errors import NotFound, ServiceError
from gemmsmith.service.kernels import rebuild
from gemmsmith.service.kernels.store import mark_served
from gemmsmith.service.store import blobs
from gemmsmith.service.store.database import Database, insert, share
from gemmsmith.service.store.tables import BlobRow, BundleRow, now
from gemmsmith.tuner.bundle.archive import to_archive
from gemmsmith.tuner.bundle.files import bundle_files
from gemmsmith.tuner.bundle.index import INDEX, Index, sha256
from gemmsmith.tuner.bundle.verify import read_archive
from gemmsmith.tuner.errors import InvalidInput

MAX_TEMPORARY_BYTES = 256 << 20

log = logging.getLogger(__name__)


def made(database: Database, request: BundleRequest, *, allow_revoked: bool = False) -> tuple[bytes, Index]:
    """An archive, which is not stored yet."""
    with database.transaction() as session:
        functions = functions_of(session, request, allow_revoked=allow_revoked)
    files = bundle_files(functions, request.prefix, spans_of(request))
    return to_archive(files), Index.model_validate_json(files[INDEX])


def restored(database: Database, request: BundleRequest, digest: str) -> tuple[bytes, Index]:
    """The archive that a lock pins: the stored one, or else one that its kernels make with the same hash."""
    with suppress(NotFound, blobs.Damaged, InvalidInput), database.transaction() as session:
        archive = blobs.get(session, digest)
        return archive, index_of(archive)
    archive, index = made(database, request, allow_revoked=True)
    if sha256(archive) != digest:
        cause = "its kernels now make one with other timings or a newer launcher"
        remedy = "`gemmsmith lock FILE` records that one, and keeps the pins"
        raise ServiceError(409, f"the store no longer has the bundle {digest}, and {cause}; {remedy}")
    return archive, index


def index_of(archive: bytes) -> Index:
    """Checks every hash inside the archive."""
    return Index.model_validate_json(read_archive(sha256(archive), archive)[INDEX])


def save(database: Database, archive: bytes, index: Index, *, temporary: bool) -> bool:
    """Says whether it is kept for good, which it is once any caller has asked for that."""
    digest = sha256(archive)
    with database.transaction(lock="bundles") as session:
        share(session, blobs.LOCK)
        if not (kept := not temporary or is_kept(session, digest)):
            _evict(session, digest, len(archive))
        mark_served(session, (line.kernel_id for lines in index.functions.values() for line in lines))
        blobs.put(session, archive)
        record = {"contents": index.model_dump(), "borrowed_at": None if kept else now()}
        insert(session, BundleRow, replace=True, sha256=digest, **record)
    return kept


def is_kept(session: Session, digest: str) -> bool:
    """An archive from schema 0001 has no row of its own."""
    temporary = exists().where(BundleRow.sha256 == digest, BundleRow.borrowed_at.is_not(None))
    return bool(session.scalar(select(BlobRow.sha256).filter_by(sha256=digest).where(~temporary)))


def _evict(session: Session, digest: str, size: int) -> None:
    """Deletes the oldest temporary archives until one of that size fits the quota."""
    others = BundleRow.borrowed_at.is_not(None), BundleRow.sha256 != digest
    with_newer = func.sum(func.length(BlobRow.data)).over(order_by=BundleRow.borrowed_at.desc()).label("bytes")
    temporary = select(BlobRow.sha256, with_newer).join(BundleRow).where(*others).subquery()
    surplus = select(temporary.c.sha256).where(temporary.c.bytes > MAX_TEMPORARY_BYTES - size)
    session.execute(delete(BlobRow).where(BlobRow.sha256.in_(surplus)))


def read(session: Session, digest: str) -> bytes:
    """Any blob. A damaged archive can be made again, unless its launcher has changed or a draft in it was verified."""
    try:
        return rebuild.read(session, digest)
    except blobs.Damaged:
        if row := session.get(BundleRow, digest):
            with suppress(InvalidInput):
                index = Index.model_validate(row.contents)
                archive = to_archive(bundle_files(functions_in(session, index), index.prefix, index.spans))
                if sha256(archive) == digest:
                    blobs.put(session, archive)
                    log.warning("damaged blob made again", extra={"blob": digest})
                    return archive
        raise

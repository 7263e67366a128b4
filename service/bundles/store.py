"""Archives in the database. Those that only anonymous callers have made share a quota."""

import logging
from contextlib import suppress

from sqlalchemy import delete, exists, func, select
from sqlalchemy.orm import Session

from gemmsmith.service.bundles.contents import functions_in
from gemmsmith.service.errors import Unauthenticated
from gemmsmith.service.kernels import rebuild
from gemmsmith.service.kernels.store import mark_served
from gemmsmith.service.store import blobs
from gemmsmith.service.store.database import Database, insert, share
from gemmsmith.service.store.tables import BlobRow, BundleRow, now
from gemmsmith.tuner.bundle.archive import to_archive
from gemmsmith.tuner.bundle.files import bundle_files
from gemmsmith.tuner.bundle.index import Index, sha256
from gemmsmith.tuner.errors import InvalidInput

MAX_TEMPORARY_BYTES = 256 << 20

log = logging.getLogger(__name__)


def save(database: Database, archive: bytes, index: Index, *, anonymous: bool) -> bool:
    """Says whether it is kept for good."""
    digest = sha256(archive)
    with database.transaction(lock="bundles") as session:
        share(session, blobs.LOCK)
        temporary = exists().where(BundleRow.sha256 == digest, BundleRow.borrowed_at.is_not(None))
        kept = not anonymous or bool(session.scalar(select(BlobRow.sha256).filter_by(sha256=digest).where(~temporary)))
        if not kept:
            _evict(session, digest, len(archive))
        mark_served(session, (line.kernel_id for lines in index.functions.values() for line in lines))
        blobs.put(session, archive)
        record = {"contents": index.model_dump(), "borrowed_at": None if kept else now()}
        insert(session, BundleRow, replace=True, sha256=digest, **record)
    return kept


def _evict(session: Session, digest: str, size: int) -> None:
    """The oldest go first."""
    if size > MAX_TEMPORARY_BYTES:
        raise Unauthenticated("so large a bundle needs a token with the scope read, as `Authorization: Bearer TOKEN`")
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

"""Reads the whole store, and mends the damage that nobody has come across yet."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from sqlalchemy import select

from gemmsmith.service.bundles import store as bundles
from gemmsmith.service.errors import NotFound
from gemmsmith.service.kernels import repair
from gemmsmith.service.store import blobs
from gemmsmith.service.store.database import Database
from gemmsmith.service.store.tables import BlobRow, KernelRow
from gemmsmith.service.workers.recheck_state import DatabaseRecheckState
from gemmsmith.tuner.bundle.verify import read_archive
from gemmsmith.tuner.errors import InvalidInput

PAGE = 1000  # manifests in a transaction


@dataclass
class Audit:
    blobs: int = 0
    damaged: list[str] = field(default_factory=list)  # what became of each such blob
    manifests: list[str] = field(default_factory=list)  # and of each damaged manifest


def audit(database: Database) -> Audit:
    """Safe beside running servers and workers."""
    database.check_file()
    found = Audit(manifests=list(_check_manifests(database)))
    with database.transaction() as session:
        archives = session.scalars(select(BlobRow.sha256).where(blobs.IS_ARCHIVE)).all()
        parts = session.scalars(select(KernelRow.cubin_sha256).union(select(KernelRow.source_sha256))).all()
    found.blobs = len(parts) + len(archives)
    found.damaged += filter(None, (_check_part(database, part) for part in parts))
    found.damaged += filter(None, (_check_archive(database, archive) for archive in archives))
    return found


def _check_manifests(database: Database) -> Iterator[str]:
    """Says what became of each that is damaged."""
    last = ""
    while True:
        with database.transaction() as session:
            if not (rows := repair.texts(session, last, PAGE)):
                return
        for last, text, digest in rows:
            if not repair.is_whole(text, digest):
                lost = f"revoked {last}, whose manifest is lost; tune again, or restore a backup"
                yield f"made the manifest of {last} again" if repair.repair(database, last) else lost


def _check_part(database: Database, digest: str) -> str | None:
    """Says what became of a damaged cubin or source. One that only revoked kernels need is left as it is."""
    try:
        return _mend(database, digest)
    except blobs.Damaged:
        revoked = DatabaseRecheckState(database).retire(digest)
        return f"revoked {', '.join(revoked)}, to be tuned again" if revoked else None


def _check_archive(database: Database, digest: str) -> str | None:
    try:
        return _mend(database, digest)
    except (blobs.Damaged, InvalidInput):
        return f"lost the bundle {digest}, so a lock that pins it needs a backup or `gemmsmith lock --update`"


def _mend(database: Database, digest: str) -> str | None:
    """None if the blob is whole, or has just been collected."""
    with suppress(NotFound), database.transaction() as session:
        try:
            data = blobs.get(session, digest)
        except (blobs.Damaged, NotFound):
            bundles.read(session, digest)
            return f"made {digest} again"
        if data.startswith(blobs.GZIP):
            read_archive(digest, data)  # it may have been made of a damaged cubin
    return None

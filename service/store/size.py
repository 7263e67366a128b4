"""How much the store holds."""

from typing import NamedTuple

from sqlalchemy import exists, func, select, text
from sqlalchemy.orm import Session

from gemmsmith.service.store.blobs import IS_ARCHIVE
from gemmsmith.service.store.tables import BlobRow, BundleRow

_TOTAL = {
    # SQLite never shrinks its file, but fills the free pages before it grows.
    "sqlite": "SELECT (page_count - freelist_count) * page_size"
    " FROM pragma_page_count, pragma_freelist_count, pragma_page_size",
    "postgresql": "SELECT pg_database_size(current_database())",
}


def total_bytes(session: Session) -> int:
    return int(session.scalar(text(_TOTAL[session.get_bind().dialect.name])))


class Size(NamedTuple):
    bytes: int  # of the whole database
    kernel_bytes: int  # of cubins and sources, before any compression by the database
    bundle_bytes: int  # of those kept for good
    temporary_bytes: int

    @classmethod
    def of(cls, session: Session) -> "Size":
        blob_bytes = select(func.coalesce(func.sum(func.length(BlobRow.data)), 0))
        temporary = exists().where(BundleRow.sha256 == BlobRow.sha256, BundleRow.borrowed_at.is_not(None))
        kinds = ~IS_ARCHIVE, IS_ARCHIVE & ~temporary, temporary
        return cls(total_bytes(session), *(session.scalars(blob_bytes.where(kind)).one() for kind in kinds))

    def __str__(self) -> str:
        total, kernels, bundles, temporary = (f"{size / (1 << 20):,.1f} MiB" for size in self)
        return f"The store takes {total}. Kernels: {kernels}. Bundles: {bundles}. Temporary bundles: {temporary}."

"""Reads a kernel's cubin or source, and makes it again if it is damaged. Only bytes with the same hash will do."""

import logging
from collections.abc import Iterator
from contextlib import suppress

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.service.errors import NotFound
from gemmsmith.service.kernels import manifests
from gemmsmith.service.store import blobs
from gemmsmith.service.store.blobs import IS_ARCHIVE, Damaged
from gemmsmith.service.store.tables import BlobRow, KernelRow
from gemmsmith.tuner.bundle.index import sha256
from gemmsmith.tuner.bundle.verify import unpack
from gemmsmith.tuner.codegen.build import build
from gemmsmith.tuner.codegen.compiler import compile_source
from gemmsmith.tuner.errors import GemmsmithError

log = logging.getLogger(__name__)


def owns(digest: str) -> ColumnElement[bool]:
    return (KernelRow.cubin_sha256 == digest) | (KernelRow.source_sha256 == digest)


def read(session: Session, digest: str) -> bytes:
    """Raises Damaged if it cannot be made again."""
    try:
        return blobs.get(session, digest)
    except (Damaged, NotFound):
        if not (owner := session.scalar(select(KernelRow).where(owns(digest)).limit(1))):
            raise
    if (data := next((copy for copy in _copies(session, owner) if sha256(copy) == digest), None)) is None:
        raise Damaged(digest)
    blobs.put(session, data)
    log.warning("damaged blob made again", extra={"blob": digest, "kernel": owner.id})
    return data


def _copies(session: Session, owner: KernelRow) -> Iterator[bytes]:
    """Cheapest first. The compiler or the generator may have changed, but a kernel that a lock pins is in a bundle."""
    arch = ARCHS[owner.arch]
    with suppress(GemmsmithError):
        yield compile_source(blobs.get(session, owner.source_sha256).decode(), arch).cubin
    with suppress(GemmsmithError, AssertionError, LookupError, ValueError):  # its schedule may no longer be legal
        manifest = manifests.parse(owner.id, owner.manifest)
        kernel = build(manifest.workload, arch, manifest.schedule)
        yield from (kernel.cubin, kernel.source.encode())
    for files in archives(session):
        yield from files.values()


def archives(session: Session) -> Iterator[dict[str, bytes]]:
    """The files of each stored bundle that is whole."""
    for archive in session.scalars(select(BlobRow.sha256).where(IS_ARCHIVE)).all():
        with suppress(GemmsmithError):
            yield unpack(archive, blobs.get(session, archive))

"""Makes a damaged manifest again, or else takes its kernel out of service. Only text with the same hash will do."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress

from sqlalchemy import LargeBinary, cast, func, select, update
from sqlalchemy.orm import Session

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.service.kernels import manifests, rebuild, revocation
from gemmsmith.service.store.database import Database
from gemmsmith.service.store.tables import Json, KernelRow
from gemmsmith.tuner.bundle.index import kernel_paths
from gemmsmith.tuner.codegen.build import build
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.manifest.format import Manifest

_LAUNCH_FIELDS = ("max_m", "alignment", "workspace_bytes", "paths", "pack", "down_pack")

log = logging.getLogger(__name__)


def texts(session: Session, after: str, limit: int, **filters: str) -> list[tuple[str, str, str | None]]:
    """Each kernel's id, its manifest's text and the hash that this should have. Damage may leave text undecodable."""
    sqlite = session.get_bind().dialect.name == "sqlite"
    data = cast(KernelRow.manifest, LargeBinary) if sqlite else func.convert_to(manifests.TEXT, "UTF8")
    query = select(KernelRow.id, data, KernelRow.manifest_sha256).filter_by(**filters)
    rows = session.execute(query.where(KernelRow.id > after, manifests.NOT_LOST).order_by(KernelRow.id).limit(limit))
    return [(kernel_id, text.decode(errors="replace"), digest) for kernel_id, text, digest in rows]


def repair(database: Database, kernel_id: str) -> bool:
    """Says whether the manifest is whole now. If not, its kernel is revoked, and the next job searches again."""
    row = update(KernelRow).filter_by(id=kernel_id)
    with database.transaction() as session:
        if not (found := texts(session, "", 1, id=kernel_id)):
            return False
        ((_, text, digest),) = found
        if is_whole(text, digest):
            return True
        if copy := next(
            (copy for copy in _copies(session, kernel_id, text) if manifests.hash_of(copy) == digest), None
        ):
            session.execute(row.values(manifest=copy))
            log.warning("damaged manifest made again", extra={"kernel": kernel_id})
            return True
    revocation.withdraw(database, kernel_id, revocation.ITSELF, f"its manifest {revocation.DAMAGED}")
    with database.transaction() as session:
        session.execute(row.values(manifest={"damaged": text}, manifest_sha256=None))
    log.warning("damaged manifest lost", extra={"kernel": kernel_id})
    return False


def is_whole(text: str, expected_sha256: str | None) -> bool:
    """It is parsed too, since one from an earlier release may have been damaged before it was hashed."""
    if manifests.hash_of(text) != expected_sha256:
        return False
    try:
        Manifest.model_validate_json(text)
    except ValueError:
        return False
    return True


def _copies(session: Session, kernel_id: str, text: str) -> Iterator[Json]:
    """From the generator, and from bundles. A later release's bundle may spell all but the launches otherwise."""
    with suppress(GemmsmithError, AssertionError, LookupError, ValueError):  # its schedule may no longer be legal
        damaged = Manifest.model_validate_json(text)
        yield manifests.without_figures(build(damaged.workload, ARCHS[damaged.arch], damaged.schedule).manifest)
    for files in rebuild.archives(session):
        with suppress(LookupError, TypeError, ValueError):
            bundled = json.loads(files[kernel_paths(kernel_id)[0]])
            yield {name: value for name, value in bundled.items() if name not in manifests.FIGURES}
            yield json.loads(text) | {name: bundled[name] for name in _LAUNCH_FIELDS if name in bundled}

"""A hash for each manifest, and the cubins that a revocation covers.

A hash taken now would vouch for damage that is already there. So a manifest gets none if it contradicts its id or
its row, and where a bundle holds other launches for it, it gets the hash that it would have with those. Either
then reads as damaged, and is mended or revoked. Other damage is left to a GPU: `hashed_late` makes a recheck due.

Earlier revocations keep their reach. Each named one id, and a lock may pin its cubin under another.
"""

import hashlib
import io
import json
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_PAGE = 1000
_COPIED_FIELDS = ("m", "n", "k", "a_dtype", "b_dtype")  # of the workload, into columns
_LAUNCH_FIELDS = ("max_m", "alignment", "workspace_bytes", "paths", "pack", "down_pack")
_ARCHIVES = """
SELECT sha256 FROM blobs b
WHERE NOT EXISTS (SELECT 1 FROM kernels k WHERE k.cubin_sha256 = b.sha256)
AND NOT EXISTS (SELECT 1 FROM kernels k WHERE k.source_sha256 = b.sha256)
"""
_blobs = sa.table("blobs", sa.column("sha256"), sa.column("data"))


def upgrade() -> None:
    op.add_column("kernels", sa.Column("manifest_sha256", sa.String(), nullable=True))
    op.add_column("kernels", sa.Column("hashed_late", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.create_table(
        "revoked_cubins",
        sa.Column("sha256", sa.String(), nullable=False),
        sa.Column("revoked_by", sa.String(), nullable=False),
        sa.Column("reason", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("sha256", name=op.f("pk_revoked_cubins")),
    )
    _hash_manifests(op.get_bind())


def _hash_manifests(connection: sa.Connection) -> None:
    bundled: dict[str, set[str]] = defaultdict(set)
    for kernel_id, launches in _bundled_launches(connection):
        bundled[kernel_id].add(launches)
    # As bytes, since damage may leave SQLite with text that is not UTF-8.
    text = "CAST(manifest AS BLOB)" if connection.dialect.name == "sqlite" else "convert_to(manifest::text, 'UTF8')"
    columns = f"id, workload_id, {', '.join(_COPIED_FIELDS)}, {text} AS text"
    page = sa.text(f"SELECT {columns} FROM kernels WHERE id > :last ORDER BY id LIMIT {_PAGE}")
    record = sa.text("UPDATE kernels SET manifest_sha256 = :sha256, hashed_late = true WHERE id = :id")
    last = ""
    while rows := connection.execute(page, {"last": last}).all():
        connection.execute(record, [{"id": row.id, "sha256": _rightful_hash(row, bundled[row.id])} for row in rows])
        last = rows[-1].id


def _bundled_launches(connection: sa.Connection) -> Iterator[tuple[str, str]]:
    """Of each kernel in each archive that is whole."""
    for digest in connection.scalars(sa.text(_ARCHIVES)).all():
        data = connection.scalar(sa.select(sa.cast(_blobs.c.data, sa.LargeBinary)).where(_blobs.c.sha256 == digest))
        if not (data and data.startswith(b"\x1f\x8b") and _sha256(data) == digest):
            continue
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            for member in archive:
                folder, _, name = member.name.partition("/")
                if folder == "kernels" and name.endswith(".json") and (file := archive.extractfile(member)):
                    yield name.removesuffix(".json"), _launches(json.load(file))


def _rightful_hash(row: sa.Row[Any], bundled: set[str]) -> str | None:
    """Damage is never undone, so a bundle that differs from the stored manifest was made before it."""
    try:
        manifest = json.loads(row.text)
        identity = [row.workload_id, *(manifest[name] for name in ("schedule", "arch", "provenance", "sha256"))]
        derived_id = _sha256(json.dumps(identity, sort_keys=True, separators=(",", ":")).encode())[:32]
        same_workload = all(manifest["workload"][name] == getattr(row, name) for name in _COPIED_FIELDS)
        if not (row.id == manifest["id"] == derived_id and same_workload):
            return None
    except (LookupError, TypeError, ValueError):
        return None
    match list(bundled - {_launches(manifest)}):
        case []:
            return _sha256(row.text)
        case [earlier]:
            return _sha256(json.dumps(manifest | json.loads(earlier)).encode())
    return None


def _launches(manifest: dict[str, Any]) -> str:
    return json.dumps({name: manifest[name] for name in _LAUNCH_FIELDS if name in manifest})


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()

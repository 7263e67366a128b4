"""Brings gemmsmith's tables up to date, in a database that other applications may share."""

from collections.abc import Callable

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, column, delete, inspect, select, table, text

from gemmsmith.service.store.tables import Base
from gemmsmith.tuner.errors import GemmsmithError

SCRIPTS = "gemmsmith:migrations"
VERSION_TABLE = "gemmsmith_version"

# Alembic's default name, which schema 0001 used, and which any other application may.
_SHARED = table("alembic_version", column("version_num"))
_FIRST_TABLES = {"best", "blobs", "jobs", "kernels", "measurements", "switches", "tokens", "trials", "workers"}


def upgrade(connection: Connection, before_upgrade: Callable[[str, str], None]) -> None:
    """In the caller's transaction. On SQLite foreign keys must be off, or rebuilding a table deletes its children.

    If the database has an older schema, `before_upgrade` gets that and the current one, and may refuse by raising.
    """
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", SCRIPTS)
    scripts = ScriptDirectory.from_config(config)
    known = {script.revision for script in scripts.walk_revisions()}
    context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
    found = context.get_current_revision()
    if not found and (found := _take_shared_revision(connection, known)):
        context.stamp(scripts, found)
    if found not in {None, *known}:
        raise GemmsmithError(
            f"the database has schema {found}, newer than this release's {max(known)}; upgrade gemmsmith"
        )
    if found != (head := str(scripts.get_current_head())):
        if found:
            before_upgrade(found, head)
        command.upgrade(config, "head")
        if connection.dialect.name == "sqlite":
            _check_foreign_keys(connection)


def _take_shared_revision(connection: Connection, known: set[str]) -> str | None:
    """Another application may number its revisions alike, so one is ours only if our tables are there."""
    if not {_SHARED.name, *_FIRST_TABLES} <= set(inspect(connection).get_table_names()):
        return None
    revision = _SHARED.c.version_num
    found: str | None = connection.scalar(delete(_SHARED).where(revision.in_(known)).returning(revision))
    if found and not connection.scalar(select(revision).limit(1)):
        connection.execute(text(f"DROP TABLE {_SHARED.name}"))
    return found


def _check_foreign_keys(connection: Connection) -> None:
    for name in Base.metadata.tables:
        if orphan := connection.execute(text(f"PRAGMA foreign_key_check({name})")).first():
            raise GemmsmithError(
                f"cannot migrate the database: a row of {name} would lack its row of {orphan.parent}; nothing changed"
            )

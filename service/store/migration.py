"""Brings gemmsmith's tables up to date, in a database that other applications may share."""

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

# DBOS gives its tables this default where SQLite is 3.42 or later. An older one evaluates it to NULL.
_NEWER_CLOCK = "unixepoch('subsec') * 1000"
_ANY_CLOCK = "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)"


def upgrade(connection: Connection) -> None:
    """In the caller's transaction. On SQLite foreign keys must be off, or rebuilding a table deletes its children."""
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
    if found != scripts.get_current_head():
        command.upgrade(config, "head")
        if connection.dialect.name == "sqlite":
            _check_foreign_keys(connection)


def make_portable(connection: Connection) -> None:
    """Lets any SQLite use a file that a newer one made, by the procedure that its manual gives to change a default."""
    clocks = {"newer": _NEWER_CLOCK, "any": _ANY_CLOCK}
    if connection.scalar(text("SELECT count(*) FROM sqlite_master WHERE instr(sql, :newer)"), clocks):
        version = connection.scalar(text("PRAGMA schema_version"))
        connection.execute(text("PRAGMA writable_schema = ON"))
        connection.execute(text("UPDATE sqlite_master SET sql = replace(sql, :newer, :any)"), clocks)
        connection.execute(text(f"PRAGMA schema_version = {version + 1}"))
        connection.execute(text("PRAGMA writable_schema = RESET"))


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

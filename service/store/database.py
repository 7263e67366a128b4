"""The connection to the store."""

import json
import logging
import sqlite3
import weakref
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic_core import from_json
from sqlalchemy import ColumnElement, Connection, create_engine, event, exc, func, select, text, tuple_
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session, sessionmaker

from gemmsmith.service.errors import ServiceError
from gemmsmith.service.store import backup, registry
from gemmsmith.service.store.locks import file_lock
from gemmsmith.service.store.settings import URL_FORMS, Settings
from gemmsmith.service.store.tables import Base, JobRow, KernelRow
from gemmsmith.tuner.errors import GemmsmithError, InvalidInput

# A host that vanishes must not hold a request, or one of its transactions a lock, for long.
_POSTGRESQL = {"connect_timeout": 5, "tcp_user_timeout": 10_000, "keepalives_idle": 10}
# Not among libpq's `options`, which PgBouncer refuses, and which would replace the user's own.
_IDLE_LIMIT = text("SET LOCAL idle_in_transaction_session_timeout = '60s'")
_READ_ONLY = "25006"  # the SQLSTATE of a write to a standby, or to a hosted database whose disk is full
_LOST_STATEMENT = "26000", "42P05"  # a prepared statement is unknown, or its name is taken

log = logging.getLogger(__name__)


class Unavailable(GemmsmithError):
    """The database is out of reach, full, read-only or too busy. Trying again is safe."""


class Corrupt(ServiceError):
    def __init__(self, cause: str) -> None:
        super().__init__(500, f"the store is damaged ({cause}); run `gemmsmith doctor`, or restore a backup")


class Database:
    def __init__(self, settings: Settings, *, ping: bool = True) -> None:
        """`ping` tests a connection before each use, which costs a transaction. A caller that retries needs none."""
        self.settings = settings
        self._sqlite = settings.database_url.startswith("sqlite")
        options: dict[str, Any] = (
            {"json_deserializer": _stored_json}
            if self._sqlite
            else {"json_deserializer": from_json, "pool_pre_ping": ping, "connect_args": _POSTGRESQL}
        )
        try:
            self.engine = create_engine(settings.database_url, **options)
        except (ValueError, exc.ArgumentError):  # whose message may quote a password
            raise InvalidInput("database-url", f"has a malformed port or option; it should be {URL_FORMS}") from None
        if self._sqlite:
            event.listen(self.engine, "connect", _configure_sqlite)
        weakref.finalize(self, self.engine.dispose)  # SQLite moves its log into its file when the last user closes it
        self._reader = self.engine.execution_options(isolation_level="AUTOCOMMIT")
        self._sessions = sessionmaker(self.engine, expire_on_commit=False)

    @contextmanager
    def transaction(self, lock: str | None = None) -> Iterator[Session]:
        """Commits if the block ends well, and otherwise stores nothing. Those with the same `lock` take turns."""
        with explained(), self._sessions.begin() as session:
            if not self._sqlite:
                session.execute(_IDLE_LIMIT)
            if lock:
                self._lock(session, lock)
            yield session

    def _lock(self, session: Session, name: str) -> None:
        if self._sqlite:
            session.execute(text("BEGIN IMMEDIATE"))
        else:
            session.execute(select(func.pg_advisory_xact_lock(zlib.crc32(name.encode()))))

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """For the few queries that run so often that the cost of a session, and of a transaction, shows."""
        with explained(), self._reader.connect() as connection:
            yield connection

    def check_file(self) -> None:
        """Reads every page of a SQLite file. PostgreSQL has no such check that every role may run."""
        if self._sqlite:
            with self.reading() as connection:
                if (verdict := connection.scalar(text("PRAGMA integrity_check(1)"))) != "ok":
                    raise Corrupt(" ".join(str(verdict).split()))

    def migrate(self, *, explicit: bool = False) -> None:
        """Creates the tables, or upgrades them. Processes that start together take turns, so one does the work.

        Only an `explicit` migration upgrades a database that an older release may be using.
        """
        from gemmsmith.service.store import migration  # Alembic is slow to load, and a worker's process needs none

        with file_lock(self.settings.data_dir / "migration.lock"), _refusals(), self.transaction() as session:
            connection = session.connection()
            if self._sqlite:
                connection.detach()  # so that the pool never lends it with foreign keys off
                connection.execute(text("PRAGMA foreign_keys = OFF"))  # which does nothing after a BEGIN
            self._lock(session, "schema")
            migration.upgrade(connection, partial(self._before_upgrade, session, explicit))

    def _before_upgrade(self, session: Session, explicit: bool, found: str, head: str) -> None:
        if not explicit and (not self._sqlite or registry.any_beating(session)):
            raise GemmsmithError(
                f"the database has schema {found}, and this release needs {head}, which older releases cannot use; "
                "back it up, stop their servers and workers, and run `gemmsmith migrate`"
            )
        if self._sqlite:
            copy = backup.keep_copy(Path(str(self.engine.url.database)), f"schema-{found}")
            log.warning("Upgrading the store from schema %s to %s. A copy of the old one is at %s", found, head, copy)


@contextmanager
def explained() -> Iterator[None]:
    """Turns the errors of a database that is lost or damaged into ours. Every transaction does."""
    try:
        yield
    except (exc.OperationalError, exc.TimeoutError) as error:
        if _cause(error).startswith("Could not decode to UTF-8"):  # sqlite3 gives it no code
            raise Corrupt("a row has text that is not UTF-8") from error
        hint = "; is a gemmsmith process stopped, as by Ctrl-Z?" * (_cause(error) == "database is locked")
        raise Unavailable(f"the database is unavailable: {_cause(error)}{hint}") from error
    except exc.DBAPIError as error:
        if getattr(error.orig, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise Corrupt(_cause(error)) from error
        if getattr(error.orig, "sqlstate", None) in _LOST_STATEMENT:
            remedy = "set its pool_mode to session, or max_prepared_statements above 0"
            raise ServiceError(500, f"a pooler such as PgBouncer has lost a prepared statement; {remedy}") from error
        if error.connection_invalidated or getattr(error.orig, "sqlstate", None) == _READ_ONLY:
            raise Unavailable(f"the database is unavailable: {_cause(error)}") from error
        raise


@contextmanager
def _refusals() -> Iterator[None]:
    """Such as a file that is no database, or a role that may not create tables."""
    try:
        yield
    except exc.DBAPIError as error:
        raise GemmsmithError(f"cannot migrate the database: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    return str(getattr(error, "orig", error)).partition("\n")[0]


def _stored_json(stored: str) -> Any:
    try:
        return json.loads(stored)
    except ValueError:
        raise Corrupt("a row has malformed JSON") from None


def _configure_sqlite(connection: Any, _record: object) -> None:
    for pragma in ("busy_timeout = 30000", "journal_mode = WAL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")


def share(session: Session, lock: str) -> None:
    """Keeps out a transaction with this `lock` until the session ends, but not others that share it."""
    if session.get_bind().dialect.name != "sqlite":  # whose writers take turns anyway
        session.execute(select(func.pg_advisory_xact_lock_shared(zlib.crc32(lock.encode()))))


def insert(
    session: Session, table: type[Base], *rows: dict[str, object], replace: bool = False, **common: object
) -> None:
    """Inserts a row of the `common` values, or each of `rows` with them.

    It survives a race to do so: a row of the same key is kept, or with `replace` overwritten.
    """
    values = [common | row for row in rows or [{}]]
    assert set(values[0]) <= set(table.__table__.columns.keys())  # SQLAlchemy would ignore any other
    statement = (sqlite if session.get_bind().dialect.name == "sqlite" else postgresql).insert(table)
    if replace:
        key = [column.name for column in table.__table__.primary_key]
        overwritten = {name: statement.excluded[name] for name in values[0]}
        statement = statement.on_conflict_do_update(index_elements=key, set_=overwritten)
    else:
        statement = statement.on_conflict_do_nothing()
    session.flush()  # these rows may refer to pending ones
    session.connection().execute(statement, values)


Dated = TypeVar("Dated", JobRow, KernelRow)


def newest_rows(
    session: Session,
    table: type[Dated],
    limit: int,
    after: Dated | None,
    *conditions: ColumnElement[bool],
    **filters: object,
) -> Iterable[Dated]:
    """A page, found by its key and not by an offset, so that new rows do not shift it."""
    query = select(table).filter_by(**filters).where(*conditions).order_by(table.created_at.desc(), table.id.desc())
    if after:
        query = query.where(tuple_(table.created_at, table.id) < (after.created_at, after.id))
    return session.scalars(query.limit(limit))

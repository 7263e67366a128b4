"""The connection to the store, and its migration."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from dbos import DBOS
from pydantic_core import from_json
from sqlalchemy import Connection, create_engine, event, exc, func, select, text
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session, sessionmaker

from gemmsmith.service.locks import file_lock
from gemmsmith.service.settings import Settings
from gemmsmith.service.tables import Base
from gemmsmith.tuner.errors import GemmsmithError

# A host that vanishes must not hold a request, or one of its transactions a lock, for long.
_POSTGRESQL = {
    "connect_timeout": 5,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 10,
    "options": "-c idle_in_transaction_session_timeout=60s",
}


class Unavailable(GemmsmithError):
    """The database is out of reach, full or too busy. Trying again is safe."""


class Database:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._sqlite = settings.database_url.startswith("sqlite")
        if self._sqlite:
            self.engine = create_engine(settings.database_url)
            event.listen(self.engine, "connect", _configure_sqlite)
        else:
            self.engine = create_engine(
                settings.database_url, pool_pre_ping=True, connect_args=_POSTGRESQL, json_deserializer=from_json
            )
        self._reader = self.engine.execution_options(isolation_level="AUTOCOMMIT")
        self._sessions = sessionmaker(self.engine, expire_on_commit=False)

    @contextmanager
    def transaction(self, lock: str | None = None) -> Iterator[Session]:
        """Commits if the block ends well, and otherwise stores nothing. Those with the same `lock` take turns."""
        with _outages(), self._sessions.begin() as session:
            if lock and self._sqlite:
                session.execute(text("BEGIN IMMEDIATE"))
            elif lock:
                session.execute(select(func.pg_advisory_xact_lock(zlib.crc32(lock.encode()))))
            yield session

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """For the few queries that run so often that the cost of a session, and of a transaction, shows."""
        with _outages(), self._reader.connect() as connection:
            yield connection

    def migrate(self) -> None:
        """Processes that start together take turns, so the first migrates and the rest find it done."""
        config = Config()
        config.set_main_option("script_location", "gemmsmith:migrations")
        known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
        with file_lock(self.settings.data_dir / "migration.lock"):  # DBOS locks PostgreSQL itself, but not SQLite
            with self.transaction(lock="schema") as session:
                config.attributes["connection"] = connection = session.connection()
                if (found := MigrationContext.configure(connection).get_current_revision()) not in {None, *known}:
                    raise GemmsmithError(
                        f"the database has schema {found}, newer than this release's {max(known)}; upgrade gemmsmith"
                    )
                command.upgrade(config, "head")
            DBOS.migrate(self.settings.database_url)


@contextmanager
def _outages() -> Iterator[None]:
    try:
        yield
    except (exc.OperationalError, exc.TimeoutError) as error:
        cause = str(getattr(error, "orig", error)).partition("\n")[0]
        raise Unavailable(f"the database is unavailable: {cause}") from error


def _configure_sqlite(connection: Any, _record: object) -> None:
    for pragma in ("busy_timeout = 30000", "journal_mode = WAL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")


def insert(session: Session, table: type[Base], *, replace: bool = False, **values: object) -> None:
    """Inserts a row, and survives a race to do so: one of the same key is kept, or with `replace` overwritten."""
    statement = (sqlite if session.get_bind().dialect.name == "sqlite" else postgresql).insert(table).values(values)
    if replace:
        key = [column.name for column in table.__table__.primary_key]
        session.execute(statement.on_conflict_do_update(index_elements=key, set_=values))
    else:
        session.execute(statement.on_conflict_do_nothing())

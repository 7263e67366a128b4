"""The connection to the store, and its migration."""

from contextlib import AbstractContextManager
from typing import Any

from alembic import command
from alembic.config import Config
from dbos import DBOS
from sqlalchemy import create_engine, event
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session, sessionmaker

from gemmsmith.service.locks import file_lock
from gemmsmith.service.settings import Settings
from gemmsmith.service.tables import Base


class Database:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.engine = create_engine(settings.database_url)
        if self.engine.dialect.name == "sqlite":
            event.listen(self.engine, "connect", _configure_sqlite)
        self._sessions = sessionmaker(self.engine, expire_on_commit=False)

    def transaction(self) -> AbstractContextManager[Session]:
        """Commits if the block ends well, and otherwise stores nothing."""
        return self._sessions.begin()

    def migrate(self) -> None:
        config = Config()
        config.set_main_option("script_location", "gemmsmith:migrations")
        with file_lock(self.settings.data_dir / "migration.lock"):
            with self.engine.begin() as connection:
                config.attributes["connection"] = connection
                command.upgrade(config, "head")
            DBOS.migrate(self.settings.database_url)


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

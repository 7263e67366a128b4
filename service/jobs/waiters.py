"""Commands with no server. Their jobs end with them, unless someone else has asked for the same work."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from gemmsmith.service.jobs import store
from gemmsmith.service.store.database import Database, insert
from gemmsmith.service.store.locks import file_lock
from gemmsmith.service.store.queue import LOCK
from gemmsmith.service.store.tables import WaiterRow
from gemmsmith.tuner.errors import GemmsmithError


@contextmanager
def waiting(database: Database) -> Iterator[str]:
    """Gives the id of this command, for `submit`."""
    command = uuid4().hex
    with file_lock(path := _presence(database, command)):
        try:
            yield command
        finally:
            with suppress(GemmsmithError):  # with the database lost, it is as if the command had been killed
                _leave(database, command)
                path.unlink(missing_ok=True)


def join(session: Session, job_id: str, command: str | None) -> None:
    """Under the queue's lock. A job that a server's caller has asked for, before or now, has no waiters."""
    if not command:
        session.execute(delete(WaiterRow).filter_by(job_id=job_id))
    elif session.scalar(select(WaiterRow.command).filter_by(job_id=job_id).limit(1)):
        insert(session, WaiterRow, job_id=job_id, command=command)


def _leave(database: Database, command: str) -> None:
    with database.transaction() as session:
        if not session.scalar(select(WaiterRow.job_id).filter_by(command=command).limit(1)):
            return
    with database.transaction(LOCK) as session:
        for job_id in session.scalars(delete(WaiterRow).filter_by(command=command).returning(WaiterRow.job_id)).all():
            others = session.scalars(select(WaiterRow.command).filter_by(job_id=job_id)).all()
            if all(_was_killed(database, other) for other in others):
                store.end(session, job_id, "cancelled")


def _presence(database: Database, command: str) -> Path:
    return database.settings.data_dir / f"command-{command}.lock"


def _was_killed(database: Database, command: str) -> bool:
    """It left its file, and no lock on it. One that has no file here runs on another host."""
    if (path := _presence(database, command)).exists():
        with suppress(BlockingIOError), file_lock(path, wait=False):
            return True
    return False

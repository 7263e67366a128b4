"""Commands with no server. Their jobs end with them, unless someone else has asked for the same work."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from sqlalchemy import select

from gemmsmith.service.jobs import queue, requesters
from gemmsmith.service.store.database import Database
from gemmsmith.service.store.locks import file_lock
from gemmsmith.service.store.tables import JobRow, RequestRow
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


def _leave(database: Database, command: str) -> None:
    """Also withdraws the requests that killed commands left for the same jobs."""
    own = select(RequestRow.job_id).filter_by(command=command)
    with database.transaction() as session:
        if not session.scalar(own.limit(1)):
            return
    with database.transaction(queue.LOCK) as session:
        others = session.scalars(select(RequestRow.command).where(RequestRow.job_id.in_(own)).distinct())
        gone = [command, *(other for other in others if other and _was_killed(database, other))]
        for job in session.scalars(select(JobRow).where(JobRow.id.in_(own)).with_for_update()).all():
            requesters.withdraw(session, job, RequestRow.command.in_(gone))


def _presence(database: Database, command: str) -> Path:
    return database.settings.data_dir / f"command-{command}.lock"


def _was_killed(database: Database, command: str) -> bool:
    """It left its file, and no lock on it. One that has no file here runs on another host."""
    if (path := _presence(database, command)).exists():
        with suppress(BlockingIOError), file_lock(path, wait=False):
            return True
    return False

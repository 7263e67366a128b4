"""gemmsmith serve, worker and migrate"""

import logging
import signal
import sys
import threading
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from gemmsmith.service import logs
from gemmsmith.service.cli.options import Storage, option_groups
from gemmsmith.service.store.settings import MAX_QUEUED, Settings

if TYPE_CHECKING:
    from gemmsmith.service.store.database import Database

log = logging.getLogger(__name__)


@option_groups(storage=Storage)
def serve(
    storage: Storage,
    host: Annotated[str, Option(help="The address to listen on; any but loopback needs a token")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
    no_workers: Annotated[bool, Option("--no-workers", help="Leave the jobs to `gemmsmith worker`")] = False,
    anonymous_reads: Annotated[bool, Option("--anonymous-reads", help="Grant the scope read with no token")] = False,
    max_queued: Annotated[int, Option(min=1, help="Refuse new jobs while this many are queued")] = MAX_QUEUED,
) -> None:
    """Serve the API and the dashboard, with a worker for each attached GPU."""
    from gemmsmith.service.server.run import Server
    from gemmsmith.service.workers.processes import local_workers

    drain = become_a_service()
    database = awaited(replace(storage.settings(), max_queued=max_queued))
    server = Server(database, host, port, anonymous_reads=anonymous_reads)
    with local_workers(database, [] if no_workers else None, drain=drain):
        server.run()


@option_groups(storage=Storage)
def worker(storage: Storage) -> None:
    """Join a fleet: run jobs on each GPU in CUDA_VISIBLE_DEVICES, and compile drafts. SIGUSR1 drains it."""
    from gemmsmith.service.workers.processes import local_workers

    drain = become_a_service()
    with local_workers(awaited(storage.settings()), drain=drain):
        while True:
            signal.pause()


@option_groups(storage=Storage)
def migrate(storage: Storage) -> None:
    """Bring the database to this release's schema. Back it up, and stop older releases, first."""
    from gemmsmith.service.store.database import Database

    Database(storage.settings()).migrate(explicit=True)


def migrated(settings: Settings) -> "Database":
    from gemmsmith.service.store.database import Database

    database = Database(settings)
    database.migrate()
    return database


def awaited(settings: Settings) -> "Database":
    """Migrated, for a service, whose host may come up before the database's. A mistyped URL is logged at once."""
    from gemmsmith.service.store.database import Unavailable
    from gemmsmith.service.workers.processes import RESTART_S, START_OUTAGE_S

    deadline = time.monotonic() + START_OUTAGE_S
    while True:
        try:
            return migrated(settings)
        except Unavailable as error:
            if time.monotonic() > deadline:
                raise
            log.warning("%s", error)
            time.sleep(RESTART_S)


def become_a_service() -> threading.Event:
    """Logs as JSON, and takes a signal to stop as a good end. Gives the event by which SIGUSR1 drains the workers."""
    from gemmsmith.service.workers.processes import set_on

    logs.configure()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))  # which unwinds, and so stops the workers
    set_on(signal.SIGUSR1, drain := threading.Event())
    return drain

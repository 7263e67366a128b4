"""The service inside a command, so that working locally and working with a server are one code path."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from tempfile import TemporaryDirectory

import httpx
import uvicorn

from gemmsmith.service.client.rest import Client
from gemmsmith.service.http.access import Policy
from gemmsmith.service.server.app import create_app
from gemmsmith.service.store.database import Database
from gemmsmith.service.store.settings import Settings
from gemmsmith.service.workers.processes import local_workers


@contextmanager
def embedded(settings: Settings, *, workers: bool) -> Iterator[Client]:
    """Serves on a socket in a folder that only this user can open."""
    database = Database(settings)
    database.migrate()
    with TemporaryDirectory(prefix="gemmsmith-") as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := f"{folder}/http")
        listener.listen()
        server = uvicorn.Server(uvicorn.Config(create_app(database, Policy(private=True)), log_level="error"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with (
                local_workers(database) if workers else nullcontext(),
                Client("http://localhost", transport=httpx.HTTPTransport(uds=path)) as client,
            ):
                yield client
        finally:
            server.should_exit = True
            thread.join(5)

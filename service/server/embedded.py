"""The service inside a command, so that working locally and working with a server are one code path."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from tempfile import TemporaryDirectory

import httpx
import uvicorn
from fastapi import FastAPI

from gemmsmith.service.client.rest import Client
from gemmsmith.service.http.access import Policy
from gemmsmith.service.jobs.waiters import waiting
from gemmsmith.service.server.app import create_app
from gemmsmith.service.store.database import Database
from gemmsmith.service.store.settings import Settings
from gemmsmith.service.workers.processes import local_workers

MAX_SOCKET_PATH = 100  # bytes; the system's own limit is a little higher


@contextmanager
def embedded(settings: Settings, *, workers: bool) -> Iterator[Client]:
    """On leaving, cancels the jobs that it started and that nobody else has asked for."""
    database = Database(settings)
    database.migrate()
    with (
        local_workers(database) if workers else nullcontext(),
        waiting(database) as command,
        _serving(create_app(database, Policy(private=True), command)) as path,
        Client("http://localhost", transport=httpx.HTTPTransport(uds=path)) as client,
    ):
        yield client


@contextmanager
def _serving(app: FastAPI) -> Iterator[str]:
    """On a socket in a folder that only this user can open."""
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(prefix="gemmsmith-"))
        if len(os.fsencode(path := f"{folder}/http")) > MAX_SOCKET_PATH:
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            path = f"/proc/self/fd/{descriptor}/http"
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(path)
        listener.listen()
        server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield path
        finally:
            server.should_exit = True
            thread.join(5)

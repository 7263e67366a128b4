"""Runs the application until a signal stops it."""

import gc
import ipaddress
import logging
import os
import socket
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gemmsmith.service.dashboard import pages
from gemmsmith.service.http.access import Policy
from gemmsmith.service.http.accounts import Peer
from gemmsmith.service.server.app import create_app
from gemmsmith.service.store import tokens
from gemmsmith.service.store.database import Database
from gemmsmith.tuner.errors import GemmsmithError, InvalidInput

SHUTDOWN_S = 15

log = logging.getLogger(__name__)


class Server:
    def __init__(self, database: Database, host: str, port: int, *, anonymous_reads: bool) -> None:
        """Takes the port at once, so that a refusal comes before any worker has started."""
        try:
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            exposed = not ipaddress.ip_address(address[0]).is_loopback
            if exposed and not _has_tokens(database):
                raise InvalidInput("--host", "must be loopback until `gemmsmith token create` has made a token")
            self._listener = socket.create_server(address, family=family, backlog=2048)
            self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # connections inherit it
        except UnicodeError:
            raise InvalidInput("--host", f"{host!r} is neither an address nor a host name") from None
        except OSError as error:
            raise GemmsmithError(f"cannot listen on {host} port {port}: {error.strerror}") from None
        self._app = create_app(database, Policy(anonymous_reads, exposed, owner=os.geteuid()))

    def run(self) -> None:
        """Finishes the requests in progress before it returns."""
        config = uvicorn.Config(
            self._app, http=_Protocol, log_config=None, access_log=False, timeout_graceful_shutdown=SHUTDOWN_S
        )
        server = uvicorn.Server(config)
        self._app.state.stopping = lambda: server.should_exit
        host, port = self._listener.getsockname()[:2]
        pages.warm_up()
        log.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        gc.freeze()  # or each full collection would walk every imported module while requests wait
        gc.set_threshold(50_000)  # a page may read that many rows, which the default would walk again and again
        server.run([self._listener])


class _Protocol(HttpToolsProtocol):
    """Gives the requests of one connection the same `request.state.peer`."""

    def __init__(self, *, app_state: dict[str, Any], **others: Any) -> None:
        super().__init__(app_state=app_state | {"peer": Peer()}, **others)


def _has_tokens(database: Database) -> bool:
    with database.reading() as connection:
        return tokens.ever_made(connection)

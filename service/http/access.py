"""Who may do what.

`Gate` identifies the caller of every request, from a bearer token or the cookie `COOKIE`, and demands the scope that
`scope_of` derives for a REST route. Pages are left to ask for themselves, so a sign-in page and static files are open:

    caller = access.demand(request, "tune")          # raises Unauthenticated (401) or Forbidden (403)
    caller = await access.identify(request, secret)  # to check a token at sign-in, before it goes into the cookie
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

from fastapi import Request
from starlette import types

from gemmsmith.service.errors import Forbidden, Unauthenticated
from gemmsmith.service.http import problems
from gemmsmith.service.http.accounts import Connection, Peer, accounts_of
from gemmsmith.service.schemas import Scope
from gemmsmith.service.store import tokens
from gemmsmith.service.store.batching import Batcher
from gemmsmith.service.store.database import Database
from gemmsmith.service.store.tokens import Caller

COOKIE = "gemmsmith_token"
LOCAL = Caller("local", "admin")  # the account that started the server, while no token has been made
ANONYMOUS = Caller("anonymous", "read")

_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:[0-9]+)?", re.IGNORECASE)
_FORWARDING = {"forwarded", "x-forwarded-for"}
_STRANGER = "with no token made, only the server's own account is served, and through no proxy"


@dataclass(frozen=True)
class Policy:
    anonymous_reads: bool = False
    exposed: bool = False  # beyond loopback, where no caller is LOCAL even if the tokens have gone
    private: bool = False  # on a socket that only the database's own user can open, so every caller is LOCAL
    owner: int | None = None  # for a server on TCP: the user id of the only account that can be LOCAL


def scope_of(method: str, path: str) -> Scope | None:
    """None for /healthz and for pages. A write that is not listed needs admin."""
    if not path.startswith(("/v1/", "/metrics", "/openapi.json")):
        return None
    if method in ("GET", "HEAD") or path in ("/v1/imports", "/v1/bundles"):
        return "read"
    return "tune" if path.startswith(("/v1/jobs", "/v1/models")) else "admin"


def demand(request: Request, scope: Scope) -> Caller:
    caller: Caller | None = request.state.caller
    if caller and caller.may(scope):
        return caller
    if request.state.stranger:
        raise Unauthenticated(f"{_STRANGER}; `gemmsmith token create` there makes one")
    if caller in (None, ANONYMOUS):
        raise Unauthenticated(f"this needs a valid token with the scope {scope}, as `Authorization: Bearer TOKEN`")
    raise Forbidden(f"this needs the scope {scope}, which the token lacks; `gemmsmith token create` makes another")


async def identify(request: Request, secret: str) -> Caller | None:
    """Whose token it is, or None if it is not valid. While no token has been made, the owner is LOCAL."""
    gate: Gate = request.state.gate
    return await gate.identify(request, secret)


class Gate:
    """Middleware, so that a refusal comes before any body is read, and no route can forget to ask."""

    def __init__(self, app: types.ASGIApp, database: Database, policy: Policy) -> None:
        self._app, self._database, self._policy = app, database, policy
        self._callers = Batcher(self._look_up)
        self._accounts = Batcher(accounts_of)

    async def __call__(self, scope: types.Scope, receive: types.Receive, send: types.Send) -> None:
        app = self._app
        if scope["type"] == "http":
            try:
                await self._admit(Request(scope))
            except problems.EXPECTED as error:
                app = problems.response(error)
        await app(scope, receive, send)

    async def identify(self, request: Request, secret: str) -> Caller | None:
        caller = await self._callers.get(secret)
        request.state.stranger = caller is LOCAL and not await self._is_from_owner(request)
        return None if request.state.stranger else caller

    async def _is_from_owner(self, request: Request) -> bool:
        if self._policy.owner is None:
            return True
        # A proxy speaks for others. And uvicorn takes the client's address from such a header, which anyone may send.
        if _FORWARDING & set(request.headers) or not request.client:
            return False
        peer: Peer = request.state.peer
        if peer.account is None:
            peer.account = await self._accounts.get(Connection.between(request.client, request.scope["server"]))
        return peer.account == self._policy.owner

    async def _admit(self, request: Request) -> None:
        headers, state = request.headers, request.state
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        bearer = bearer.strip() if scheme.lower() == "bearer" else ""
        state.gate, state.stranger = self, False
        caller = LOCAL if self._policy.private else await identify(request, bearer or request.cookies.get(COOKIE, ""))
        state.caller = caller or (ANONYMOUS if self._policy.anonymous_reads and not bearer else None)

        # A page on another site can make a browser send requests here, with its cookies, but not with a bearer token.
        host, origin = headers.get("host", ""), headers.get("origin")
        if caller is LOCAL and not _LOOPBACK.fullmatch(host):
            raise Forbidden("with no token made, the Host must be localhost; `gemmsmith token create` makes one")
        if origin and origin.partition("://")[2] != host and (caller is LOCAL or not bearer):
            raise Forbidden("a request from another Origin needs a bearer token")
        if needed := scope_of(request.method, request.scope["path"]):
            demand(request, needed)

    def _look_up(self, offered: Collection[str]) -> dict[str, Caller | None]:
        with self._database.reading() as connection:
            callers = tokens.callers(connection, offered)
            guarded = callers or self._policy.exposed or tokens.ever_made(connection)
        return {secret: callers.get(secret) if guarded else LOCAL for secret in offered}

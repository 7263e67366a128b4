"""The limit on a request's body. Starlette's own answers in plain text, and without the limit."""

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 8 << 20


class BodyLimit:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            _check(int(Headers(scope=scope).get("content-length", 0)))
            message = await receive()
            received += len(message.get("body", b""))
            _check(received)
            return message

        await self._app(scope, receive_within_limit if scope["type"] == "http" else receive, send)


def _check(size: int) -> None:
    if size > MAX_BODY_BYTES:  # FastAPI turns any other kind of error from reading a body into a 400
        raise HTTPException(413, f"body: is larger than the limit of {MAX_BODY_BYTES >> 20} MiB; split it")

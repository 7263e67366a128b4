"""What routes have in common."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, TypeVar

from fastapi import Depends, Query, Request, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from gemmsmith.service.schemas import Page, Text
from gemmsmith.service.store.database import Database
from gemmsmith.tuner.errors import InvalidInput

Item = TypeVar("Item")


async def _database(request: Request) -> Database:
    database: Database = request.app.state.database
    return database


Db = Annotated[Database, Depends(_database)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Cursor = Annotated[Text | None, Query(description="The `next` of the page before")]


class BareGet(Route):
    """A route without the cost of FastAPI's handling, for an endpoint that reads its own request."""

    def __init__(self, path: str, endpoint: Callable[[Request], Awaitable[Response]]) -> None:
        super().__init__(path, endpoint)
        self.methods = {"GET"}  # Starlette would add a HEAD that the API does not promise

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["route"] = self  # as FastAPI's routes do; metrics are labelled by it
        await super().handle(scope, receive, send)


def page(items: Sequence[Item], limit: int, cursor: Callable[[Item], str]) -> Page[Item]:
    """Takes one item more than `limit` if there is one, which shows that another page follows."""
    return Page(items=list(items[:limit]), next=cursor(items[limit - 1]) if len(items) > limit else None)


def other_parameters(request: Request, *own: str) -> dict[str, str]:
    """The query without a route's own parameters: the fields of a workload."""
    for key in request.query_params:
        if len(request.query_params.getlist(key)) > 1 and key not in own:
            raise InvalidInput(key, "is given more than once")
    return {key: value for key, value in request.query_params.items() if key not in own}


def blob_response(request: Request, sha256: str, data: bytes, media_type: str = "application/octet-stream") -> Response:
    headers = {"ETag": f'"{sha256}"', "Cache-Control": "private, max-age=31536000, immutable"}
    if headers["ETag"] in request.headers.get("If-None-Match", ""):
        return Response(status_code=304, headers=headers)
    return Response(data, headers=headers, media_type=media_type)

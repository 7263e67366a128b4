"""What routes have in common."""

from collections.abc import Callable, Sequence
from typing import Annotated, TypeVar

from fastapi import Depends, Query, Request

from gemmsmith.service.database import Database
from gemmsmith.service.schemas import Page, Text
from gemmsmith.tuner.errors import InvalidInput

Item = TypeVar("Item")


async def _database(request: Request) -> Database:
    database: Database = request.app.state.database
    return database


Db = Annotated[Database, Depends(_database)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Cursor = Annotated[Text | None, Query(description="The `next` of the page before")]


def page(items: Sequence[Item], limit: int, cursor: Callable[[Item], str]) -> Page[Item]:
    """Takes one item more than `limit` if there is one, which shows that another page follows."""
    return Page(items=list(items[:limit]), next=cursor(items[limit - 1]) if len(items) > limit else None)


def other_parameters(request: Request, *own: str) -> dict[str, str]:
    """The query without a route's own parameters: the fields of a workload."""
    for key in request.query_params:
        if len(request.query_params.getlist(key)) > 1 and key not in own:
            raise InvalidInput(key, "is given more than once")
    return {key: value for key, value in request.query_params.items() if key not in own}

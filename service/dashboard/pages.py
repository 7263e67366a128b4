"""What pages have in common: templates, protective headers, and errors that a person can read."""

import re
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeVar
from urllib.parse import parse_qsl, urlencode, urlsplit

from fastapi import Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute

from gemmsmith.service.dashboard import figures
from gemmsmith.service.errors import Forbidden, Unauthenticated
from gemmsmith.service.http import access, problems
from gemmsmith.service.schemas import Problem, Scope
from gemmsmith.service.workers import damage
from gemmsmith.tuner.codegen.fingerprint import codegen_fingerprint
from gemmsmith.tuner.errors import InvalidInput

if TYPE_CHECKING:
    from jinja2 import Environment

PAGE_SIZE = 50
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}

Item = TypeVar("Item")
PageNumber = Annotated[int, Query(ge=1, le=10**9)]


class OpenRoute(APIRoute):
    """A page that needs no token."""

    def admit(self, request: Request) -> None:
        if request.method != "GET":
            _refuse_cross_site(request)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_as_page(request: Request) -> Response:
            try:
                self.admit(request)
                response = await handle(request)
            except Unauthenticated as error:
                response = await _ask_to_sign_in(request, error)
            except damage.ERRORS as error:
                await run_in_threadpool(damage.handle, request.app.state.database, error)
                response = error_page(request, error)
            except problems.EXPECTED as error:
                response = error_page(request, error)
            response.headers.update(HEADERS)
            return response

        return handle_as_page


class PageRoute(OpenRoute):
    """Asks for its scope before any body is read."""

    def admit(self, request: Request) -> None:
        super().admit(request)
        access.demand(request, "read" if request.method == "GET" else "tune")


async def _ask_to_sign_in(request: Request, error: Unauthenticated) -> Response:
    """Leads back to the same page afterwards, with what was typed in it."""
    if "Authorization" in request.headers:  # a snippet's curl, which would take a redirect for its download
        return error_page(request, error)
    if request.method == "GET":
        return redirect(request, address("/sign-in", next=address(request.url.path, **request.query_params)))
    if request.headers.get("Content-Type", "").startswith("multipart/"):  # no address can carry a file
        return error_page(request, Unauthenticated("You are signed out. Sign in from another tab, and try again."))
    came_from = urlsplit(request.headers.get("Referer", "/"))
    typed = dict(parse_qsl(came_from.query)) | dict(await request.form())
    return redirect(request, address("/sign-in", next=address(came_from.path, **typed)))


def problem_of(fault: Mapping[str, Any]) -> str:
    """One of pydantic's errors, as the rest of a sentence about its field. Every pattern here bars only such text."""
    if fault["type"] == "string_pattern_mismatch":
        return "should have no line break or other control character"
    return re.sub("^(Input|String|List) ", "", fault["msg"])


def error_page(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError) and len((first := error.errors()[0])["loc"]) > 1:
        error = InvalidInput(str(first["loc"][1]), problem_of(first))
    problem = Problem.model_validate_json(bytes(problems.response(error).body))
    page = render(request, "error.html", problem.status, problem=problem)
    page.headers.update(HEADERS)
    return page


def _refuse_cross_site(request: Request) -> None:
    """Browsers send Sec-Fetch-Site to HTTPS and loopback only, but Origin with every POST. No page can forge either."""
    if site := request.headers.get("Sec-Fetch-Site"):
        own = site == "same-origin"
    else:
        own = request.headers.get("Origin", "").partition("://")[2] == request.url.netloc
    if not own:
        raise Forbidden("this form was not sent from the dashboard; programs use the API under /v1")


def render(request: Request, template: str, status: int = 200, /, **values: object) -> HTMLResponse:
    def may(scope: Scope) -> bool:
        return bool(request.state.caller and request.state.caller.may(scope))

    page = _templates().get_template(template)
    return HTMLResponse(page.render(request=request, varied=partial(varied, request), may=may, **values), status)


def redirect(request: Request, url: str) -> Response:
    """htmx would follow a 303 out of sight, and put the new page inside the old one."""
    if "HX-Request" in request.headers:
        return Response(status_code=204, headers={"HX-Redirect": url})
    return RedirectResponse(url, 303)


def check_sort(sort: str, orders: Collection[str]) -> None:
    if sort and sort.removeprefix("-") not in orders:
        raise InvalidInput("sort", f"should be one of {', '.join(orders)}")


def address(path: str, /, **parameters: object) -> str:
    """Leaves out those that are None or empty."""
    query = urlencode({name: value for name, value in parameters.items() if value not in (None, "")})
    return f"{path}?{query}" if query else path


def varied(request: Request, **changes: object) -> str:
    """The query of this view with some parameters changed, back on its first page. None removes one."""
    parameters = {**request.query_params, **dict.fromkeys(("page", "after", "after_gpu")), **changes}
    return address("", **parameters) or "?"


@dataclass(frozen=True)
class Paged(Generic[Item]):
    """One page of a long table."""

    rows: Sequence[Item]
    number: int
    more: bool

    @classmethod
    def fetch(cls, number: int, fetch: Callable[[int, int], Sequence[Item]]) -> "Paged[Item]":
        """`fetch` takes an offset and a limit."""
        rows = fetch((number - 1) * PAGE_SIZE, PAGE_SIZE + 1)
        return cls(rows[:PAGE_SIZE], number, len(rows) > PAGE_SIZE)

    @classmethod
    def cut(cls, number: int, rows: Sequence[Item]) -> "Paged[Item]":
        return cls.fetch(number, lambda offset, limit: rows[offset : offset + limit])


def warm_up() -> None:
    """Does what would otherwise make a server's first page take a second."""
    codegen_fingerprint()
    for template in ("base.html", "parts.html", "overview.html", "activity.html"):
        _templates().get_template(template)


@cache
def _templates() -> "Environment":
    """Made on first use, since every local command builds the application and few show a page."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(figures.FILTERS)
    templates.globals.update(access=access, address=address)
    return templates

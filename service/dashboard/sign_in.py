"""Signing in puts a token in a cookie that scripts cannot read."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import APIRouter, Form, Query, Request, Response

from gemmsmith.service.dashboard.pages import OpenRoute, redirect, render
from gemmsmith.service.http import access

router = APIRouter(route_class=OpenRoute)

COOKIE_LIFE_S = 30 * 24 * 3600

Back = Annotated[str, Query(alias="next")]


@router.get("/sign-in")
def sign_in_page(request: Request, back: Back = "") -> Response:
    """Without `next`, it leads back to the page that linked here, whose address has what was typed in it."""
    came_from = urlsplit(request.headers.get("Referer", ""))
    if not back and came_from.netloc == request.url.netloc and came_from.path != request.url.path:
        back = came_from._replace(scheme="", netloc="").geturl()
    return render(request, "sign_in.html", error=None, back=back)


@router.post("/sign-in")
async def sign_in(request: Request, token: Annotated[str, Form()] = "", back: Back = "/") -> Response:
    caller = await access.identify(request, token := token.strip())
    if not caller:
        return render(request, "sign_in.html", 422, error="This token is not valid, or was revoked.", back=back)
    response = redirect(request, back if re.fullmatch(r"/(?![/\\])[!-~]*", back) else "/")  # never to another site
    if caller is not access.LOCAL:
        secure = request.headers.get("Origin", "").startswith("https:")  # also behind a proxy that ends TLS
        response.set_cookie(access.COOKIE, token, COOKIE_LIFE_S, httponly=True, secure=secure, samesite="lax")
    return response


@router.post("/sign-out")
def sign_out(request: Request) -> Response:
    response = redirect(request, "/")
    response.delete_cookie(access.COOKIE)
    return response

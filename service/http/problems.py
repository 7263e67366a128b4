"""Every error leaves as a problem document."""

import logging
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from starlette.exceptions import HTTPException

from gemmsmith.service.errors import ServiceError, encodable
from gemmsmith.service.schemas import Problem
from gemmsmith.service.store.database import Unavailable
from gemmsmith.tuner.errors import Busy, InvalidInput
from gemmsmith.tuner.manifest.versions import TooNew

MEDIA_TYPE = "application/problem+json"
EXPECTED = (InvalidInput, Busy, ServiceError, TooNew, Unavailable, HTTPException, RequestValidationError)

log = logging.getLogger(__name__)


def problem(status: int, detail: str, field: str | None = None, headers: Mapping[str, str] | None = None) -> Response:
    body = Problem(title=HTTPStatus(status).phrase, status=status, detail=encodable(detail))
    body.field = field and encodable(field)
    return Response(body.model_dump_json(exclude_none=True), status, headers, MEDIA_TYPE)


def response(error: Exception) -> Response:
    match error:
        case InvalidInput():
            return problem(422, str(error), error.field)
        case ServiceError():
            return problem(error.status, str(error), headers=error.headers)
        case Busy():
            return problem(503, str(error), headers={"Retry-After": "10"})
        case Unavailable():
            log.error("%s", error)  # the cause names hosts and paths, which are not for callers
            return problem(
                503, "the database is out of reach, full or read-only; try again", headers={"Retry-After": "5"}
            )
        case TooNew():
            return problem(500, f"the server cannot read its store: {error}")
        case HTTPException():
            return problem(error.status_code, error.detail, headers=error.headers)
        case RequestValidationError():
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"][1:]))
            if first["type"] == "json_invalid" or not field:
                return problem(422, "body: should be a JSON object, sent as application/json", "body")
            message = "is not a known field; remove it" if first["type"] == "extra_forbidden" else first["msg"]
            return problem(422, f"{field}: {message}", field)
    return problem(500, "the server failed; its log says why")


def install(app: FastAPI) -> None:
    async def handle(_: Request, error: Exception) -> Response:
        return response(error)

    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, handle)

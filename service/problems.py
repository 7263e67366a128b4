"""Every error leaves as a problem document."""

from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from gemmsmith.service.errors import ServiceError
from gemmsmith.service.schemas import Problem
from gemmsmith.tuner.errors import InvalidInput

MEDIA_TYPE = "application/problem+json"


def problem(
    status: int, detail: str, field: str | None = None, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    body = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail, field=field)
    return JSONResponse(body.model_dump(exclude_none=True), status, headers, MEDIA_TYPE)


def install(app: FastAPI) -> None:
    @app.exception_handler(InvalidInput)
    def invalid(_: Request, error: InvalidInput) -> JSONResponse:
        return problem(422, str(error), error.field)

    @app.exception_handler(ServiceError)
    def refused(_: Request, error: ServiceError) -> JSONResponse:
        return problem(error.status, str(error))

    @app.exception_handler(HTTPException)
    def http(_: Request, error: HTTPException) -> JSONResponse:
        return problem(error.status_code, error.detail, headers=error.headers)

    @app.exception_handler(RequestValidationError)
    def malformed(_: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"][1:]))
        if first["type"] == "json_invalid" or not field:
            return problem(422, "body: should be a JSON object, sent as application/json", "body")
        message = "is not a known field; remove it" if first["type"] == "extra_forbidden" else first["msg"]
        return problem(422, f"{field}: {message}", field)

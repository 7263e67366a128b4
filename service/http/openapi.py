"""The parts of the OpenAPI document that FastAPI cannot see."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

from gemmsmith.service.http import problems
from gemmsmith.service.http.access import scope_of
from gemmsmith.service.schemas import Problem
from gemmsmith.tuner.epilogue.language import MAX_LENGTH
from gemmsmith.tuner.workload.fields import Workload

_PROBLEM = {"description": "A problem", "content": {problems.MEDIA_TYPE: {"schema": Problem.model_json_schema()}}}
_DERIVED_DEFAULTS = {
    "a_dtype": "By default `dtype`",
    "b_dtype": "By default `dtype`",
    "out_dtype": "By default A's type; but `f32` for `tf32`, `bf16` for 8-bit floats or with `scale`, "
    "and otherwise `s32` for integers, or `u32` if both are unsigned",
}
_EPILOGUE = (
    f"Assignments that compute the outputs, in at most {MAX_LENGTH} characters, such as "
    "`d[m, n] = acc + residual[m, n]`. An answer has them in their canonical spelling"
)


class Application(FastAPI):
    def __init__(self) -> None:
        responses: dict[int | str, dict[str, Any]] = {"4XX": _PROBLEM, 503: _PROBLEM}
        super().__init__(title="gemmsmith", version="1", responses=responses, docs_url=None, redoc_url=None)

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        _describe_fields(document["components"]["schemas"]["Workload"]["properties"])
        for path, operations in document["paths"].items():
            for method, operation in operations.items():
                if scope := scope_of(method.upper(), path):
                    operation["security"] = [{"token": [scope]}]
        return document


def workload_query(others: type[BaseModel]) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads a workload, and the fields of `others`, from its query itself."""
    workload = Workload.model_json_schema()
    fields = {"dtype": workload["properties"]["a_dtype"] | {"title": "Dtype"}} | workload["properties"]
    _describe_fields(fields)
    return {
        "parameters": [
            {"name": name, "in": "query", "required": name in workload["required"], "schema": schema}
            | ({"description": schema["description"]} if "description" in schema else {})
            for name, schema in (fields | others.model_json_schema()["properties"]).items()
        ]
    }


def _describe_fields(properties: dict[str, Any]) -> None:
    """Some defaults follow other fields. A generated client that sent the model's own would change the workload."""
    properties["epilogue"]["description"] = _EPILOGUE
    for name, description in _DERIVED_DEFAULTS.items():
        properties[name].pop("default", None)
        properties[name]["description"] = description

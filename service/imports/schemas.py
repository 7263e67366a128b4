"""The answer of POST /v1/imports, which the server and the client share."""

from typing import Any

from pydantic import BaseModel, Field

from gemmsmith.models.rows import LeftOut


class Import(BaseModel):
    format: str
    workloads: list[dict[str, Any]] = Field(description="One for each name and M, as POST /v1/jobs takes it")
    left_out: list[LeftOut]
    notes: list[str] = Field([], description="What was assumed, and options that may suit the file")

"""The bodies of POST /v1/bundles, which the server and the client share."""

from typing import Any

from pydantic import BaseModel, Field

from gemmsmith.service.schemas import Request, Text
from gemmsmith.tuner.bundle.index import Line
from gemmsmith.tuner.bundle.names import DEFAULT_PREFIX
from gemmsmith.tuner.manifest.span import Span
from gemmsmith.tuner.workload.operand import MAX_SIZE

MAX_KERNELS = 2000
SHA256 = r"^[0-9a-f]{64}$"


class NamedKernel(Request):
    name: Text
    id: Text
    max_m: int | None = Field(None, ge=1, le=MAX_SIZE, description="Default: as in the dispatch of a job")
    spans: list[Span] = Field([], max_length=200, description="Those of a job that this line serves")


class BundleRequest(Request):
    """Has either `kernels`, or `workloads` for the best kernel of each on each `arch`."""

    kernels: list[NamedKernel] = Field([], max_length=MAX_KERNELS)
    workloads: list[dict[str, Any]] = Field([], max_length=MAX_KERNELS)
    arch: list[Text] = Field([], max_length=16)
    allow_draft: bool = False
    prefix: Text = DEFAULT_PREFIX


class Bundle(BaseModel):
    sha256: str
    url: str = Field(description="Of the archive, relative to the server")
    bytes: int
    functions: dict[str, list[Line]]
    temporary: bool = Field(False, description="It is not kept for good, so download it now")

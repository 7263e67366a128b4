"""The two files that say what a bundle holds."""

import hashlib
import re
from collections.abc import Mapping

from pydantic import BaseModel

from gemmsmith.tuner.manifest.span import Span

INDEX = "bundle.json"
CHECKSUMS = "SHA256SUMS"  # of every other file, as `sha256sum --check` reads them


class Line(BaseModel):
    """A call takes the first line of its architecture whose `max_m` reaches M."""

    arch: str
    max_m: int
    kernel_id: str


class Index(BaseModel):
    format: int = 1
    prefix: str
    functions: dict[str, list[Line]]
    spans: dict[str, list[Span]] = {}  # of the functions that have any


def kernel_paths(kernel_id: str) -> tuple[str, str, str]:
    """Of its manifest, cubin and source."""
    return f"kernels/{kernel_id}.json", f"kernels/{kernel_id}.cubin", f"kernels/{kernel_id}.cu"


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def write_checksums(files: Mapping[str, bytes]) -> bytes:
    return "".join(f"{sha256(data)}  {path}\n" for path, data in sorted(files.items())).encode()


def read_checksums(data: bytes) -> dict[str, str]:
    """The hash of each path. A path that could lead out of the bundle's folder is not read."""
    lines = re.findall(rb"^([0-9a-f]{64})  ((?:kernels/)?\w[\w.]*)\r?$", data, re.MULTILINE)
    return {path.decode(): digest.decode() for digest, path in lines}

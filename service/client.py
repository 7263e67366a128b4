"""The client of the REST routes, which every command uses."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, Self
from urllib.parse import quote

import httpx

from gemmsmith.service.errors import ServiceError
from gemmsmith.service.schemas import Job, Page, Worker
from gemmsmith.tuner.errors import GemmsmithError, InvalidInput
from gemmsmith.tuner.kernel import Kernel
from gemmsmith.tuner.manifest import Manifest


class Client:
    """Raises InvalidInput for a request that the server refuses as such, and GemmsmithError for any other failure."""

    def __init__(self, server: str, token: str | None = None, *, transport: httpx.BaseTransport | None = None) -> None:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._http = httpx.Client(base_url=server, headers=headers, transport=transport, timeout=60)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def submit(self, workload: Mapping[str, Any], **options: object) -> Job:
        """`options` are the other fields of POST /v1/jobs."""
        return Job.model_validate_json(self._request("POST", "/v1/jobs", json={"workload": workload} | options))

    def job(self, job_id: str, wait: float = 0) -> Job:
        return Job.model_validate_json(
            self._request("GET", f"/v1/jobs/{quote(job_id)}", params={"wait": wait}, timeout=60 + wait)
        )

    def cancel(self, job_id: str) -> Job:
        return Job.model_validate_json(self._request("DELETE", f"/v1/jobs/{quote(job_id)}"))

    def workers(self) -> list[Worker]:
        return Page[Worker].model_validate_json(self._request("GET", "/v1/workers")).items

    def best(
        self,
        workload: Mapping[str, Any],
        *,
        arch: str | None = None,
        gpu: str | None = None,
        intrinsics: Sequence[str] = (),
        allow_draft: bool = False,
    ) -> Manifest:
        query = {**workload, "arch": arch, "gpu": gpu, "intrinsic": list(intrinsics), "allow_draft": allow_draft}
        params = {key: value for key, value in query.items() if value is not None}
        return Manifest.model_validate_json(self._request("GET", "/v1/kernels/best", params=params))

    def manifest(self, kernel_id: str) -> Manifest:
        return Manifest.model_validate_json(self._request("GET", f"/v1/kernels/{quote(kernel_id)}"))

    def kernel(self, manifest: Manifest) -> Kernel:
        return Kernel(manifest, self.blob(manifest.sha256), self.blob(manifest.provenance.source_sha256).decode())

    def blob(self, sha256: str) -> bytes:
        data = self._request("GET", f"/v1/blobs/{quote(sha256)}")
        if hashlib.sha256(data).hexdigest() != sha256:
            raise GemmsmithError(f"the download of {sha256} does not match its hash")
        return data

    def _request(self, method: str, path: str, **options: Any) -> bytes:
        try:
            response = self._http.request(method, path, **options)
        except httpx.HTTPError as error:
            raise GemmsmithError(f"cannot reach {self._http.base_url}: {error}") from error
        if response.is_success:
            return response.content
        problem = response.json() if "problem+json" in response.headers.get("Content-Type", "") else {}
        detail = problem.get("detail", f"{self._http.base_url} answered {response.status_code}")
        if field := problem.get("field"):
            raise InvalidInput(field, detail.removeprefix(f"{field}: "))
        raise ServiceError(response.status_code, detail)

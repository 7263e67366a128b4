"""The client of the REST routes, which every command uses."""

import hashlib
import ssl
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from math import inf
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ValidationError

from gemmsmith.service.bundles.schemas import Bundle
from gemmsmith.service.client.urls import check_unambiguous
from gemmsmith.service.errors import ServiceError
from gemmsmith.service.imports.schemas import Import
from gemmsmith.service.models.schemas import Model
from gemmsmith.service.schemas import Job, Page, Problem, State, Worker
from gemmsmith.tuner.bundle.names import DEFAULT_PREFIX
from gemmsmith.tuner.errors import GemmsmithError, InvalidInput
from gemmsmith.tuner.manifest.format import Manifest
from gemmsmith.tuner.manifest.kernel import Kernel

Answer = TypeVar("Answer", bound=BaseModel)
Fields = Mapping[str, Any]

_PAUSES_S = (0.25, 0.75, 2)  # before each retry; every request here is safe to repeat
_LONGEST_PAUSE_S = 60  # a longer Retry-After fails the request, unless the client is to keep trying
_LONGEST_WAIT_S = 3600
_PASSING_STATUSES = (429, 502, 503, 504)
_TIMEOUT_S = 120
_CONNECT_S = 5
_LAST_CHANCE_S = 10  # for an answer, once the deadline of `keep_trying` is near


class Client:
    """Raises InvalidInput for a request that the server refuses as such, and GemmsmithError for any other failure.

    A request that fails on the way, or finds the server busy, is tried three more times, as Retry-After allows.
    """

    def __init__(self, server: str, token: str | None = None, *, transport: httpx.BaseTransport | None = None) -> None:
        token = (token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise InvalidInput("token", "has characters that no token has; copy it again")
        url = _checked_url(server)
        self._http = httpx.Client(
            base_url=url,
            # Certificates are slow to load, so plain HTTP gets a context that trusts none.
            verify=url.scheme == "https" or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            headers={"Authorization": f"Bearer {token}"} if token else {},
            transport=transport,
            timeout=httpx.Timeout(_TIMEOUT_S, connect=_CONNECT_S),
        )
        self._server = self._http.base_url.netloc.decode()
        self._answered = False
        self._deadline: float | None = None
        self._on_wait: Callable[[GemmsmithError], None]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def keep_trying(
        self, seconds: float | None = None, on_wait: Callable[[GemmsmithError], None] = lambda failure: None
    ) -> None:
        """Waits out a busy or lost server, for `seconds` from now or for ever. Not one that has never answered."""
        self._deadline, self._on_wait = inf if seconds is None else time.monotonic() + seconds, on_wait

    def submit(
        self,
        workload: Fields,
        *,
        arch: str | None = None,
        gpu: str | None = None,
        intrinsics: Sequence[str] = (),
        budget: Mapping[str, float | None] | None = None,
        draft: bool = False,
        retune: bool = False,
        priority: int = 0,
    ) -> Job:
        """Starts a job, joins an open one, or answers from the store. `budget` has `trials` or `seconds`."""
        body = {"workload": dict(workload), "arch": arch, "gpu": gpu, "intrinsics": list(intrinsics)}
        options = {"budget": dict(budget or {}), "draft": draft, "retune": retune, "priority": priority}
        return self._ask(Job, "POST", "/v1/jobs", json=body | options, timeout=self._patience())

    def job(self, job_id: str, wait: float = 0) -> Job:
        """Answers when the job ends, or after `wait` seconds."""
        return self._ask(Job, "GET", _path("jobs", job_id), params={"wait": wait}, timeout=self._patience(wait))

    def jobs(self, *, state: State | None = None, requester: str | None = None) -> Iterator[Job]:
        """Newest first."""
        return self._pages(Page[Job], "/v1/jobs", state=state, requester=requester)

    def cancel(self, job_id: str) -> Job:
        """Withdraws this token's request. The job goes on if others want it, unless the token is an admin's."""
        return self._ask(Job, "DELETE", _path("jobs", job_id))

    def add_model(
        self, name: str, layers: Sequence[Fields], left_out: Sequence[str] = (), engine: Fields | None = None
    ) -> str:
        """Each layer has a `name`, a `job_id` and perhaps a `count`. Returns the path of the model's page."""
        body: dict[str, object] = {"name": name, "layers": list(map(dict, layers)), "left_out": list(left_out)}
        body |= {"engine": dict(engine)} if engine else {}
        return self._ask(Model, "POST", "/v1/models", json=body).url

    def workers(self) -> list[Worker]:
        return self._ask(Page[Worker], "GET", "/v1/workers").items

    def import_file(self, data: bytes, *, tp: int = 1, fuse: bool = False, **fields: object) -> Import:
        """The workloads in a file, and the rows left out. `fields` override the file's own."""
        return self._ask(Import, "POST", "/v1/imports", content=data, params=_query(fields) | {"tp": tp, "fuse": fuse})

    def best(
        self,
        workload: Fields,
        *,
        arch: str | None = None,
        gpu: str | None = None,
        intrinsics: Sequence[str] = (),
        allow_draft: bool = False,
    ) -> Manifest:
        """Never starts a job."""
        query = _query({**workload, "arch": arch, "gpu": gpu, "allow_draft": allow_draft})
        return self._ask(Manifest, "GET", "/v1/kernels/best", params=query | {"intrinsic": list(intrinsics)})

    def manifest(self, kernel_id: str) -> Manifest:
        return self._ask(Manifest, "GET", _path("kernels", kernel_id))

    def manifests(self, *, arch: str | None = None) -> Iterator[Manifest]:
        """Of every stored kernel, newest first."""
        return self._pages(Page[Manifest], "/v1/kernels", arch=arch)

    def revoke(self, kernel_id: str, reason: str) -> Manifest:
        """Needs the scope admin."""
        return self._ask(Manifest, "POST", f"{_path('kernels', kernel_id)}/revoke", json={"reason": reason})

    def kernel(self, manifest: Manifest) -> Kernel:
        """With its `cubin` and `source`."""
        return Kernel(manifest, self.blob(manifest.sha256), self.blob(manifest.provenance.source_sha256).decode())

    def bundle(
        self,
        *,
        kernels: Sequence[Fields] = (),
        workloads: Sequence[Fields] = (),
        arch: Sequence[str] = (),
        allow_draft: bool = False,
        prefix: str = DEFAULT_PREFIX,
        temporary: bool = False,
        pinned: str | None = None,
    ) -> Bundle:
        """Of `kernels`, each a `name` and `id`, or of the best for `workloads`. `blob` downloads it.

        The server need not keep one that is `temporary`. With `pinned`, it gives the bundle of that hash or none.
        """
        body = {"kernels": list(map(dict, kernels)), "workloads": list(map(dict, workloads)), "arch": list(arch)}
        options, query = {"allow_draft": allow_draft, "prefix": prefix}, {"temporary": temporary, "pinned": pinned}
        return self._ask(Bundle, "POST", "/v1/bundles", json=body | options, params=_query(query))

    def blob(self, sha256: str) -> bytes:
        """Checked against its hash."""
        return self._request("GET", _path("blobs", sha256), sha256)

    @property
    def _left_s(self) -> float:
        return inf if self._deadline is None else self._deadline - time.monotonic()

    def _patience(self, wait: float = 0) -> httpx.Timeout:
        """For a request about a job, so that a server that hangs cannot hold a caller long past its deadline."""
        return httpx.Timeout(wait + min(_TIMEOUT_S, max(self._left_s, _LAST_CHANCE_S)), connect=_CONNECT_S)

    def _pages(self, kind: type[Page[Answer]], path: str, **filters: object) -> Iterator[Answer]:
        cursor = None
        while True:
            page = self._ask(kind, "GET", path, params=_query(filters | {"cursor": cursor}))
            yield from page.items
            if not (cursor := page.next):
                return

    def _ask(self, answer: type[Answer], method: str, path: str, **options: Any) -> Answer:
        try:
            return answer.model_validate_json(self._request(method, path, **options))
        except ValidationError:
            raise GemmsmithError(f"{self._server} does not answer {path} as a gemmsmith server does") from None

    def _request(self, method: str, path: str, sha256: str | None = None, **options: Any) -> bytes:
        failures = 0
        while True:
            asked_s, passing = 0.0, True
            try:
                response = self._http.request(method, path, **options)
            except httpx.HTTPError as error:
                failure = GemmsmithError(f"cannot reach {self._server}: {error}")
            else:
                self._answered = True
                if not response.is_success:
                    failure, asked_s = self._refusal(response), _retry_after_s(response)
                    if response.status_code not in _PASSING_STATUSES:
                        raise failure
                elif sha256 and hashlib.sha256(response.content).hexdigest() != sha256:
                    failure, passing = GemmsmithError(f"the download of {sha256} does not match its hash"), False
                else:
                    return response.content
            pause_s = max(asked_s, _PAUSES_S[min(failures, len(_PAUSES_S) - 1)])
            left_s = self._left_s
            if passing and left_s <= 0:
                raise failure
            if passing and self._answered and self._deadline is not None:
                self._on_wait(failure)
                pause_s = min(pause_s, left_s, _LONGEST_WAIT_S)
            elif failures >= len(_PAUSES_S) or pause_s > _LONGEST_PAUSE_S:
                raise failure
            failures += 1
            time.sleep(pause_s)

    def _refusal(self, response: httpx.Response) -> GemmsmithError:
        try:
            problem = Problem.model_validate_json(response.content)
        except ValidationError:
            return ServiceError(response.status_code, f"{self._server} answered {response.status_code}")
        if problem.field:
            return InvalidInput(problem.field, problem.detail.removeprefix(f"{problem.field}: "))
        return ServiceError(response.status_code, problem.detail)


def _retry_after_s(response: httpx.Response) -> float:
    """The header has a number of seconds, or a date."""
    if (text := response.headers.get("Retry-After", "")).isdecimal():
        return float(text)
    with suppress(ValueError, TypeError):
        return (parsedate_to_datetime(text) - datetime.now(UTC)).total_seconds()
    return 0


def _checked_url(server: str) -> httpx.URL:
    check_unambiguous("server", server)
    try:
        if (url := httpx.URL(server.strip())).scheme in ("http", "https") and url.host:
            return url
    except httpx.InvalidURL:
        pass
    raise InvalidInput("server", "should be a URL such as http://localhost:8000")


def _path(collection: str, identity: str) -> str:
    if not identity.strip("."):
        raise InvalidInput("id", f"{identity!r} is not an id")
    return f"/v1/{collection}/{quote(identity, safe='')}"


def _query(fields: Fields) -> dict[str, Any]:
    return {
        key: ", ".join(map(str, value)) if isinstance(value, list | tuple) else value
        for key, value in fields.items()
        if value is not None
    }

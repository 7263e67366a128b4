"""Bundles in an OCI registry. Each is the one layer of an artifact, so the digest of its blob is the lock's hash."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any
from urllib.parse import urlsplit

import oras.container
import oras.defaults
import oras.provider
import requests

from gemmsmith.service.client import downloads
from gemmsmith.tuner.bundle.index import sha256
from gemmsmith.tuner.errors import GemmsmithError, InvalidInput

CONFIG_TYPE = "application/vnd.gemmsmith.bundle.config.v1+json"  # which registries show as the artifact's type
LAYER_TYPE = "application/vnd.gemmsmith.bundle.v1.tar+gzip"

_PART = r"[a-z0-9]+(?:(?:\.|_{1,2}|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"oci://(?P<host>[a-z0-9-]+(?:\.[a-z0-9-]+)*(?::\d{{1,5}})?)/(?P<name>{_PART}(?:/{_PART})*)/?"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@sha256:[0-9a-f]{64})?",
    re.ASCII,
)
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3})(:\d+)?")


class Repository:
    def __init__(self, url: str) -> None:
        if not (reference := _REFERENCE.fullmatch(url)):
            problem = "should be oci://REGISTRY/NAME[:TAG], with the registry and the name in lower case"
            raise InvalidInput("URL", f"{problem} and no password, which `docker login` takes")
        self._host, self._name, self._tag = reference.group("host", "name", "tag")
        self._client = _Client(self._host)

    def __str__(self) -> str:
        return f"oci://{self._host}/{self._name}"

    def pull(self, digest: str) -> bytes:
        """By its hash, so no tag matters."""
        with (
            downloads.reaching(self._host),
            self._client.get_blob(self._tagged(None), f"sha256:{digest}", stream=True) as response,
        ):
            if not response.ok:
                raise GemmsmithError(f"{self} lacks the bundle {digest}; `gemmsmith push {self}` puts it there")
            return downloads.checked(downloads.body(response), digest, str(self))

    def push(self, archive: bytes, file_name: str) -> str:
        """Returns the artifact's reference by digest, which is the same each time.

        It always gets a tag of its own, since registries delete an artifact whose only tag has moved to another.
        """
        with downloads.reaching(self._host):
            title = {"annotations": {oras.defaults.annotation_title: file_name}}
            manifest = {
                "schemaVersion": 2,
                "mediaType": oras.defaults.default_manifest_media_type,
                "config": self._upload(b"{}", CONFIG_TYPE),
                "layers": [self._upload(archive, LAYER_TYPE) | title],
            }
            for tag in filter(None, (f"bundle-{sha256(archive)}", self._tag)):
                response = self._client.upload_manifest(manifest, self._tagged(tag))
        return f"{self._host}/{self._name}@sha256:{sha256(response.request.body)}"

    def _upload(self, data: bytes, media_type: str) -> dict[str, Any]:
        descriptor = {"mediaType": media_type, "digest": f"sha256:{sha256(data)}", "size": len(data)}
        with NamedTemporaryFile(prefix="gemmsmith-") as file:
            file.write(data)
            file.flush()
            self._client.upload_blob(file.name, self._tagged(None), descriptor)
        return descriptor

    def _tagged(self, tag: str | None) -> Any:
        container = oras.container.Container("name", self._host)  # oras would take a name with a dot for a host
        container.repository, container.tag = self._name, tag
        return container


class _Client(oras.provider.Registry):  # type: ignore[misc]
    """oras's own `do_request` tries a refused password for two minutes, and keeps a token whose scope is too narrow."""

    def __init__(self, host: str) -> None:
        super().__init__(host, insecure=bool(_LOOPBACK.fullmatch(host)))
        downloads.configure(self.session)
        self.session.auth = lambda request: request  # or an entry in ~/.netrc would replace the Authorization header
        self._authorization: dict[str, str] = {}

    def do_request(
        self, url: str, method: str = "GET", headers: dict[str, str] | None = None, **options: Any
    ) -> requests.Response:
        """Raises for every failure but a blob that is not there."""

        def send() -> requests.Response:
            own = self._authorization if self._is_own(url) else {}
            response: requests.Response = self.session.request(method, url, headers=(headers or {}) | own, **options)
            return response

        if (response := send()).status_code == 401 and self._is_own(response.url):
            self._authorization = self._answer(response)
            response = send()
        if not (response.ok or (response.status_code == 404 and method in ("GET", "HEAD"))):
            raise self._refusal(response)
        return response

    def _is_own(self, url: str) -> bool:
        """A registry may send uploads and downloads on to other hosts, which must not see its credentials."""
        return urlsplit(url).hostname == urlsplit(f"//{self.hostname}").hostname

    def _answer(self, challenge: requests.Response) -> dict[str, str]:
        self.auth._auth_config = {"auths": {}} | _docker_config()  # oras itself would pass over DOCKER_CONFIG
        self.auth.load_configs(oras.container.Container("name", self.hostname))
        if challenge.headers.get("WWW-Authenticate", "").lower().startswith("bearer"):
            return dict(self.auth.authenticate_request(challenge, {}, refresh=True)[0])
        return {"Authorization": f"Basic {login}"} if (login := getattr(self.auth, "_basic_auth", None)) else {}

    def _refusal(self, response: requests.Response) -> GemmsmithError:
        reason = response.reason
        with suppress(ValueError, LookupError, TypeError):
            reason = str(response.json()["errors"][0]["message"])[:300]
        remedy = f"; run `docker login {self.hostname}` with an account that has access" * (
            response.status_code in (401, 403)
        )
        return GemmsmithError(f"{self.hostname} answered {response.status_code} ({reason}){remedy}")


def _docker_config() -> dict[str, Any]:
    path = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise InvalidInput(str(path), f"cannot be read as Docker's settings: {error}") from None

"""The state of a recheck, when a server keeps it."""

from collections.abc import Sequence

from gemmsmith.service.client.rest import Client
from gemmsmith.service.errors import ServiceError
from gemmsmith.service.kernels.certification import is_older
from gemmsmith.service.kernels.store import HASHED_LATE
from gemmsmith.service.workers.recheck_state import retunes
from gemmsmith.tuner.manifest.format import Manifest
from gemmsmith.tuner.manifest.kernel import Kernel


class ServerRecheckState:
    def __init__(self, client: Client) -> None:
        self._client = client

    def older(self) -> list[str]:
        return [
            manifest.id
            for manifest in self._client.manifests()
            if manifest.status == "verified" and (is_older(manifest) or HASHED_LATE in manifest.notes)
        ]

    def manifest(self, kernel_id: str) -> Manifest | None:
        try:
            return self._client.manifest(kernel_id)
        except ServiceError as error:
            if error.status != 404:
                raise
            return None

    def kernel(self, manifest: Manifest) -> Kernel:
        return self._client.kernel(manifest)

    def with_cubin_of(self, manifest: Manifest) -> list[Manifest]:
        stored = self._client.manifests(arch=manifest.arch)
        return [
            candidate for candidate in stored if candidate.sha256 == manifest.sha256 and candidate.status != "revoked"
        ]

    def record_pass(self, manifest: Manifest, checks: Sequence[str]) -> None:
        """A server takes nobody's word that a kernel is right, but its own workers'."""

    def revoke(self, kernel_id: str, reason: str) -> None:
        self._client.revoke(kernel_id, reason)

    def retune(self, manifest: Manifest) -> list[str]:
        requests = retunes(manifest, filter(None, [manifest.gpu]), self._client.workers())
        return [self._client.submit(**request.model_dump()).id for request in requests]

"""Bundles and lock files, as a page's links give them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fastapi import Response
from sqlalchemy.orm import Session

from gemmsmith.service.bundles import store as bundles
from gemmsmith.service.bundles.contents import functions_of, spans_of
from gemmsmith.service.bundles.schemas import MAX_KERNELS, BundleRequest, NamedKernel
from gemmsmith.service.client.lock import Lock, LockedFunction, Pin
from gemmsmith.service.errors import ServiceError
from gemmsmith.service.kernels import store
from gemmsmith.service.store.database import Database
from gemmsmith.tuner.bundle.archive import to_archive
from gemmsmith.tuner.bundle.files import bundle_files
from gemmsmith.tuner.bundle.index import INDEX, Index, sha256
from gemmsmith.tuner.bundle.names import DEFAULT_PREFIX
from gemmsmith.tuner.manifest.format import Manifest
from gemmsmith.tuner.workload.spec import Spec


@dataclass(frozen=True)
class Download:
    archive: bytes
    index: Index
    manifests: Mapping[str, Manifest]

    @classmethod
    def of(cls, session: Session, lines: Sequence[NamedKernel], prefix: str = DEFAULT_PREFIX) -> "Download":
        if len(lines) > MAX_KERNELS:
            raise ServiceError(409, f"this needs {len(lines)} kernels, and the limit for one bundle is {MAX_KERNELS}")
        request = BundleRequest(kernels=list(lines))
        functions = functions_of(session, request)
        files = bundle_files(functions, prefix, spans_of(request))
        manifests = {kernel.manifest.id: kernel.manifest for entries in functions.values() for kernel, _ in entries}
        store.mark_served(session, manifests)
        return cls(to_archive(files), Index.model_validate_json(files[INDEX]), manifests)

    def response(self) -> Response:
        return attachment(self.archive, f"{self.index.prefix}.tar.gz")

    def lock(self, database: Database, specs: Sequence[Spec], gpu: str | None) -> Lock:
        """Keeps the archive for good, since `gemmsmith fetch` will ask for it by its hash."""
        functions = {spec.name: self._locked(spec, gpu) for spec in sorted(specs, key=lambda spec: spec.name)}
        bundles.save(database, self.archive, self.index, temporary=False)
        return Lock.of(sha256=sha256(self.archive), prefix=self.index.prefix, functions=functions)

    def _locked(self, spec: Spec, gpu: str | None) -> LockedFunction:
        asked, pins = {workload.m for workload in spec.workloads}, []
        for line in self.index.functions[spec.name]:
            manifest = self.manifests[line.kernel_id]
            m, draft = manifest.workload.m, manifest.status == "draft"
            pins.append(Pin(**line.model_dump(), m=m, draft=draft, gpu=gpu, filler=m not in asked))
        workload = {name: value for name, value in spec.workloads[0].fields().items() if name != "m"}
        return LockedFunction(workload=workload, dispatch=pins, spans=self.index.spans.get(spec.name, []))


def attachment(content: bytes | str, filename: str) -> Response:
    """`filename` must be ours, and never a user's text."""
    headers = {"Content-Disposition": f'attachment; filename="{filename}"'}
    return Response(content, headers=headers, media_type="application/octet-stream")

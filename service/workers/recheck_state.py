"""Where a recheck finds its kernels and records its findings."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Protocol

from sqlalchemy import select

from gemmsmith.service.errors import ServiceError
from gemmsmith.service.jobs.submit import submit
from gemmsmith.service.kernels import certification, revocation, store
from gemmsmith.service.kernels.manifests import DamagedManifest
from gemmsmith.service.kernels.repair import repair
from gemmsmith.service.schemas import JobRequest, Worker
from gemmsmith.service.store import registry
from gemmsmith.service.store.blobs import Damaged
from gemmsmith.service.store.database import Database
from gemmsmith.service.store.tables import KernelRow, MeasurementRow
from gemmsmith.service.store.tokens import Caller
from gemmsmith.tuner.manifest.format import Manifest
from gemmsmith.tuner.manifest.kernel import Kernel

RETUNE_PRIORITY = -1  # behind the jobs that someone is waiting for
RETUNER = Caller("recheck", "tune")


class RecheckState(Protocol):
    def older(self) -> list[str]:
        """The ids of the verified kernels that have yet to pass the current certification."""

    def manifest(self, kernel_id: str) -> Manifest | None: ...

    def kernel(self, manifest: Manifest) -> Kernel: ...

    def with_cubin_of(self, manifest: Manifest) -> list[Manifest]:
        """Those that are not revoked. `manifest` itself need not be stored."""

    def record_pass(self, manifest: Manifest, checks: Sequence[str]) -> None: ...

    def revoke(self, kernel_id: str, reason: str) -> None:
        """With every other kernel that has its cubin."""

    def retune(self, manifest: Manifest) -> list[str]:
        """Gives the ids of the jobs."""


class DatabaseRecheckState:
    def __init__(self, database: Database) -> None:
        self._database = database

    def older(self, **filters: str) -> list[str]:
        with self._database.transaction() as session:
            return certification.older(session, **filters)

    def manifest(self, kernel_id: str) -> Manifest | None:
        """None if there is none, or it is damaged for good."""
        try:
            return self._manifest(kernel_id)
        except DamagedManifest:
            return self._manifest(kernel_id) if repair(self._database, kernel_id) else None

    def _manifest(self, kernel_id: str) -> Manifest | None:
        with self._database.transaction() as session:
            row = session.get(KernelRow, kernel_id)
            return store.manifest_of(session, row) if row else None

    def kernel(self, manifest: Manifest) -> Kernel:
        try:
            with self._database.transaction() as session:
                return store.load(session, manifest)
        except Damaged as error:
            self.retire(error.sha256)
            raise

    def retire(self, damaged_sha256: str) -> list[str]:
        """Revokes the kernels that need a lost blob, queues their retunes, and gives their ids."""
        owners = revocation.revoke_owners(self._database, damaged_sha256)
        for owner in owners:
            if owner.status == "verified":
                with suppress(ServiceError):  # the queue is full; the next request for it starts a search
                    self.retune(owner)
        return [owner.id for owner in owners]

    def with_cubin_of(self, manifest: Manifest) -> list[Manifest]:
        with self._database.transaction() as session:
            rows = session.scalars(select(KernelRow).filter_by(cubin_sha256=manifest.sha256, revoked_at=None)).all()
            return [store.manifest_of(session, row) for row in rows]

    def record_pass(self, manifest: Manifest, checks: Sequence[str]) -> None:
        certification.record_pass(self._database, manifest, checks)

    def revoke(self, kernel_id: str, reason: str) -> None:
        revocation.revoke(self._database, kernel_id, "recheck", reason)

    def retune(self, manifest: Manifest) -> list[str]:
        with self._database.transaction() as session:
            timed_on = session.scalars(select(MeasurementRow.gpu).filter_by(kernel_id=manifest.id)).all()
            requests = retunes(manifest, timed_on, registry.alive(session))
        return [submit(self._database, request, RETUNER).id for request in requests]


def retunes(manifest: Manifest, timed_on: Iterable[str], workers: Iterable[Worker]) -> list[JobRequest]:
    """One for each of its models of GPU that has a worker, or else one for any GPU of its architecture."""
    models: Sequence[str | None] = sorted(set(timed_on).intersection(worker.gpu for worker in workers))
    fields = manifest.workload.fields()
    return [
        JobRequest(workload=fields, arch=manifest.arch, gpu=model, retune=True, priority=RETUNE_PRIORITY)
        for model in models or [None]
    ]

"""Deletes what nobody can be relying on: old trials, and kernels that lost a race and were never given out."""

from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import delete, exists, select
from sqlalchemy.orm import Session

from gemmsmith.service.store import blobs
from gemmsmith.service.store.database import Database
from gemmsmith.service.store.tables import BestRow, BlobRow, BundleRow, JobRow, KernelRow, TrialRow

BATCH = 200  # jobs or kernels in a transaction, so that workers never wait long


class Collected(NamedTuple):
    trials: int
    kernels: int


def collect(database: Database, before: datetime) -> Collected:
    """Safe beside running servers and workers. Jobs themselves are kept, and so are the bundles of known callers."""

    def in_batches(remove: Callable[[Session, datetime], int]) -> int:
        total = 0
        while True:
            with database.transaction(blobs.LOCK) as session:
                if not (removed := remove(session, before)):
                    return total
            total += removed

    collected = Collected(in_batches(_old_trials), in_batches(_unused_kernels))
    in_batches(_temporary_bundles)
    return collected


def _old_trials(session: Session, before: datetime) -> int:
    jobs = select(JobRow.id).where(JobRow.finished_at < before, exists().where(TrialRow.job_id == JobRow.id))
    removal = delete(TrialRow).where(TrialRow.job_id.in_(session.scalars(jobs.limit(BATCH)).all()))
    return len(session.execute(removal.returning(TrialRow.number)).all())


def _temporary_bundles(session: Session, before: datetime) -> int:
    old = select(BundleRow.sha256).where(BundleRow.borrowed_at < before).limit(BATCH)
    return len(session.execute(delete(BlobRow).where(BlobRow.sha256.in_(old)).returning(BlobRow.sha256)).all())


def _unused_kernels(session: Session, before: datetime) -> int:
    """A revoked kernel stays, since its row is what keeps its schedule from being tried again."""
    unwanted = ~KernelRow.served, KernelRow.revoked_at.is_(None), ~exists().where(BestRow.kernel_id == KernelRow.id)
    old = select(KernelRow.id).where(KernelRow.created_at < before, *unwanted).limit(BATCH)
    ids = session.scalars(old.with_for_update(skip_locked=True)).all()  # whoever holds one may be waiting for us
    removal = delete(KernelRow).where(KernelRow.id.in_(ids), *unwanted)  # again: one may have just been served
    removed = session.execute(removal.returning(KernelRow.cubin_sha256, KernelRow.source_sha256)).all()
    unshared = (
        ~exists().where(column == BlobRow.sha256) for column in (KernelRow.cubin_sha256, KernelRow.source_sha256)
    )
    session.execute(delete(BlobRow).where(BlobRow.sha256.in_({digest for row in removed for digest in row}), *unshared))
    return len(removed)

"""Deletes what nobody can be relying on: old trials and jobs, temporary bundles, and kernels that were never used."""

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import Select, Text, case, cast, delete, exists, func, select
from sqlalchemy.orm import Session

from gemmsmith.service.store import blobs
from gemmsmith.service.store.database import Database
from gemmsmith.service.store.tables import (
    BestRow,
    BlobRow,
    BundleRow,
    JobRow,
    KernelRow,
    LayerRow,
    RequestRow,
    TrialRow,
    now,
)

BATCH = 200  # jobs or kernels in a transaction, so that workers never wait long


class Collected(NamedTuple):
    trials: int
    kernels: int
    jobs: int
    bundles: int


def collect(database: Database, before: datetime) -> Collected:
    """Safe beside running servers and workers."""

    def in_batches(remove: Callable[[Session, datetime], int]) -> int:
        total = 0
        while True:
            with database.transaction(blobs.LOCK) as session:
                if not (removed := remove(session, before)):
                    return total
            total += removed

    return Collected(
        trials=in_batches(_old_trials),
        kernels=in_batches(_unused_kernels),
        jobs=_old_jobs(database, before),
        bundles=in_batches(_temporary_bundles),
    )


def _old_jobs(database: Database, before: datetime) -> int:
    """Keeps a model's jobs, and those that still count towards a token's GPU time."""
    counts_as_gpu_time = (JobRow.gpu_seconds > 0) & (JobRow.finished_at > now() - timedelta(days=1))
    unwanted = ~counts_as_gpu_time, ~exists().where(LayerRow.job_id == JobRow.id)
    with database.transaction() as session:
        candidates = session.scalars(_needless_jobs(before)).all()
    total = 0
    for start in range(0, len(candidates), BATCH):
        with database.transaction(lock="gc") as session:
            batch = select(JobRow.id).where(JobRow.id.in_(candidates[start : start + BATCH]), *unwanted)
            ids = session.scalars(batch.with_for_update(skip_locked=True)).all()  # a model may be taking one
            for table in (TrialRow, RequestRow):
                session.execute(delete(table).where(table.job_id.in_(ids)))
            total += len(
                session.scalars(delete(JobRow).where(JobRow.id.in_(ids), *unwanted).returning(JobRow.id)).all()
            )
    return total


def _needless_jobs(before: datetime) -> Select[str]:
    """A function's page, and the name in its bundle, come from its jobs. So a function with kernels keeps one."""
    unfinished = JobRow.state != "succeeded"
    result = JobRow.state, JobRow.function_id, JobRow.name, JobRow.arch, JobRow.gpu, cast(JobRow.kernel_ids, Text)
    by_age = JobRow.created_at, JobRow.id
    of_result = func.row_number().over(partition_by=result, order_by=(JobRow.finished_at, *by_age))
    of_function = func.row_number().over(partition_by=JobRow.function_id, order_by=(unfinished, *by_age))
    has_kernels = exists().where(KernelRow.function_id == JobRow.function_id)
    needed = case((unfinished, (of_function == 1) & has_kernels), else_=of_result == 1)
    old = select(JobRow.id, needed.label("needed")).where(JobRow.finished_at < before).subquery()
    return select(old.c.id).where(~old.c.needed)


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

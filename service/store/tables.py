"""The schema. Every change needs a migration."""

from datetime import UTC, datetime
from typing import Any, ClassVar

from sqlalchemy import (
    JSON,
    BigInteger,
    DateTime,
    Dialect,
    Double,
    ForeignKey,
    Index,
    MetaData,
    String,
    TypeDecorator,
    desc,
    false,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from gemmsmith.service.schemas import MAX_PRIORITY, Scope

Json = dict[str, Any]
_SEARCHED = ("function_id", "m", "n", "k", "a_dtype", "b_dtype", "arch", "intrinsic", "generator", "revoked_at")


def now() -> datetime:
    return datetime.now(UTC)


class UtcDateTime(TypeDecorator[datetime]):
    """SQLite forgets the zone."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "pk": "pk_%(table_name)s",
        }
    )
    type_annotation_map: ClassVar = {
        Json: JSON,
        list[Json]: JSON,
        datetime: UtcDateTime,
        int: BigInteger,
        float: Double,
    }


class BlobRow(Base):
    __tablename__ = "blobs"
    sha256: Mapped[str] = mapped_column(primary_key=True)
    data: Mapped[bytes]


class BundleRow(Base):
    """What an archive holds, from which it can be made again. One stored before schema 0003 has no row."""

    __tablename__ = "bundles"
    sha256: Mapped[str] = mapped_column(ForeignKey("blobs.sha256", ondelete="CASCADE"), primary_key=True)
    contents: Mapped[Json]  # its bundle.json
    borrowed_at: Mapped[datetime | None] = mapped_column(index=True)  # set while it is temporary


class KernelRow(Base):
    """A compiled kernel. It is a draft until it has a measurement."""

    __tablename__ = "kernels"
    __table_args__ = (
        Index(None, "workload_id", "arch"),
        Index(None, "created_at", "id"),
        Index(None, "arch", "created_at", "id"),
        Index(None, "a_dtype", "created_at", "id"),
        Index(None, "b_dtype", "created_at", "id"),
        Index("ix_kernels_inventory", "function_id", "arch", "m", "id", "a_dtype", "revoked_at"),
        Index("ix_kernels_search", "created_at", "id", *_SEARCHED),  # so that a search reads no manifest
    )
    id: Mapped[str] = mapped_column(primary_key=True)
    workload_id: Mapped[str]
    function_id: Mapped[str]
    arch: Mapped[str]
    m: Mapped[int]
    n: Mapped[int]
    k: Mapped[int]
    a_dtype: Mapped[str]
    b_dtype: Mapped[str]
    intrinsic: Mapped[str]
    generator: Mapped[str]
    manifest: Mapped[Json]  # as compiled: no figures and no status
    manifest_sha256: Mapped[str | None]  # of its text; None if it is damaged, and its right hash is not known
    hashed_late: Mapped[bool] = mapped_column(server_default=false())  # by a migration, and not certified since
    cubin_sha256: Mapped[str] = mapped_column(ForeignKey("blobs.sha256"), index=True)
    source_sha256: Mapped[str] = mapped_column(ForeignKey("blobs.sha256"), index=True)
    created_at: Mapped[datetime] = mapped_column(default=now)
    served: Mapped[bool] = mapped_column(default=False)  # someone may hold its id, so it is kept for good
    bundled_figures: Mapped[Json | None] = mapped_column(deferred=True)  # set once, by its first bundle after a race
    revoked_at: Mapped[datetime | None]
    revoked_by: Mapped[str | None]
    revoked_reason: Mapped[str | None]


class RevokedCubinRow(Base):
    """A kernel that is saved with this cubin is revoked from the start, with this record."""

    __tablename__ = "revoked_cubins"
    sha256: Mapped[str] = mapped_column(primary_key=True)
    revoked_by: Mapped[str]
    reason: Mapped[str]


class MeasurementRow(Base):
    """The latest race of a verified kernel on one model of GPU."""

    __tablename__ = "measurements"
    __table_args__ = (
        Index(None, "speedup", "kernel_id"),
        Index(None, "time_us", "kernel_id"),
        Index(None, "kernel_id", "gpu", "speedup"),
    )
    kernel_id: Mapped[str] = mapped_column(ForeignKey("kernels.id", ondelete="CASCADE"), primary_key=True)
    gpu: Mapped[str] = mapped_column(primary_key=True)
    time_us: Mapped[float]
    baseline_us: Mapped[float | None]
    speedup: Mapped[float | None]
    details: Mapped[Json]
    measured_at: Mapped[datetime] = mapped_column(default=now)


class BestRow(Base):
    __tablename__ = "best"
    __table_args__ = (Index(None, "kernel_id", "gpu"),)
    workload_id: Mapped[str] = mapped_column(primary_key=True)
    arch: Mapped[str] = mapped_column(primary_key=True)
    gpu: Mapped[str] = mapped_column(primary_key=True)
    kernel_id: Mapped[str] = mapped_column(ForeignKey("kernels.id"), index=True)
    open_search: Mapped[bool]  # a search with no intrinsic pinned has had its say


class SwitchRow(Base):
    """The largest M at which `low_id` was measured to be the better of two neighbours in a dispatch."""

    __tablename__ = "switches"
    low_id: Mapped[str] = mapped_column(ForeignKey("kernels.id"), primary_key=True)
    high_id: Mapped[str] = mapped_column(ForeignKey("kernels.id"), primary_key=True, index=True)
    max_m: Mapped[int]


class TunedIntervalRow(Base):
    """The spans above the M of `low_id`, up to that of `high_id`. A function's first has the same kernel as both."""

    __tablename__ = "stretches"
    low_id: Mapped[str] = mapped_column(ForeignKey("kernels.id"), primary_key=True)
    high_id: Mapped[str] = mapped_column(ForeignKey("kernels.id"), primary_key=True, index=True)
    gpu: Mapped[str] = mapped_column(primary_key=True)
    spans: Mapped[list[Json]]
    raced_at: Mapped[datetime]


class JobRow(Base):
    __tablename__ = "jobs"
    __table_args__ = (
        Index(None, "created_at", "id"),
        Index(None, "requester", "finished_at"),
        Index("ix_jobs_queue", "state", "draft", desc("priority"), "turn", "created_at", "arch", "gpu"),
    )
    id: Mapped[str] = mapped_column(primary_key=True)
    open_key: Mapped[str | None] = mapped_column(unique=True)  # the request's hash, until the job ends
    name: Mapped[str]
    function_id: Mapped[str] = mapped_column(index=True)
    request: Mapped[Json]  # normalised
    arch: Mapped[str]
    gpu: Mapped[str | None]
    draft: Mapped[bool]
    requester: Mapped[str | None]  # whose GPU time it uses; None if it is from before schema 0006
    priority: Mapped[int]
    turn: Mapped[int] = mapped_column(default=0, server_default="0", index=True)  # see jobs/queue.py
    expected_seconds: Mapped[float] = mapped_column(default=0, server_default="0")  # on a GPU
    gpu_seconds: Mapped[float] = mapped_column(default=0, server_default="0")  # so far, over all its attempts
    state: Mapped[str] = mapped_column(index=True)
    worker_id: Mapped[str | None]
    ran_on: Mapped[str | None]  # the model of GPU that took it last
    attempt: Mapped[int] = mapped_column(default=0)  # rises when it is queued again; only the latest may write
    deaths: Mapped[int] = mapped_column(default=0)  # of its workers, since it last made progress
    trials_done: Mapped[int] = mapped_column(default=0)
    kernel_ids: Mapped[Json] = mapped_column(default=dict)  # of the values of M that are finished
    dispatch: Mapped[list[Json]] = mapped_column(default=list)  # each line with the spans of its interval
    error: Mapped[str | None]
    created_at: Mapped[datetime] = mapped_column(default=now)
    started_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None]


class RequestRow(Base):
    """That someone wants an open job, and where in the queue it would stand if nobody else did."""

    __tablename__ = "requests"
    __table_args__ = (Index(None, "requester", "priority", "turn"),)
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), primary_key=True)
    requester: Mapped[str] = mapped_column(primary_key=True)  # empty if it is from before schema 0006
    command: Mapped[str] = mapped_column(primary_key=True)  # the id of one with no server, which withdraws when it ends
    priority: Mapped[int]
    turn: Mapped[int]
    created_at: Mapped[datetime] = mapped_column(default=now)


class TrialRow(Base):
    __tablename__ = "trials"
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), primary_key=True)
    m: Mapped[int] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    schedule: Mapped[Json]
    outcome: Mapped[str]
    time_us: Mapped[float | None]
    detail: Mapped[str]
    elapsed_s: Mapped[float]
    final_us: Mapped[float | None]  # in the final race, if it ran there


class ModelRow(Base):
    __tablename__ = "models"
    id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str]
    left_out: Mapped[list[str]] = mapped_column(JSON)
    engine: Mapped[Json | None]  # what its functions were chosen for
    created_at: Mapped[datetime]


class LayerRow(Base):
    """Layers of one shape share a job."""

    __tablename__ = "layers"
    model_id: Mapped[str] = mapped_column(ForeignKey("models.id"), primary_key=True)
    position: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    count: Mapped[int | None]
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), index=True)
    joined: Mapped[bool]  # its job was already open for someone else


class WorkerRow(Base):
    __tablename__ = "workers"
    id: Mapped[str] = mapped_column(primary_key=True)
    host: Mapped[str]
    gpu: Mapped[str | None]  # None for a worker that compiles drafts
    arch: Mapped[str | None]
    heartbeat_at: Mapped[datetime]  # by the database's clock
    fault: Mapped[str | None]  # why it cannot work
    draining: Mapped[bool] = mapped_column(server_default=false())


class TokenRow(Base):
    __tablename__ = "tokens"
    name: Mapped[str] = mapped_column(primary_key=True)
    sha256: Mapped[str] = mapped_column(unique=True)
    scope: Mapped[Scope] = mapped_column(String)
    max_priority: Mapped[int] = mapped_column(server_default=str(MAX_PRIORITY))
    gpu_hours: Mapped[float | None]  # that it may use in a day
    created_at: Mapped[datetime] = mapped_column(default=now)
    expires_at: Mapped[datetime | None]
    revoked_at: Mapped[datetime | None]

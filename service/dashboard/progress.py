"""How far a model's tuning is, and how long the rest may take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy.orm import Session

from gemmsmith.service.jobs import store as jobs
from gemmsmith.service.jobs.effort import share_done
from gemmsmith.service.jobs.queries import JobSummary
from gemmsmith.service.models.coverage import LayerCoverage
from gemmsmith.service.schemas import Job
from gemmsmith.service.store.tables import now


@dataclass(frozen=True)
class ModelProgress:
    workloads: int
    done: float
    seconds_left: float | None
    running: Mapping[str, Job]  # by id
    waiting: Job | None  # the first open job, if none is at work

    @classmethod
    def of(cls, session: Session, layers: Sequence[LayerCoverage]) -> "ModelProgress | None":
        """None if no job is open."""
        summaries = {layer.job.id: layer.job for layer in layers if layer.job}.values()
        if not (first := next((job for job in summaries if job.open), None)):
            return None
        running = {job.id: _whole(session, job) for job in summaries if job.state == "running"}
        shares = {
            job.id: share_done(running[job.id]) if job.id in running else float(not job.open) for job in summaries
        }
        distinct = {layer.stored.job.id: layer for layer in layers}.values()
        at_work = sum(not job.waiting_for for job in running.values())
        seconds = _gpu_seconds_left(list(summaries), shares)
        return cls(
            workloads=sum(len(layer.stored.job.values_of_m) for layer in distinct),
            done=sum(
                shares[layer.job.id] * len(layer.job.values_of_m) if layer.job and layer.tuning else len(layer.kernels)
                for layer in distinct
            ),
            seconds_left=seconds / at_work if at_work and seconds is not None else None,
            running=running,
            waiting=None if at_work else _whole(session, first),
        )


def _whole(session: Session, job: JobSummary) -> Job:
    return jobs.present(session, jobs.row_of(session, job.id))


def _gpu_seconds_left(summaries: Sequence[JobSummary], shares: Mapping[str, float]) -> float | None:
    """At the pace of these jobs so far, if there is one. A job in any other state has stood still since it started."""
    paced = [(job, job.started_at) for job in summaries if job.started_at and job.state in ("running", "succeeded")]
    if not (done := sum(shares[job.id] * len(job.values_of_m) for job, _ in paced)):
        return None
    spent = sum(((job.finished_at or now()) - began).total_seconds() for job, began in paced)
    return spent / done * sum((1 - shares[job.id]) * len(job.values_of_m) for job in summaries)

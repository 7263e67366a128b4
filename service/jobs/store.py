"""Jobs and their trials in the database."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any

from pydantic import ValidationError
from sqlalchemy import ColumnElement, delete, exists, func, select, tuple_, update
from sqlalchemy.orm import Session

from gemmsmith.service.errors import NotFound
from gemmsmith.service.jobs import intervals, queue
from gemmsmith.service.kernels import best
from gemmsmith.service.schemas import OPEN_STATES, Job, JobRequest, JobTrial, Progress, State
from gemmsmith.service.store import registry
from gemmsmith.service.store.database import insert, newest_rows
from gemmsmith.service.store.tables import JobRow, Json, RequestRow, TrialRow, WorkerRow, now
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.manifest.format import Manifest
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.measure.trial import Trial
from gemmsmith.tuner.search.task import Budget

MAX_DEATHS = 5  # with no trial finished between them

log = logging.getLogger(__name__)


def row_of(session: Session, job_id: str, *, locked: bool = False) -> JobRow:
    if not (row := session.get(JobRow, job_id, with_for_update=locked or None)):
        raise NotFound(f"no job has the id {job_id}")
    return row


def present(session: Session, row: JobRow) -> Job:
    return present_all(session, [row])[0]


def present_all(session: Session, rows: Iterable[JobRow]) -> list[Job]:
    """Much faster than `present` for each, since the queue is read once."""
    positions = queue.positions(session, rows := list(rows))
    return [_present(session, row, positions.get(row.id)) for row in rows]


def _present(session: Session, row: JobRow, position: int | None) -> Job:
    request = _readable_part(row.request)
    m = request.workload.get("m")
    every: list[Any] = m if isinstance(m, list) else [m]
    budget = Budget(**request.budget.model_dump())
    progress = Progress(
        trials_done=row.trials_done,
        trials_planned=0 if row.draft else budget.trials_in_all(every),
        workloads_done=len(row.kernel_ids),
        workloads=len(every),
    )
    own = ("id", "name", "state", "error", "dispatch", "priority", "created_at", "started_at", "finished_at")
    return Job.model_validate(
        request.model_dump()
        | {name: getattr(row, name) for name in own}
        | {
            "progress": progress,
            "spans": [span for line in row.dispatch for span in line.get("spans", ())],
            "requester": row.requester,
            "position": position,
            "worker": row.worker_id,
            "waiting_for": _waiting_for(session, row),
            "kernel_id": row.dispatch[0]["kernel_id"] if len(row.dispatch) == 1 else None,
        }
    )


def _readable_part(stored: Json) -> JobRequest:
    """A newer server may share the database, and a job of its own must not break every list."""
    try:
        return JobRequest.model_validate(stored, extra="ignore")
    except ValidationError:
        return JobRequest.model_validate({key: stored[key] for key in ("workload", "arch", "gpu", "draft")})


def _waiting_for(session: Session, row: JobRow) -> str | None:
    if row.state == "running" and row.worker_id not in {worker.id for worker in registry.alive(session)}:
        return f"another worker, since {row.worker_id} is silent"
    if row.state != "queued":
        return None
    kind = "a worker that compiles drafts" if row.draft else f"a worker with a GPU of {row.gpu or row.arch}"
    if registry.serving(session, row):
        return f"its turn on {kind}"
    if unable := next((worker for worker in registry.alive(session) if registry.serves(worker, row)), None):
        why = f"cannot work: {unable.fault}" if unable.fault else "is draining"
        return f"{kind}, and none is running; {unable.id} {why}"
    attached = sorted({f"{worker.gpu} ({worker.arch})" for worker in registry.alive(session) if worker.gpu})
    return f"{kind}, and none is running" + (f"; the workers have {', '.join(attached)}" if attached else "")


def newest(session: Session, limit: int, after: str | None = None, **filters: object) -> list[Job]:
    rows = newest_rows(session, JobRow, limit, row_of(session, after) if after else None, **filters)
    return present_all(session, rows)


def change(session: Session, job_id: str, *only_if: ColumnElement[bool], **values: object) -> bool:
    """Changes a job if it is still open, and says whether it was. An ended job never changes."""
    statement = update(JobRow).where(JobRow.id == job_id, JobRow.state.in_(OPEN_STATES), *only_if).values(values)
    return session.scalar(statement.returning(JobRow.id)) is not None


def claim(session: Session, worker: WorkerRow) -> JobRow | None:
    """Starts the next job that the worker can run. One that was taken for dead gets none until it joins again."""
    waiting = queue.for_worker(worker.arch, worker.gpu).where(exists().where(WorkerRow.id == worker.id))
    first = waiting.with_only_columns(JobRow.id).limit(1).with_for_update(skip_locked=True, key_share=True)
    while job_id := session.scalar(first):
        if start(session, job_id, worker):  # on SQLite, which locks no rows, a peer may have been faster
            return row_of(session, job_id)
    return None


def start(session: Session, job_id: str, worker: WorkerRow) -> bool:
    values = {"worker_id": worker.id, "ran_on": worker.gpu, "started_at": func.coalesce(JobRow.started_at, now())}
    return change(session, job_id, JobRow.state == "queued", state="running", **values)


def queue_again(row: JobRow) -> None:
    """Ahead of its equals. Whoever was running it can no longer write."""
    row.state, row.worker_id, row.turn, row.attempt = "queued", None, queue.FIRST_TURN, row.attempt + 1


def end(session: Session, job_id: str, state: State, *only_if: ColumnElement[bool], **values: object) -> None:
    if change(session, job_id, *only_if, state=state, open_key=None, finished_at=now(), **values):
        session.execute(delete(RequestRow).filter_by(job_id=job_id))
        log.info("job %s", state, extra={"job": job_id, "error": values.get("error")})


def count_death(session: Session, row: JobRow, cause: str) -> bool:
    """Fails a job that keeps killing whatever runs it. Says whether it may go on."""
    row.deaths += 1
    if row.deaths >= MAX_DEATHS:
        end(session, row.id, "failed", error=f"died {row.deaths} times in a row; the last time, {cause}")
    return row.deaths < MAX_DEATHS


def dispatch(session: Session, manifests: Sequence[Manifest]) -> list[Json]:
    """Each kernel serves up to the measured switch to the next or, with none measured, up to its own M."""
    limits = [best.switch_point(session, low.id, high.id) or low.workload.m for low, high in pairwise(manifests)]
    limits.append(manifests[-1].max_m)
    return [{"max_m": limit, "kernel_id": manifest.id} for manifest, limit in zip(manifests, limits, strict=True)]


def dispatch_with_spans(session: Session, manifests: Sequence[Manifest], gpu: str | None) -> list[Json]:
    """The dispatch as a job keeps it: with the spans, if every interval has them."""
    lines = dispatch(session, manifests)
    spans = [intervals.find(session, end, gpu) for end in intervals.ends(manifests)]
    if not all(spans):
        return lines
    return [
        line | {"spans": [span.model_dump() for span in kernel_spans]}
        for line, kernel_spans in zip(lines, spans, strict=True)
    ]


def failed_schedules(session: Session, job_id: str) -> set[Schedule]:
    query = select(TrialRow).where(TrialRow.job_id == job_id, TrialRow.outcome != "ok")
    return {JobTrial.model_validate(row, from_attributes=True).schedule for row in session.scalars(query)}


def save_trials(session: Session, job_id: str, m: int, ended: Sequence[Trial]) -> None:
    if ended:
        insert(session, TrialRow, *map(asdict, ended), replace=True, job_id=job_id, m=m)
    change(session, job_id, trials_done=select(func.count()).where(TrialRow.job_id == job_id).scalar_subquery())


def trials(
    session: Session, job_id: str, limit: int | None = None, after: str | None = None, **filters: int
) -> list[JobTrial]:
    query = select(TrialRow).filter_by(job_id=job_id, **filters).order_by(TrialRow.m, TrialRow.number)
    if after:
        m, _, number = after.partition("-")
        if not (m.isdecimal() and number.isdecimal() and len(after) < 20):
            raise InvalidInput("cursor", "should be the `next` of the page before")
        query = query.where(tuple_(TrialRow.m, TrialRow.number) > (int(m), int(number)))
    return [JobTrial.model_validate(row, from_attributes=True) for row in session.scalars(query.limit(limit))]

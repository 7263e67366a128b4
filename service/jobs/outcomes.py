"""What a list says of a job: how its kernels fare today, on the model of GPU that it ran on."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy.orm import Session

from gemmsmith.service.jobs import store
from gemmsmith.service.kernels import results
from gemmsmith.service.schemas import Job
from gemmsmith.service.store.tables import JobRow, KernelRow, MeasurementRow


class Outcome(NamedTuple):
    job: Job
    gpus: list[str]  # several if its kernels came from the store, and it asked for no model
    result: results.Result | None  # if it has one kernel
    losses: int
    contended: int
    revoked: int


def gpu_of(job: JobRow) -> str | None:
    return job.gpu or job.ran_on


def listed(session: Session, jobs: Iterable[JobRow]) -> list[Outcome]:
    rows = list(jobs)
    query = results.keys().add_columns(MeasurementRow.speedup, KernelRow.revoked_at, results.IS_CONTENDED.label("busy"))
    query = query.where(KernelRow.id.in_({line["kernel_id"] for row in rows for line in row.dispatch}))
    timings = defaultdict(list)
    for timing in session.execute(query.order_by(MeasurementRow.measured_at.desc())):
        timings[timing.id].append(timing)
    own = {
        row.id: [max(timings[line["kernel_id"]], key=lambda timing: timing.gpu == gpu_of(row)) for line in row.dispatch]
        for row in rows
    }
    lone = results.load(session, (kernels[0][:2] for kernels in own.values() if len(kernels) == 1))
    by_key = {(timing.id, timing.gpu): timing for timing in lone}
    return [
        Outcome(
            job=job,
            gpus=sorted({timing.gpu or "" for timing in own[row.id]} - {""}) or list(filter(None, [gpu_of(row)])),
            result=by_key.get(own[row.id][0][:2]) if len(own[row.id]) == 1 else None,
            losses=sum(1 for timing in own[row.id] if timing.speedup and timing.speedup < 1),
            contended=sum(1 for timing in own[row.id] if timing.busy),
            revoked=sum(1 for timing in own[row.id] if timing.revoked_at),
        )
        for row, job in zip(rows, store.present_all(session, rows), strict=True)
    ]

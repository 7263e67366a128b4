"""Accepts a request: it is answered from the store, joins an open job, or is queued."""

from uuid import uuid4

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from gemmsmith.service.errors import ServiceError
from gemmsmith.service.jobs import intervals, store, waiters
from gemmsmith.service.kernels import best, certification
from gemmsmith.service.kernels.store import mark_served
from gemmsmith.service.schemas import Job, JobRequest
from gemmsmith.service.store import registry
from gemmsmith.service.store.database import Database
from gemmsmith.service.store.queue import LOCK, Queue
from gemmsmith.service.store.tables import JobRow, WaiterRow, now
from gemmsmith.tuner.manifest.format import Manifest
from gemmsmith.tuner.space.legal import check_pins
from gemmsmith.tuner.workload.fields import digest
from gemmsmith.tuner.workload.spec import Spec


def submit(database: Database, queue: Queue, request: JobRequest, command: str | None = None) -> Job:
    """With the id of a `command`, the job may end when that does."""
    spec = Spec.parse(request.workload)
    with database.transaction() as session:
        arch = registry.resolve_arch(session, request.arch, request.gpu, default=request.draft)
    for workload in {spec.workloads[0], spec.workloads[-1]}:
        check_pins(workload, arch, request.intrinsics)
    normal = {"workload": spec.fields(), "arch": arch.name, "intrinsics": sorted(set(request.intrinsics))}
    request = request.model_copy(update=normal)
    row = JobRow(
        id=uuid4().hex,
        name=spec.name,
        function_id=spec.workloads[0].function_id,
        request=request.model_dump(),
        **request.model_dump(include={"arch", "gpu", "draft", "priority"}),
    )
    # A name belongs to the request, and not to the work.
    key = digest(request.model_dump(exclude={"priority": True, "workload": {"name"}}))

    with database.transaction(LOCK) as session:
        if joined := session.scalar(select(JobRow).filter_by(open_key=key).with_for_update()):
            waiters.join(session, joined.id, command)
            if joined.priority < request.priority:
                joined.priority = request.priority
                if joined.state == "queued":
                    queue.offer_again(session, joined)
            return store.present(session, joined)
        if manifests := _already_tuned(session, spec, request, row):
            mark_served(session, (manifest.id for manifest in manifests))
            row.state, row.finished_at, row.dispatch = (
                "succeeded",
                now(),
                store.dispatch_with_spans(session, manifests, row.gpu),
            )
            row.kernel_ids = {str(manifest.workload.m): manifest.id for manifest in manifests}
        else:
            _check_room(session, database.settings.max_queued)
            row.state, row.open_key = "queued", key
        session.add(row)
        session.flush()
        if row.state == "queued":
            queue.offer(session, row)
            if command:
                session.add(WaiterRow(job_id=row.id, command=command))
        return store.present(session, row)


def _already_tuned(session: Session, spec: Spec, request: JobRequest, job: JobRow) -> list[Manifest]:
    if request.retune:
        return []
    manifests = []
    for workload in spec.workloads:
        if not (manifest := best.settled(session, workload, job.arch, job.gpu, request.intrinsics)):
            return []
        manifests.append(manifest)
    unmeasured = not all(intervals.find(session, end, job.gpu) for end in intervals.ends(manifests))
    needs_gpu = unmeasured or any(map(certification.is_older, manifests))
    return [] if needs_gpu and not job.draft and registry.serving(session, job) else manifests


def _check_room(session: Session, limit: int) -> None:
    if session.scalars(select(func.count()).where(JobRow.state == "queued")).one() >= limit:
        raise ServiceError(429, f"the queue is at its limit of {limit} jobs; try again later", {"Retry-After": "30"})

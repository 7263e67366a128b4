"""Accepts a request: it is answered from the store, joins an open job, or is queued."""

from collections.abc import Sequence
from uuid import uuid4

from sqlalchemy import select
from sqlalchemy.orm import Session

from gemmsmith.intrins.arch import Arch
from gemmsmith.service.jobs import effort, intervals, limits, queue, requesters, store
from gemmsmith.service.kernels import best, certification
from gemmsmith.service.kernels.store import mark_served
from gemmsmith.service.schemas import Job, JobRequest
from gemmsmith.service.store import registry
from gemmsmith.service.store.database import Database
from gemmsmith.service.store.tables import JobRow, now
from gemmsmith.service.store.tokens import Caller
from gemmsmith.tuner.manifest.format import Manifest
from gemmsmith.tuner.space.legal import check_pins
from gemmsmith.tuner.workload.fields import digest
from gemmsmith.tuner.workload.spec import Spec


def submit(database: Database, request: JobRequest, caller: Caller, command: str = "") -> Job:
    """With the id of a `command`, the job may end when that does."""
    spec = Spec.parse(request.workload)
    with database.transaction() as session:
        arch = registry.resolve_arch(session, request.arch, request.gpu, default=request.draft)
    check_tunable(spec, arch, request.intrinsics)
    normal = {"workload": spec.fields(), "arch": arch.name, "intrinsics": sorted(set(request.intrinsics))}
    request = request.model_copy(update=normal | {"priority": min(request.priority, caller.max_priority)})
    row = JobRow(
        id=uuid4().hex,
        name=spec.name,
        function_id=spec.workloads[0].function_id,
        request=request.model_dump(),
        requester=caller.name,
        **request.model_dump(include={"arch", "gpu", "draft", "priority"}),
    )
    # A name belongs to the request, and not to the work.
    key = digest(request.model_dump(exclude={"priority": True, "workload": {"name"}}))

    with database.transaction(queue.LOCK) as session:
        if joined := session.scalar(select(JobRow).filter_by(open_key=key).with_for_update()):
            requesters.add(session, row := joined, caller.name, command, request.priority)
        elif manifests := _already_tuned(session, spec, request, row):
            mark_served(session, (manifest.id for manifest in manifests))
            row.state, row.finished_at = "succeeded", now()
            row.dispatch = store.dispatch_with_spans(session, manifests, row.gpu)
            row.kernel_ids = {str(manifest.workload.m): manifest.id for manifest in manifests}
            session.add(row)
        else:
            row.state, row.open_key = "queued", key
            row.expected_seconds = 0 if row.draft else effort.tuning_s(spec.workloads, request.budget)
            limits.check_gpu_time(session, row, caller)
            limits.check_room(session, database.settings.max_queued)
            requesters.add(session, row, caller.name, command, request.priority)
    with database.transaction() as session:  # without the lock, since finding its position may read the whole queue
        return store.present(session, row)


def check_tunable(spec: Spec, arch: Arch, intrinsics: Sequence[str]) -> None:
    for workload in {spec.workloads[0], spec.workloads[-1]}:
        check_pins(workload, arch, intrinsics)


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

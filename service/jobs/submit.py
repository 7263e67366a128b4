"""Accepts a request: it is answered from the store, joins an open job, or is queued."""

from itertools import pairwise
from uuid import uuid4

from sqlalchemy import select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from gemmsmith.service.database import Database
from gemmsmith.service.jobs import store
from gemmsmith.service.jobs.queue import Queue
from gemmsmith.service.kernels import best
from gemmsmith.service.schemas import Job, JobRequest
from gemmsmith.service.tables import JobRow, now
from gemmsmith.service.workers import registry
from gemmsmith.tuner.manifest import Manifest
from gemmsmith.tuner.space import check_pins
from gemmsmith.tuner.spec import Spec
from gemmsmith.tuner.workload import digest


def submit(database: Database, queue: Queue, request: JobRequest) -> Job:
    spec = Spec.parse(request.workload)
    with database.transaction() as session:
        arch = registry.resolve_arch(session, request.arch, request.gpu, default=request.draft)
    for workload in {spec.workloads[0], spec.workloads[-1]}:
        check_pins(workload, arch, request.intrinsics)
    normal = {"workload": spec.fields(), "arch": arch.name, "intrinsics": sorted(set(request.intrinsics))}
    request = request.model_copy(update=normal)
    try:
        return _submit(database, queue, spec, request)
    except IntegrityError:  # the same request got there first
        return _submit(database, queue, spec, request)


def _submit(database: Database, queue: Queue, spec: Spec, request: JobRequest) -> Job:
    # A name belongs to the request, and not to the work.
    key = digest(request.model_dump(exclude={"priority": True, "workload": {"name"}}))
    with database.transaction() as session:
        if row := session.scalar(select(JobRow).filter_by(open_key=key)):
            return store.present(session, row)
        row = JobRow(
            id=uuid4().hex,
            name=spec.name,
            function_id=spec.workloads[0].function_id,
            request=request.model_dump(),
            **request.model_dump(include={"arch", "gpu", "draft", "priority"}),
        )
        if manifests := _already_tuned(session, spec, request):
            row.state, row.finished_at, row.dispatch = "succeeded", now(), store.dispatch(session, manifests)
            row.kernel_ids = {str(each.workload.m): each.id for each in manifests}
        else:
            row.state, row.open_key = "queued", key
        session.add(row)
        session.flush()
        if row.state == "queued":
            queue.enqueue(session, row)
        return store.present(session, row)


def _already_tuned(session: Session, spec: Spec, request: JobRequest) -> list[Manifest]:
    assert request.arch
    found = (best.settled(session, each, request.arch, request.gpu, request.intrinsics) for each in spec.workloads)
    manifests = [manifest for manifest in found if manifest]
    if request.retune or len(manifests) < len(spec.workloads):
        return []
    unmeasured = any(best.switch_point(session, low.id, high.id) is None for low, high in pairwise(manifests))
    can_measure = not request.draft and registry.serving(session, request.arch, request.gpu, draft=False)
    return [] if unmeasured and can_measure else manifests

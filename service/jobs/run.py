"""Runs a job on a worker. It may be started twice, so each write is idempotent and finished work is kept."""

import logging
from dataclasses import dataclass
from itertools import pairwise

from sqlalchemy import select

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.service.database import Database, insert
from gemmsmith.service.errors import ServiceError
from gemmsmith.service.jobs import store
from gemmsmith.service.kernels import best
from gemmsmith.service.kernels import store as kernels
from gemmsmith.service.schemas import OPEN_STATES, JobRequest
from gemmsmith.service.tables import JobRow, KernelRow, SwitchRow, now
from gemmsmith.tuner.build import draft
from gemmsmith.tuner.errors import Cancelled, GemmsmithError
from gemmsmith.tuner.spec import Spec
from gemmsmith.tuner.trial import Trial
from gemmsmith.tuner.tuning import Budget, Task, Tuner
from gemmsmith.tuner.workload import Workload

log = logging.getLogger(__name__)


def run_job(database: Database, job_id: str, worker_id: str, tuner: Tuner | None) -> None:
    with database.transaction() as session:
        row = store.row_of(session, job_id)
        if not store.change(session, job_id, state="running", worker_id=worker_id, started_at=row.started_at or now()):
            return
    try:
        _Run(database, row, JobRequest.model_validate(row.request), tuner).finish()
    except Cancelled:
        pass
    except Exception as error:
        if not isinstance(error, GemmsmithError):
            log.exception("job %s failed", job_id)
        with database.transaction() as session:
            store.end(session, job_id, "failed", error=str(error) or type(error).__name__)


@dataclass
class _Run:
    database: Database
    job: JobRow
    request: JobRequest
    tuner: Tuner | None

    def finish(self) -> None:
        ids = dict(self.job.kernel_ids)
        for workload in Spec.parse(self.request.workload).workloads:
            if str(workload.m) not in ids:
                ids[str(workload.m)] = self._tune(self.tuner, workload) if self.tuner else self._draft(workload)
                with self.database.transaction() as session:
                    if not store.change(session, self.job.id, kernel_ids=ids):
                        return
        ordered = [ids[m] for m in sorted(ids, key=int)]
        with self.database.transaction() as session:
            manifests = [kernels.manifest_of(session, kernels.row_of(session, each)) for each in ordered]
        for low, high in pairwise(manifests) if self.tuner else ():
            with self.database.transaction() as session:
                known, pair = (
                    best.switch_point(session, low.id, high.id),
                    [kernels.load(session, each) for each in (low, high)],
                )
            if known is None and self.tuner and not self._cancelled():
                max_m = self.tuner.switch_point(*pair)
                with self.database.transaction() as session:
                    insert(session, SwitchRow, low_id=low.id, high_id=high.id, max_m=max_m)
        with self.database.transaction() as session:
            store.end(session, self.job.id, "succeeded", dispatch=store.dispatch(session, manifests))

    def _draft(self, workload: Workload) -> str:
        kernel = draft(workload, ARCHS[self.job.arch], self.request.intrinsics)
        with self.database.transaction() as session:
            if (stored := session.get(KernelRow, kernel.manifest.id)) and stored.revoked_at:
                raise ServiceError(409, f"the draft for m = {workload.m} was revoked: {stored.revoked_reason}")
            kernels.save(session, kernel)
        return kernel.manifest.id

    def _tune(self, tuner: Tuner, workload: Workload) -> str:
        arch, gpu, pins = self.job.arch, tuner.gpu.name, self.request.intrinsics

        def save(trial: Trial) -> None:
            with self.database.transaction() as session:
                store.save_trial(session, self.job.id, workload.m, trial)

        with self.database.transaction() as session:
            if not self.request.retune and (stored := best.settled(session, workload, arch, self.job.gpu, pins)):
                return stored.id
            holder = best.find(session, workload, arch, gpu)
            earlier = store.trials(session, self.job.id, m=workload.m)
            revoked = (
                select(KernelRow).filter_by(workload_id=workload.id, arch=arch).where(KernelRow.revoked_at.is_not(None))
            )
            task = Task(
                workload,
                pins,
                Budget(**self.request.budget.model_dump()),
                history=[Trial(t.number, t.schedule, t.outcome, t.time_us, t.detail, t.elapsed_s) for t in earlier],
                seeds=best.nearby_schedules(session, workload, arch),
                banned=[kernels.present(row, None).schedule for row in session.scalars(revoked)],
                holder=kernels.load(session, holder) if holder and holder.gpu == gpu else None,
                on_trial=save,
                cancelled=self._cancelled,
            )
        result = tuner.tune(task)
        with self.database.transaction() as session:
            return best.record(session, result, pins)

    def _cancelled(self) -> bool:
        with self.database.transaction() as session:
            return session.scalar(select(JobRow.state).filter_by(id=self.job.id)) not in OPEN_STATES

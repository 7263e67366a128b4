"""Runs one attempt at a job. It may be cut short at any point, so finished work is stored as it goes, and kept."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial

from pydantic import ValidationError
from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.service.catalogue import checked_arch
from gemmsmith.service.errors import explanation
from gemmsmith.service.jobs import finals, intervals, queue, store, verdicts
from gemmsmith.service.kernels import best, certification, revocation
from gemmsmith.service.kernels import store as kernels
from gemmsmith.service.kernels.manifests import DamagedManifest
from gemmsmith.service.kernels.repair import repair
from gemmsmith.service.schemas import JobRequest
from gemmsmith.service.store.blobs import Damaged
from gemmsmith.service.store.database import Database, Unavailable
from gemmsmith.service.store.tables import JobRow
from gemmsmith.tuner.errors import Cancelled, GemmsmithError, InvalidInput
from gemmsmith.tuner.manifest.format import Manifest
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.measure.sandbox import ChildLost
from gemmsmith.tuner.measure.trial import Trial
from gemmsmith.tuner.search.m_sweep import MSweep, TunedInterval
from gemmsmith.tuner.search.task import Budget, Searched, Task
from gemmsmith.tuner.search.tuning import Tuner
from gemmsmith.tuner.space.draft import draft
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.spec import Spec

RETRY_S = 1
RECHECK_S = 0.5  # between two questions whether the job is still ours. Each write asks for itself

log = logging.getLogger(__name__)


def run_job(database: Database, job: JobRow, tuner: Tuner | None) -> None:
    """Takes a job that was just claimed. Waits out a lost database. Without a tuner, compiles drafts."""
    log.info("job started", extra={"job": job.id, "worker": job.worker_id})
    while True:
        try:
            return _Run(database, job, tuner).finish()
        except Unavailable as error:
            log.warning("%s", error, extra={"job": job.id})
            time.sleep(RETRY_S)


@dataclass
class _Run:
    database: Database
    job: JobRow
    tuner: Tuner | None
    counted_until: float = field(default_factory=time.monotonic)  # in the job's `gpu_seconds`
    ours_until: float = 0  # for `_taken_away`

    @cached_property
    def request(self) -> JobRequest:
        """The server accepted it, so what is refused here comes from another release."""
        try:
            request = JobRequest.model_validate(self.job.request)
            Spec.parse(request.workload)
            checked_arch(self.job.arch)
        except ValidationError as error:
            first = error.errors()[0]
            fault = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        except InvalidInput as error:
            fault = str(error)
        else:
            return request
        raise GemmsmithError(f"the worker {self.job.worker_id} cannot read this request; upgrade it ({fault})")

    def finish(self) -> None:
        repaired = set()
        try:
            while True:
                try:
                    if self._conclude():
                        return
                    self._work()
                except ChildLost as error:  # outside a trial, so perhaps through no fault of the job
                    with self._writing(progress=False) as session:
                        store.count_death(session, store.row_of(session, self.job.id), str(error))
                except Damaged as error:  # a stored kernel, which the job must now do without
                    log.warning("%s", error, extra={"job": self.job.id})
                    revocation.revoke_owners(self.database, error.sha256)
                except DamagedManifest as error:
                    if error.kernel_id in repaired:
                        raise
                    repair(self.database, error.kernel_id)
                    repaired.add(error.kernel_id)
        except Cancelled:
            log.info("job given up", extra={"job": self.job.id})
        except Unavailable:
            raise
        except Exception as error:
            if not isinstance(error, GemmsmithError):
                log.exception("unexpected error", extra={"job": self.job.id})
            with self.database.transaction() as session:
                store.end(session, self.job.id, "failed", self._ours, error=explanation(error))

    def _conclude(self) -> bool:
        """Ends the job if nothing is left to do, which a revocation can change at any time."""
        with self._writing(progress=False) as session:
            manifests = self._finished(session)
            if len(manifests) < len(self._workloads) or self._unmeasured(session, intervals.ends(manifests)):
                return False
            if self.tuner and any(map(certification.is_older, manifests)):
                return False
            store.end(
                session, self.job.id, "succeeded", dispatch=store.dispatch_with_spans(session, manifests, self.job.gpu)
            )
        return True

    def _work(self) -> None:
        if self.tuner:
            self._certify_older(self.tuner)
        with self.database.transaction() as session:
            done = {manifest.workload.m for manifest in self._finished(session)}
        left = [workload for workload in self._workloads if workload.m not in done]
        if self.tuner:
            with self.tuner.working(self._taken_away):
                self._tune(self.tuner, left)
        else:
            for workload in left:
                self._draft(workload)

    def _certify_older(self, tuner: Tuner) -> None:
        """The stored kernels that the job may answer with, if they have only passed an older certification."""
        with self.database.transaction() as session:
            kept = store.row_of(session, self.job.id).kernel_ids.values()
            kernel_ids = sorted({*kept, *best.best_kernels(session, self._workloads, self.job.arch)})
        for kernel_id in kernel_ids:
            with self.database.transaction() as session:  # only now, since it may share the cubin of one that failed
                row = kernels.row_of(session, kernel_id)
                if row.revoked_at or not certification.is_older(manifest := kernels.manifest_of(session, row)):
                    continue
                kernel = kernels.load(session, manifest)
            verdict = verdicts.judge(tuner, kernel, self._taken_away)
            if verdict.fault:
                revocation.revoke(self.database, kernel_id, "recheck", verdicts.reason_for(verdict.fault))
            else:
                certification.record_pass(self.database, manifest, verdict.checks)

    def _draft(self, workload: Workload) -> None:
        kernel = draft(workload, ARCHS[self.job.arch], self.request.intrinsics)
        with self._writing() as session:
            if (stored := kernels.save(session, kernel)).revoked_at:
                raise GemmsmithError(f"the draft for m = {workload.m} was revoked: {stored.revoked_reason}")
            self._keep(session, workload, stored.id)

    def _tune(self, tuner: Tuner, workloads: list[Workload]) -> None:
        """Sweeps each interval as soon as it can, while the GPU still holds the operands of its upper end."""
        tasks = [task for workload in workloads if (task := self._task(workload))]
        found = tuner.search(tasks) if tasks else []
        self._anticipate(tuner)
        with self.database.transaction() as session:  # only once, since the sweep knows those that are stored later
            proven = intervals.proven(session, self._workloads[0], self.job.arch, self.request.intrinsics)
        sweep = MSweep(tuner, self._workloads)
        for searched in found:
            self._settle(tuner, searched)
            self._sweep(tuner, sweep, proven, [searched.task.workload])
        swept = [searched.task.workload for searched in found]
        self._sweep(tuner, sweep, proven, [workload for workload in self._workloads if workload not in swept])

    def _task(self, workload: Workload) -> Task | None:
        """None if the store has the answer, which the job then keeps."""
        arch, pins = self.job.arch, self.request.intrinsics

        def save(trials: Sequence[Trial]) -> None:
            with self._writing() as session:
                store.save_trials(session, self.job.id, workload.m, trials)
            for trial in (trial for trial in trials if trial.outcome == "wrong"):
                revocation.revoke_schedule(self.database, workload, arch, trial.schedule, trial.detail)

        def save_finals(times_us: dict[int, float]) -> None:
            with self._writing(progress=False) as session:
                finals.save(session, self.job.id, workload.m, times_us)

        with self._writing(progress=False) as session:
            if not self.request.retune and (stored := best.settled(session, workload, arch, self.job.gpu, pins)):
                self._keep(session, workload, stored.id)
                return None
            earlier = store.trials(session, self.job.id, m=workload.m)
            return Task(
                workload,
                pins,
                Budget(**self.request.budget.model_dump()).at(workload.m, (workload.m for workload in self._workloads)),
                history=[Trial(t.number, t.schedule, t.outcome, t.time_us, t.detail, t.elapsed_s) for t in earlier],
                seeds=best.nearby_schedules(session, workload, arch),
                banned=best.revoked_schedules(session, workload, arch),
                on_trials=save,
                on_finals=save_finals,
            )

    def _anticipate(self, tuner: Tuner) -> None:
        """The cores have little to do from here on, so they start on the job that is likely to come next."""
        with self.database.transaction() as session:
            following = session.scalar(queue.for_worker(self.job.arch, tuner.gpu.name).limit(1))
        if following:
            with suppress(GemmsmithError):  # that job's own run will report it
                run = _Run(self.database, following, tuner)
                tuner.anticipate(run._workloads, run.request.intrinsics)

    def _settle(self, tuner: Tuner, searched: Searched) -> None:
        """Keeps no kernel if the best one changed meanwhile. The next attempt then goes straight to the finals."""
        workload = searched.task.workload
        with self.database.transaction() as session:
            current = best.current(session, workload, self.job.arch, tuner.gpu.name)
            rival = kernels.load(session, current) if current else None
            failed = store.failed_schedules(session, self.job.id)
        result = tuner.conclude(searched.without(failed), rival)
        with self._writing(lock=workload.id) as session:
            if kernel_id := best.record(session, result, self.request.intrinsics, raced=current):
                self._keep(session, workload, kernel_id)

    def _sweep(self, tuner: Tuner, sweep: MSweep, proven: Sequence[Schedule], up_to: Sequence[Workload]) -> None:
        """The interval below each of these, if it has both its kernels and no spans."""
        every = [workload.m for workload in self._workloads]
        for high in up_to:
            ends = every[: every.index(high.m) + 1][-2:]
            with self.database.transaction() as session:
                manifests = self._finished(session, ends)
                if len(manifests) < len(ends) or not self._unmeasured(session, [pair := intervals.ends(manifests)[-1]]):
                    continue
                *low, top = (kernels.load(session, manifest) for manifest in manifests)
                trials = [trial for m in ends for trial in store.trials(session, self.job.id, m=m)]
                wrong = store.failed_schedules(session, self.job.id)
                candidates = intervals.candidates(session, top.manifest, proven, trials)
            interval = sweep.tuned_interval(
                low[0] if low else None, top, (schedule for schedule in candidates if schedule not in wrong)
            )
            tuner.defer(partial(self._save_interval, pair, tuner.gpu.name, interval))

    def _save_interval(self, pair: intervals.Ends, gpu: str, interval: TunedInterval) -> None:
        with self._writing() as session:
            intervals.save(session, pair, gpu, interval)

    @cached_property
    def _workloads(self) -> tuple[Workload, ...]:
        return Spec.parse(self.request.workload).workloads

    def _finished(self, session: Session, only: Sequence[int] | None = None) -> list[Manifest]:
        """By rising M."""
        kept = store.row_of(session, self.job.id).kernel_ids
        rows = (kernels.row_of(session, kernel_id) for m, kernel_id in kept.items() if only is None or int(m) in only)
        return [kernels.manifest_of(session, row) for row in sorted(rows, key=lambda row: row.m) if not row.revoked_at]

    def _unmeasured(self, session: Session, pairs: list[intervals.Ends]) -> bool:
        since = self.job.started_at if self.request.retune else None
        return bool(self.tuner) and not all(intervals.find(session, pair, self.job.gpu, since) for pair in pairs)

    def _keep(self, session: Session, workload: Workload, kernel_id: str) -> None:
        kernels.mark_served(session, [kernel_id])
        earlier = store.row_of(session, self.job.id).kernel_ids
        store.change(session, self.job.id, kernel_ids=earlier | {str(workload.m): kernel_id})

    @property
    def _ours(self) -> ColumnElement[bool]:
        return JobRow.attempt == self.job.attempt

    @contextmanager
    def _writing(self, lock: str | None = None, *, progress: bool = True) -> Iterator[Session]:
        """Holds the job's row, so that nothing is stored once it has been cancelled or has moved to another worker."""
        since, self.counted_until = self.counted_until, time.monotonic()
        used = JobRow.gpu_seconds + (self.counted_until - since if self.tuner else 0)
        with self.database.transaction(lock) as session:
            deaths = 0 if progress else JobRow.deaths
            if not store.change(session, self.job.id, self._ours, deaths=deaths, gpu_seconds=used):
                raise Cancelled("the job is no longer this worker's")
            yield session

    def _taken_away(self) -> bool:
        if time.monotonic() < self.ours_until:
            return False
        with self.database.transaction() as session:
            ours = session.scalar(select(JobRow.id).filter_by(id=self.job.id, state="running").where(self._ours))
        self.ours_until = time.monotonic() + RECHECK_S if ours else 0
        return not ours

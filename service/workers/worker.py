"""A worker: it takes jobs from its queue, one at a time, and watches over its peers, until it is told to stop."""

import logging
import socket
import threading
import time
from contextlib import nullcontext, suppress

from dbos import DBOS, DBOSPortableJSONSerializer
from sqlalchemy import select

from gemmsmith.service.errors import explanation
from gemmsmith.service.jobs.run import run_job
from gemmsmith.service.store import queue
from gemmsmith.service.store.database import Database, Unavailable
from gemmsmith.service.store.queue import Offer, Queue
from gemmsmith.service.store.registry import HEARTBEAT_S, SILENT_FOR
from gemmsmith.service.store.tables import JobRow, WorkerRow
from gemmsmith.service.workers import membership
from gemmsmith.service.workers.idle import IdleRechecks
from gemmsmith.service.workers.recheck_state import DatabaseRecheckState
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.runtime.driver import Gpu
from gemmsmith.tuner.search.tuning import Tuner

POLL_S = 0.1  # the longest that a GPU idles between two queued jobs

log = logging.getLogger(__name__)


def worker_id(gpu: Gpu | None) -> str:
    """Stable, so that a restarted worker frees its own job at once."""
    return f"gpu-{gpu.uuid}" if gpu else f"drafts-{socket.gethostname()}"


def report_fault(database: Database, gpu: Gpu | None, error: Exception) -> None:
    """For a worker that is about to exit because of `error`. The database may be what is at fault."""
    with suppress(GemmsmithError), database.transaction(queue.LOCK) as session:
        membership.fail(session, Queue(database), _row_of(gpu), explanation(error))


def _row_of(gpu: Gpu | None) -> WorkerRow:
    return WorkerRow(id=worker_id(gpu), host=socket.gethostname(), gpu=gpu and gpu.name, arch=gpu and gpu.arch)


class Worker:
    """One in a process, which must exit when `run` returns: a job in progress is fenced out, not joined."""

    def __init__(self, database: Database, tuner: Tuner | None, stop: threading.Event) -> None:
        """Without a tuner, compiles drafts."""
        self._database, self._queue, self._tuner, self._stop = database, Queue(database), tuner, stop
        self._row = _row_of(tuner.gpu if tuner else None)
        self._joined = threading.Event()
        self._failure: Exception | None = None  # in the thread of a job, where DBOS would only record it
        self._rechecks = tuner and IdleRechecks(DatabaseRecheckState(database, self._queue), tuner, self._row.id, stop)

    def run(self, last_death: str) -> None:
        """`last_death` says how the last process of this identity ended, should it have left a job behind."""
        self._listen()  # first, so that a worker that is listed with no fault can take jobs
        with self._database.transaction(queue.LOCK) as session:
            membership.release(session, self._queue, self._row.id, last_death)
            membership.join(session, self._queue, self._row)
        self._joined.set()
        if self._rechecks:
            threading.Thread(target=self._rechecks.run, name="rechecks", daemon=True).start()
        log.info("worker started", extra={"worker": self._row.id, "gpu": self._row.gpu})
        judge_from = 0.0
        while not self._stop.wait(HEARTBEAT_S):
            try:
                self._beat()
                if time.monotonic() > judge_from:
                    self._take_over()
            except Unavailable as error:
                log.warning("%s", error, extra={"worker": self._row.id})
                judge_from = time.monotonic() + SILENT_FOR.total_seconds()  # nobody else could beat either
        if self._failure:
            raise self._failure
        with self._database.transaction(queue.LOCK) as session:
            membership.leave(session, self._queue, self._row.id)
        log.info("worker stopped", extra={"worker": self._row.id})

    def _listen(self) -> None:
        @DBOS.step()
        def step(job_id: str, attempt: int) -> None:
            self._joined.wait()
            with self._rechecks.paused() if self._rechecks else nullcontext():
                if not self._stop.is_set():
                    self._take(Offer(job_id, attempt))
                if self._stop.is_set():
                    threading.Event().wait()  # the offer stays pending, and is recovered once this process has gone

        @DBOS.workflow(name=queue.WORKFLOW, max_recovery_attempts=None)  # deaths are counted for the job
        def workflow(job_id: str, attempt: int) -> None:
            step(job_id, attempt)

        DBOS(
            config={
                "name": "gemmsmith",
                "system_database_url": self._database.settings.database_url,
                "application_version": queue.APPLICATION_VERSION,
                "executor_id": self._row.id,
                "serializer": DBOSPortableJSONSerializer(),
                "run_migrations": False,
                "use_listen_notify": False,
                "sys_db_pool_size": 4,
                "log_level": "ERROR",
            }
        )
        DBOS.listen_queues([queue.name(self._row)])
        DBOS.launch()
        DBOS.register_queue(queue.name(self._row), worker_concurrency=1, polling_interval_sec=POLL_S)

    def _take(self, offer: Offer) -> None:
        try:
            if not run_job(self._database, offer, self._row.id, self._tuner):
                with suppress(Unavailable):
                    self._drop_void_offers()
        except Exception as error:  # the job could not even be failed, so it would be held for ever
            self._failure = error
            self._stop.set()

    def _beat(self) -> None:
        with self._database.transaction() as session:
            registered = membership.beat(session, self._row.id)
        if not registered:
            with self._database.transaction(queue.LOCK) as session:
                membership.join(session, self._queue, self._row)

    def _take_over(self) -> None:
        """Frees the jobs that departed workers were running, and the offers that they had taken but not claimed."""
        with self._database.transaction() as session:
            silent = membership.silent(session)
        if silent:
            with self._database.transaction(queue.LOCK) as session:
                membership.remove_silent(session, self._queue)
        with self._database.transaction() as session:  # which also turns an outage under DBOS into Unavailable
            taken = DBOS.list_workflows(status="PENDING", load_input=False, load_output=False)
            working = session.scalars(select(WorkerRow.id).filter_by(fault=None))
            departed = {workflow.executor_id for workflow in taken} - set(working)
            DBOS.recover_workflows([executor for executor in departed if executor])

    def _drop_void_offers(self) -> None:
        """Jobs that were cancelled, or claimed on another queue, would otherwise cost a poll each."""
        oldest = DBOS.list_workflows(queue_name=queue.name(self._row), status="ENQUEUED", limit=200, load_input=False)
        offers = {workflow.workflow_id: Offer.of(workflow.workflow_id) for workflow in oldest}
        query = select(JobRow.id, JobRow.attempt).where(JobRow.id.in_([offer.job_id for offer in offers.values()]))
        with self._database.transaction() as session:
            standing = set(map(Offer._make, session.execute(query.filter_by(state="queued"))))
        DBOS.cancel_workflows([workflow_id for workflow_id, offer in offers.items() if offer not in standing])

"""A worker: it takes jobs from the queue, one at a time, and watches over its peers, until it is told to stop."""

import logging
import socket
import threading
import time
from contextlib import nullcontext, suppress

from gemmsmith.service.errors import explanation
from gemmsmith.service.jobs import store
from gemmsmith.service.jobs.run import run_job
from gemmsmith.service.store.database import Database, Unavailable
from gemmsmith.service.store.registry import HEARTBEAT_S, SILENT_FOR
from gemmsmith.service.store.tables import JobRow, WorkerRow
from gemmsmith.service.workers import membership
from gemmsmith.service.workers.idle import IdleRechecks
from gemmsmith.service.workers.recheck_state import DatabaseRecheckState
from gemmsmith.tuner.codegen.fingerprint import codegen_fingerprint
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.runtime.driver import Gpu
from gemmsmith.tuner.search.tuning import Tuner

# Between two looks at an empty queue, a worker waits for a tenth of the time that it has been idle, within these.
SHORTEST_POLL_S, LONGEST_POLL_S = 0.05, 0.5
LATE_S = SILENT_FOR.total_seconds() / 2  # between its own beats, and a worker doubts the database, not its peers

log = logging.getLogger(__name__)


def worker_id(gpu: Gpu | None) -> str:
    """Stable, so that a restarted worker frees its own job at once."""
    return f"gpu-{gpu.uuid}" if gpu else f"drafts-{socket.gethostname()}"


def report_fault(database: Database, gpu: Gpu | None, error: Exception) -> None:
    """For a worker that is about to exit because of `error`. The database may be what is at fault."""
    with suppress(GemmsmithError), database.transaction(membership.LOCK) as session:
        membership.fail(session, _row_of(gpu), explanation(error))


def _row_of(gpu: Gpu | None) -> WorkerRow:
    return WorkerRow(id=worker_id(gpu), host=socket.gethostname(), gpu=gpu and gpu.name, arch=gpu and gpu.arch)


class Worker:
    """One in a process, which must exit when `run` returns: a job in progress is fenced out, not joined."""

    def __init__(self, database: Database, tuner: Tuner | None, stop: threading.Event, drain: threading.Event) -> None:
        """Without a tuner, compiles drafts. `stop` puts its job back in the queue, and `drain` lets it finish."""
        self._database, self._tuner, self._stop, self._drain = database, tuner, stop, drain
        self._row = _row_of(tuner.gpu if tuner else None)
        self._claiming = threading.Lock()  # so that no job is claimed after the worker has left
        self._unanswered_claim = False
        self._last_beat = self._judge_from = 0.0
        self._failure: Exception | None = None  # in the thread of the jobs
        self._rechecks = tuner and IdleRechecks(DatabaseRecheckState(database), tuner, self._row.id, stop)

    def run(self, last_death: str) -> None:
        """`last_death` says how the last process of this identity ended, should it have left a job behind."""
        with self._database.transaction(membership.LOCK) as session:
            membership.release(session, self._row.id, last_death)
            membership.join(session, self._row)
        log.info("worker started", extra={"worker": self._row.id, "gpu": self._row.gpu})
        threading.Thread(target=self._run_jobs, name="jobs", daemon=True).start()
        if self._rechecks:
            threading.Thread(target=self._rechecks.run, name="rechecks", daemon=True).start()
        self._last_beat = time.monotonic()
        while not self._stop.wait(HEARTBEAT_S):
            try:
                self._beat()
            except Unavailable as error:
                log.warning("%s", error, extra={"worker": self._row.id})
        if self._failure:
            raise self._failure
        with self._claiming, self._database.transaction(membership.LOCK) as session:
            membership.leave(session, self._row.id)
        log.info("worker stopped", extra={"worker": self._row.id})

    def _run_jobs(self) -> None:
        idle_since = time.monotonic()
        try:
            if self._tuner:
                codegen_fingerprint()  # which takes half a second the first time, better spent before a job has come
            while not (self._stop.is_set() or self._drain.is_set()):
                if job := self._claim():
                    with self._rechecks.paused() if self._rechecks else nullcontext():
                        run_job(self._database, job, self._tuner)
                    idle_since = time.monotonic()
                else:
                    self._drain.wait(min(max(SHORTEST_POLL_S, (time.monotonic() - idle_since) / 10), LONGEST_POLL_S))
        except Exception as error:  # perhaps a job could not even be failed, and would be held for ever
            self._failure = error
        finally:
            self._stop.set()

    def _claim(self) -> JobRow | None:
        with self._claiming, suppress(Unavailable):  # the heartbeat reports an outage
            if self._stop.is_set():
                return None
            if self._unanswered_claim:  # the database may have stored it all the same
                with self._database.transaction(membership.LOCK) as session:
                    membership.release(session, self._row.id, death=None)
                self._unanswered_claim = False
            with self._database.transaction() as session:
                job = store.claim(session, self._row)
                self._unanswered_claim = job is not None
            self._unanswered_claim = False
            return job
        return None

    def _beat(self) -> None:
        """Also frees the jobs of the peers that have fallen silent."""
        with self._database.transaction() as session:
            registered = membership.beat(session, self._row.id, draining=self._drain.is_set())
            silent = membership.silent(session)
        earlier, self._last_beat = self._last_beat, time.monotonic()
        if self._last_beat > earlier + LATE_S:  # the database was lost or stalled, so nobody else could beat either
            self._judge_from = self._last_beat + SILENT_FOR.total_seconds()
        suspects = silent if self._last_beat > self._judge_from else set()
        if suspects or not registered:
            with self._database.transaction(membership.LOCK) as session:
                if not registered:
                    membership.join(session, self._row)
                membership.remove_silent(session, suspects)

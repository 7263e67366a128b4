"""What a GPU does between jobs: it rechecks the kernels that have only passed an older certification."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from gemmsmith.service.store.database import Unavailable
from gemmsmith.service.workers.recheck import recheck
from gemmsmith.service.workers.recheck_state import DatabaseRecheckState
from gemmsmith.tuner.errors import Cancelled
from gemmsmith.tuner.search.tuning import Tuner

QUIET_S = 1.0  # with no job, and the GPU counts as idle
GRACE_S = 5.0  # that a job waits for a recheck; interrupting one costs the GPU's process
OUTAGE_S = 30.0  # between tries, while the database cannot record a finding
REST_S = 3600.0  # between rounds, and so before another try at a kernel that could not be checked

log = logging.getLogger(__name__)


class IdleRechecks:
    """`run` needs a thread of its own. Any other thread uses the tuner only inside `paused`."""

    def __init__(
        self, recheck_state: DatabaseRecheckState, tuner: Tuner, worker_id: str, stop: threading.Event
    ) -> None:
        self._recheck_state, self._tuner, self._worker_id, self._stop = recheck_state, tuner, worker_id, stop
        self._turn = threading.Lock()
        self._wanted_since: float | None = None
        self._last_job = time.monotonic()
        self._round: deque[str] = deque()
        self._next_round = 0.0

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._wanted_since = time.monotonic()
        with self._turn:
            try:
                yield
            finally:
                self._last_job, self._wanted_since = time.monotonic(), None

    def run(self) -> None:
        while not self._stop.wait(QUIET_S):
            try:
                while self.step():
                    pass
            except Unavailable:
                self._stop.wait(OUTAGE_S)  # the heartbeat reports it
            except Exception:
                log.exception("unexpected error", extra={"worker": self._worker_id})

    def step(self) -> bool:
        """Takes one kernel, and says whether there was one to take with the GPU idle."""
        with self._turn:
            if self._wanted_since or self._stop.is_set() or time.monotonic() < self._last_job + QUIET_S:
                return False
            if not self._round and time.monotonic() >= self._next_round:
                self._round.extend(self._recheck_state.older(arch=self._tuner.gpu.arch))
                self._next_round = time.monotonic() + REST_S
            if not self._round:
                return False
            kernel_id = self._round.popleft()
            try:
                self._recheck(kernel_id)
            except Cancelled:
                self._round.append(kernel_id)  # last, so that one that hangs cannot hold up the rest
                return False
            except Unavailable:
                self._round.appendleft(kernel_id)
                raise
            finally:
                self._next_round = time.monotonic() + REST_S
            return True

    def _recheck(self, kernel_id: str) -> None:
        if self._recheck_state.older(id=kernel_id) and (
            manifest := self._recheck_state.manifest(kernel_id)
        ):  # or a peer has done it
            finding = recheck(self._recheck_state, self._tuner, self._recheck_state.kernel(manifest), self._must_yield)
            level = logging.INFO if finding.outcome == "passed" else logging.WARNING
            log.log(
                level, "kernel rechecked", extra={"worker": self._worker_id, "kernel": kernel_id, **asdict(finding)}
            )
            if finding.refusals and kernel_id not in finding.revoked:
                raise Unavailable(finding.refusals[0])

    def _must_yield(self) -> bool:
        since = self._wanted_since
        return self._stop.is_set() or (since is not None and time.monotonic() > since + GRACE_S)

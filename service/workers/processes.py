"""Keeps this host's workers running, each in a child process."""

import gc
import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from multiprocessing.process import BaseProcess
from pathlib import Path

from gemmsmith.intrins.arch import compatible_archs
from gemmsmith.service import logs
from gemmsmith.service.store import registry
from gemmsmith.service.store.database import Database, Unavailable
from gemmsmith.service.store.locks import file_lock, stopped_owner
from gemmsmith.service.store.settings import Settings
from gemmsmith.service.workers.worker import Worker, report_fault, worker_id
from gemmsmith.tuner.codegen import compiler
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.runtime.driver import Gpu, attached_gpus
from gemmsmith.tuner.search.tuning import Tuner

RESTART_S = 1
START_TRIES = 3  # since a kill or an outage can fall on a start too
START_OUTAGE_S = 60
STOP_S = 10  # and a worker is killed; its peers then find it silent
COLLECT_AFTER = 50_000  # new objects. A search keeps so many that Python's 700 would have it collect again and again

MakeTuner = Callable[[Gpu], Tuner]

log = logging.getLogger(__name__)


def usable_gpus() -> list[Gpu]:
    """Each with the nearest architecture that is built for. The driver shows only those in CUDA_VISIBLE_DEVICES."""
    return [replace(gpu, arch=archs[0]) for gpu in attached_gpus() if (archs := compatible_archs(gpu.arch))]


def owning(settings: Settings, gpu: Gpu | None, *, wait: bool = True) -> AbstractContextManager[None]:
    """One process at a time uses a GPU, among those with the same data folder."""
    return file_lock(_lock_path(settings, gpu), wait=wait)


def _lock_path(settings: Settings, gpu: Gpu | None) -> Path:
    return settings.data_dir / f"{worker_id(gpu)}.lock"


class _Supervisor:
    """Starts a process for each GPU, or for drafts (None), and starts it again when it dies."""

    def __init__(
        self, database: Database, gpus: Sequence[Gpu | None], make_tuner: MakeTuner, drain: threading.Event
    ) -> None:
        self._database, self._gpus, self._make_tuner, self._drain = database, gpus, make_tuner, drain
        self._processes: dict[Gpu | None, BaseProcess] = {}
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._stop = threading.Event()

    def start(self) -> None:
        """Returns once all have reported, so that a job finds them."""
        for gpu in self._gpus:
            self._spawn(gpu)
        for gpu in self._gpus:
            tries = 1
            while not _await_start(self._database, gpu, self._processes[gpu]):
                if (tries := tries + 1) > START_TRIES:
                    raise GemmsmithError(f"the worker {worker_id(gpu)} failed to start; `gemmsmith doctor` may say why")
                self._spawn(gpu)
        self._watcher.start()

    def stop(self) -> None:
        """Running jobs go back to the queue."""
        self._stop.set()
        if self._watcher.is_alive():
            self._watcher.join()
        deadline = time.monotonic() + STOP_S
        for process in self._processes.values():
            process.terminate()
        for process in self._processes.values():
            process.join(max(0, deadline - time.monotonic()))
            process.kill()

    def _spawn(self, gpu: Gpu | None, last_death: str = "stopped without warning") -> None:
        arguments = self._database.settings, gpu, self._make_tuner, last_death, log.getEffectiveLevel()
        process = multiprocessing.get_context("spawn").Process(target=_work, args=arguments)
        process.start()
        self._processes[gpu] = process

    def _watch(self) -> None:
        while not self._stop.wait(RESTART_S):
            if self._drain.is_set():
                return self._finish_jobs_and_exit()
            for gpu in self._gpus:
                if (code := self._processes[gpu].exitcode) is not None:
                    death = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
                    log.warning("worker %s", death, extra={"worker": worker_id(gpu)})
                    self._spawn(gpu, death)

    def _finish_jobs_and_exit(self) -> None:
        log.info("draining")
        for process in self._processes.values():
            if process.pid and process.is_alive():
                os.kill(process.pid, signal.SIGUSR1)  # which ends one that has yet to start, and so has no job
        while any(process.is_alive() for process in self._processes.values()):
            if self._stop.wait(0.1):
                return
        os.kill(os.getpid(), signal.SIGTERM)


@contextmanager
def local_workers(
    database: Database,
    gpus: Sequence[Gpu | None] | None = None,
    make_tuner: MakeTuner = Tuner,
    drain: threading.Event | None = None,
) -> Iterator[None]:
    """By default one for each GPU, and one for drafts.

    Once `drain` is set, each finishes its job and stops, and then this process gets SIGTERM.
    """
    gpus = [*usable_gpus(), None] if gpus is None else gpus
    supervisor = _Supervisor(database, gpus, make_tuner, drain or threading.Event())
    try:
        supervisor.start()
        yield
    finally:
        supervisor.stop()


def _await_start(database: Database, gpu: Gpu | None, process: BaseProcess) -> bool:
    """False if it died and left no fault. Another process of its identity may start in its place."""
    last_answer = time.monotonic()
    while True:
        exited = process.exitcode is not None
        try:
            with database.transaction() as session:
                listed = next((worker for worker in registry.alive(session) if worker.id == worker_id(gpu)), None)
        except Unavailable:
            if time.monotonic() > last_answer + START_OUTAGE_S:
                raise
            time.sleep(RESTART_S)
            continue
        last_answer = time.monotonic()
        if process.exitcode == 1 and exited and listed and listed.fault:
            raise GemmsmithError(f"the worker {listed.id} cannot work: {listed.fault}")
        if exited or (listed and not listed.fault):
            return not exited
        if not listed and (stopped := stopped_owner(_lock_path(database.settings, gpu))):
            raise GemmsmithError(stopped)
        time.sleep(0.05)


def _work(settings: Settings, gpu: Gpu | None, make_tuner: MakeTuner, last_death: str, log_level: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    logs.configure(log_level)
    gc.freeze()  # or each full collection would walk every imported module while the GPU waits
    gc.set_threshold(COLLECT_AFTER)
    status, stop, drain, database = 1, threading.Event(), threading.Event(), Database(settings, ping=False)
    with owning(settings, gpu):  # a second of this identity waits here, on standby
        set_on(signal.SIGTERM, stop)
        set_on(signal.SIGUSR1, drain)
        try:
            compiler.warm_up()  # before it has a job, which it must be able to give back when told to stop
            Worker(database, make_tuner(gpu) if gpu else None, stop, drain).run(last_death)
            status = 0
        except Exception as error:
            log.error("%s", error, exc_info=not isinstance(error, Unavailable), extra={"worker": worker_id(gpu)})
            if not isinstance(error, Unavailable):
                report_fault(database, gpu, error)
        finally:
            os._exit(status)  # without joining the thread of a job; the GPU's child process follows


def set_on(number: signal.Signals, event: threading.Event) -> None:
    signal.signal(number, lambda *_: threading.Thread(target=event.set).start())  # `set` is not reentrant


def _stop_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)

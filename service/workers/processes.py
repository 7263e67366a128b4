"""Starts this host's workers as child processes."""

import multiprocessing
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.service.database import Database
from gemmsmith.service.settings import Settings
from gemmsmith.service.workers import registry
from gemmsmith.service.workers.worker import run_worker, worker_id
from gemmsmith.tuner.driver import Gpu, attached_gpus
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.tuning import Tuner


def usable_gpus() -> list[Gpu]:
    return [gpu for gpu in attached_gpus() if gpu.arch in ARCHS]


@contextmanager
def local_workers(database: Database) -> Iterator[None]:
    """One for each GPU, and one for drafts. Enters once all have reported, so that a first job finds them."""
    context = multiprocessing.get_context("spawn")
    gpus = [*usable_gpus(), None]
    processes = [context.Process(target=_work, args=(database.settings, gpu)) for gpu in gpus]
    try:
        for process in processes:
            process.start()
        while not _all_alive(database, {worker_id(gpu) for gpu in gpus}):
            if any(process.exitcode is not None for process in processes):
                raise GemmsmithError("a worker failed to start; `gemmsmith doctor` may say why")
            time.sleep(0.05)
        yield
    finally:
        for process in processes:
            if process.pid:
                process.terminate()
                process.join(2)
                process.kill()


def _all_alive(database: Database, identities: set[str]) -> bool:
    with database.transaction() as session:
        return identities <= {worker.id for worker in registry.alive(session)}


def _work(settings: Settings, gpu: Gpu | None) -> None:
    stop = threading.Event()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    signal.signal(signal.SIGTERM, lambda *_: stop.set())

    def stop_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            stop.set()

    threading.Thread(target=stop_with_parent, daemon=True).start()
    run_worker(Database(settings), Tuner(gpu) if gpu else None, stop)

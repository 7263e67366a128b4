"""Local workers for a program that is not ours, such as a user's script or notebook.

`multiprocessing` would run that program again in every child, and fix its start method. So a fresh interpreter, whose
main module is this one, keeps the workers.
"""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe

from gemmsmith.service.store.database import Database
from gemmsmith.service.store.settings import Settings
from gemmsmith.service.workers.processes import MakeTuner, local_workers
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.runtime.driver import Gpu
from gemmsmith.tuner.search.tuning import Tuner


@contextmanager
def subprocess_workers(settings: Settings, gpus: Sequence[Gpu], make_tuner: MakeTuner = Tuner) -> Iterator[None]:
    """As `local_workers`. They also stop if this process dies."""
    ours, theirs = Pipe()
    with theirs:
        keeper = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # Ctrl-C is the program's to handle
        )
    with keeper, ours:
        try:
            ours.send((settings, gpus, make_tuner))
            fault = ours.recv()
        except (EOFError, ConnectionError):
            fault = GemmsmithError("the workers failed to start; `gemmsmith doctor` may say why")
        if fault:
            raise fault
        try:
            yield
        finally:
            with suppress(ConnectionError):
                ours.send(None)  # closing is not enough, as a fork of the program may hold the pipe too


def _keep(program: Connection) -> None:
    settings, gpus, make_tuner = program.recv()
    try:
        with local_workers(Database(settings), gpus, make_tuner), suppress(EOFError, ConnectionError):
            program.send(None)
            program.recv()
    except GemmsmithError as fault:
        program.send(GemmsmithError(str(fault)))


if __name__ == "__main__":
    _keep(Connection(int(sys.argv[1])))

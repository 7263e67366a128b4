"""Locks between the processes of one host. The system frees them when their owner dies, but not when it is stopped."""

import fcntl
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from gemmsmith.tuner.errors import InvalidInput

POLL_S = 0.05

log = logging.getLogger(__name__)


@contextmanager
def file_lock(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Without `wait`, raises BlockingIOError if it is held."""
    try:
        file = path.open("ab", buffering=0)
    except OSError as error:
        raise InvalidInput("data-dir", f"cannot write {path}: {error.strerror}") from None
    with file:
        told = None
        while not _take(file):
            if not wait:
                raise BlockingIOError(path)
            if (stopped := stopped_owner(path)) and stopped != told:
                log.warning("%s", told := stopped)
            time.sleep(POLL_S)
        with suppress(OSError):  # a full disk costs only the name
            file.truncate(0)
            file.write(b"%d" % os.getpid())
        yield


def stopped_owner(path: Path) -> str | None:
    """Says so if the process that took the lock last is stopped, as by Ctrl-Z."""
    with suppress(OSError, ValueError):
        pid = int(path.read_bytes())
        if Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] in (b"T", b"t"):
            return f"process {pid} is stopped, and holds {path}; resume it with `fg` or `kill -CONT`, or end it"
    return None


def _take(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

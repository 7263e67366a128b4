"""Locks between the processes of one host. The system frees them when their holder dies."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gemmsmith.tuner.errors import InvalidInput


@contextmanager
def file_lock(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Without `wait`, raises BlockingIOError if it is held."""
    try:
        file = path.open("a")
    except OSError as error:
        raise InvalidInput("data-dir", f"cannot write {path}: {error.strerror}") from None
    with file:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield

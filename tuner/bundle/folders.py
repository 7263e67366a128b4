"""Turns at a bundle's folder, among the processes of one host."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def turn(folder: Path, *, writing: bool) -> Iterator[None]:
    """Readers share theirs. The lock is on the folder itself, so it leaves no file, and ends with its process."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with suppress(OSError):  # some cluster file systems have no locks, and bundles must still work there
            fcntl.flock(descriptor, fcntl.LOCK_EX if writing else fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)

"""How many uploaded files a server reads at once. Each takes memory, and the interpreter from other requests."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import BoundedSemaphore

from gemmsmith.tuner.errors import Busy

MAX_READING = 2  # so that one slow model holds up no other file
MAX_WAITING = 8  # each holds its body, and one of the 40 threads that all requests share
MAX_WAIT_S = 60  # half of what the client waits

_admitted, _reading = BoundedSemaphore(MAX_READING + MAX_WAITING), BoundedSemaphore(MAX_READING)


@contextmanager
def reading_slot() -> Iterator[None]:
    """Raises Busy if none comes free soon."""
    with _held(_admitted, 0), _held(_reading, MAX_WAIT_S):
        yield


@contextmanager
def _held(semaphore: BoundedSemaphore, wait_s: float) -> Iterator[None]:
    if not semaphore.acquire(timeout=wait_s):
        raise Busy("the server is reading other files; try again shortly")
    try:
        yield
    finally:
        semaphore.release()

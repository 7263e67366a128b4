"""Lists spaces in other processes, since listing is Python's work and would hold the GIL.

A ProcessPoolExecutor would be broken for good by one child's death, and leak semaphores when a worker exits.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from gemmsmith.tuner.codegen.target import Target
from gemmsmith.tuner.measure.sandbox import Sandbox
from gemmsmith.tuner.space.legal import Space, build_space
from gemmsmith.tuner.workload.fields import Workload


class _Lister:
    space = staticmethod(build_space)


class Listers:
    """Each process starts with its first space."""

    def __init__(self, count: int) -> None:
        lister: Any = _Lister  # in the place of a rig
        self._threads, self._children = ThreadPoolExecutor(count, "lister"), [Sandbox(lister) for _ in range(count)]
        self._idle: SimpleQueue[Sandbox] = SimpleQueue()
        for child in self._children:
            self._idle.put(child)

    def submit(self, workload: Workload, target: Target, intrinsics: Sequence[str]) -> Future[Space]:
        return self._threads.submit(self._list, workload, target, intrinsics)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for child in self._children:
            child.close()

    def _list(self, *arguments: object) -> Space:
        child = self._idle.get()
        try:
            space: Space = child.call("space", *arguments)
        finally:
            self._idle.put(child)
        return space

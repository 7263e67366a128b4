"""Subprocesses that list spaces and compile. Threads would not do: listing holds the GIL, and NVRTC's parser a lock.

A ProcessPoolExecutor would be broken for good by one child's death, and leak semaphores when a worker exits.
"""

import os
from collections.abc import Callable
from queue import LifoQueue
from typing import Any, TypeVar

from gemmsmith.tuner.measure.sandbox import ChildLost, Sandbox

NICENESS = 10  # the GPU waits for the tuner and its child, so they go first

T = TypeVar("T")


class _Worker:
    def __init__(self) -> None:
        os.nice(NICENESS)

    def run(self, function: Callable[..., T], *arguments: object) -> T:
        return function(*arguments)


class CompilePool:
    """Each process starts when it is first needed."""

    def __init__(self, count: int) -> None:
        worker: Any = _Worker  # in the place of a BenchmarkRunner
        self._children = [Sandbox(worker) for _ in range(count)]
        self._idle: LifoQueue[Sandbox] = LifoQueue()
        for child in self._children:
            self._idle.put(child)

    def run(self, function: Callable[..., T], *arguments: object) -> T:
        """Waits for the result. This thread does the work if the pool is empty, or if its process dies."""
        if not self._children:
            return function(*arguments)
        child = self._idle.get()
        try:
            result: T = child.call("run", function, *arguments)
        except (ChildLost, OSError):
            result = function(*arguments)
        finally:
            self._idle.put(child)
        return result

    def close(self) -> None:
        for child in self._children:
            child.close()

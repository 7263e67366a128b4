"""Other processes that list spaces and compile. Listing holds the GIL, and NVRTC parses one source at a time.

A ProcessPoolExecutor would be broken for good by one child's death, and leak semaphores when a worker exits.
"""

import os
from collections.abc import Callable
from queue import LifoQueue
from typing import Any, TypeVar

from gemmsmith.tuner.measure.sandbox import ChildLost, Sandbox

NICENESS = 10  # the GPU waits for the tuner and its child, so they go first

T = TypeVar("T")


class _Assistant:
    def __init__(self) -> None:
        os.nice(NICENESS)

    def run(self, function: Callable[..., T], *arguments: object) -> T:
        return function(*arguments)


class CompilePool:
    """Each process starts when it is first needed."""

    def __init__(self, count: int) -> None:
        assistant: Any = _Assistant  # in the place of a runner
        self._children = [Sandbox(assistant) for _ in range(count)]
        self._idle: LifoQueue[Sandbox] = LifoQueue()
        for child in self._children:
            self._idle.put(child)

    def run(self, function: Callable[..., T], *arguments: object) -> T:
        """Waits for the result. This thread does the work if there are no assistants, or if one fails at it."""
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

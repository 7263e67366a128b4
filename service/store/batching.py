"""One query for many concurrent readers: the speed of a cache, with nothing ever stale."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from typing import Generic, TypeVar

from fastapi.concurrency import run_in_threadpool

Key = TypeVar("Key")
Value = TypeVar("Value")


class Batcher(Generic[Key, Value]):
    """Keys that arrive during one query wait for the next, so a reader sees all that was committed before it asked."""

    def __init__(self, load: Callable[[Collection[Key]], Mapping[Key, Value]]) -> None:
        """`load` runs in a thread, and gives a value for every key."""
        self._load = load
        self._waiting: list[tuple[Key, asyncio.Future[Value]]] = []
        self._task: asyncio.Task[None] | None = None

    async def get(self, key: Key) -> Value:
        future: asyncio.Future[Value] = asyncio.get_running_loop().create_future()
        self._waiting.append((key, future))
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._drain())
        return await future

    async def _drain(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, []
            try:
                values = await run_in_threadpool(self._load, {key for key, _ in batch})
                for key, future in batch:
                    if not future.done():
                        future.set_result(values[key])
            except Exception as error:
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)

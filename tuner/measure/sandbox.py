"""Runs benchmarks in a child process that owns the CUDA context, so that a crash or a hang costs only a respawn."""

import gc
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Literal

from gemmsmith.tuner.errors import Cancelled, GemmsmithError, GpuError
from gemmsmith.tuner.measure.trial import BenchmarkRunner
from gemmsmith.tuner.workload.fields import Workload

PATIENCE_S = 600  # for anything but a candidate


class ChildLost(GpuError):
    """The child was killed, or has died. The next call starts another."""

    def __init__(self, outcome: Literal["crashed", "timeout"], detail: str) -> None:
        super().__init__(detail)
        self.outcome = outcome


class Sandbox:
    def __init__(self, make_runner: Callable[[], BenchmarkRunner]) -> None:
        """`make_runner` is pickled, and called in the child."""
        self.cancelled: Callable[[], bool] = lambda: False
        self._make_runner = make_runner
        self._child: tuple[BaseProcess, Connection] | None = None
        self._prepared: Workload | None = None
        self._deferred: list[Callable[[], object]] = []

    def start(self) -> Connection:
        """Returns at once, so that the child can make its context while the first candidates compile."""
        if not self._child:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(self._make_runner, theirs), daemon=True)
            process.start()
            theirs.close()
            self._child = process, ours
        return self._child[1]

    def close(self) -> None:
        if self._child:
            process, connection = self._child
            process.kill()
            process.join()
            connection.close()
        self._child = self._prepared = None

    def check(self) -> None:
        if self.cancelled():
            raise Cancelled("the job was cancelled")

    def defer(self, work: Callable[[], object]) -> None:
        """Leaves it for `catch_up`, which callers pass as the `meanwhile` of a long call, so that the GPU is busy."""
        self._deferred.append(work)

    def catch_up(self) -> None:
        """If some work fails, the rest is dropped, or it might run for the next job."""
        deferred, self._deferred = self._deferred, []
        for work in deferred:
            work()

    def anticipate(self, workload: Workload) -> None:
        """Starts no child for it."""
        if self._child:
            self.call("anticipate", workload)

    def prepare(self, workload: Workload) -> None:
        if self._prepared != workload:
            self._prepared = None
            self.call("prepare", workload)
            self._prepared = workload

    def release(self) -> None:
        if self._prepared:
            self._prepared = None
            self.call("release")

    def call(
        self,
        method: str,
        *arguments: object,
        limit_s: float = PATIENCE_S,
        meanwhile: Callable[[], object] = lambda: None,
        **options: object,
    ) -> Any:
        """Calls a method of the BenchmarkRunner. This process runs `meanwhile` before it waits for the answer."""
        connection, deadline = self.start(), time.monotonic() + limit_s
        try:
            with _lost_if_the_pipe_breaks():
                connection.send((method, arguments, options))
            meanwhile()
            with _lost_if_the_pipe_breaks():
                while not connection.poll(0.1):
                    self.check()
                    if time.monotonic() > deadline:
                        raise ChildLost("timeout", f"still running after {limit_s:.0f} s")
                succeeded, result = connection.recv()
        except BaseException:
            self.close()  # its answer would be left in the pipe
            raise
        if succeeded:
            return result
        self.close()  # after a fault, a context is good for nothing
        raise result if isinstance(result, GemmsmithError) else ChildLost("crashed", result)


@contextmanager
def _lost_if_the_pipe_breaks() -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError):
        raise ChildLost("crashed", "the process that held the GPU died") from None


def _serve(make_runner: Callable[[], BenchmarkRunner], connection: Connection) -> None:
    os.setpgrp()  # a signal to the parent's group would otherwise look like a candidate's crash
    threading.Thread(target=_die_with_parent, daemon=True).start()
    runner = None
    while True:
        try:
            if runner is None:
                runner = make_runner()
                gc.freeze()  # or each full collection would walk every imported module while the GPU waits
            method, arguments, options = connection.recv()
            connection.send((True, getattr(runner, method)(*arguments, **options)))
        except EOFError:
            return
        except Exception as error:
            refusal = isinstance(error, GemmsmithError) and not isinstance(error, GpuError)
            connection.send((False, error if refusal else f"{type(error).__name__}: {error}"))
            if runner is None:
                connection.recv()  # so that the caller's request finds a reader


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)

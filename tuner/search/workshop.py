"""The tuner's work that needs no GPU, which every core does ahead of it: listing spaces, and compiling."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice

from gemmsmith.tuner.codegen.build import build
from gemmsmith.tuner.codegen.target import Target
from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.measure.sandbox import ChildLost
from gemmsmith.tuner.search.listers import Listers
from gemmsmith.tuner.space.legal import Space, build_space
from gemmsmith.tuner.workload.fields import Workload

CORES_FOR_A_LISTER = 3
MOST_LISTERS = 6
SPACES_AHEAD = 64
OPENERS = 6
FAVOURITES_AHEAD = 6
REMEMBERED = 1024  # compilations, which then never queue behind those of the next job


class Workshop:
    def __init__(self, target: Target) -> None:
        self.target, self.cores = target, len(os.sched_getaffinity(0))
        self._compilers = ThreadPoolExecutor(self.cores, "nvrtc")
        self._listers = Listers(count) if (count := min(MOST_LISTERS, self.cores // CORES_FOR_A_LISTER)) else None
        self._spaces: OrderedDict[tuple[Workload, tuple[str, ...]], Future[Space]] = OrderedDict()
        self._compiled: OrderedDict[tuple[str, Schedule], Future[None]] = OrderedDict()
        self._lock = threading.Lock()

    def close(self) -> None:
        if self._listers:
            self._listers.close()
        self._compilers.shutdown(cancel_futures=True)

    def anticipate(self, workloads: Sequence[Workload], intrinsics: Sequence[str]) -> None:
        """Starts to list their spaces, and to compile what their searches will open with."""
        for workload in workloads[:SPACES_AHEAD]:
            if (key := (workload, tuple(intrinsics))) not in self._spaces and self._listers:
                self._spaces[key] = self._listers.submit(workload, self.target, intrinsics)
                self._spaces[key].add_done_callback(partial(self._compile_openers, workload))
        while len(self._spaces) > 2 * SPACES_AHEAD:  # of jobs that went to other workers
            self._spaces.popitem(last=False)

    def space(self, workload: Workload, intrinsics: Sequence[str]) -> Space:
        if listed := self._spaces.pop((workload, tuple(intrinsics)), None):
            with suppress(ChildLost):
                return listed.result()
        return build_space(workload, self.target, intrinsics)

    def compile(self, workload: Workload, schedule: Schedule) -> Future[None]:
        """For any M of the function. Once it is done, `kernel` is quick at every M."""
        key = workload.function_id, schedule
        with self._lock:
            if not (future := self._compiled.get(key)) or future.cancelled():
                future = self._compiled[key] = self._compilers.submit(self._compile, workload, schedule)
                if len(self._compiled) > REMEMBERED:
                    self._compiled.popitem(last=False)
        return future

    def kernel(self, workload: Workload, schedule: Schedule) -> Kernel:
        """Raises CompileError."""
        if (future := self._compiled.get((workload.function_id, schedule))) and not future.cancelled():
            future.result()
        return build(workload, self.target.arch, schedule)

    def _compile(self, workload: Workload, schedule: Schedule) -> None:
        build(workload, self.target.arch, schedule)  # into the compiler's own cache

    def _compile_openers(self, workload: Workload, listed: Future[Space]) -> None:
        with suppress(Exception):  # the search meets the same error, and reports it
            for schedule in (*openers(listed.result()), *islice(listed.result(), FAVOURITES_AHEAD)):
                self.compile(workload, schedule)


def openers(favourite_first: Iterable[Schedule]) -> list[Schedule]:
    """The model's favourite of each of its first few tiles."""
    of_tile: dict[object, Schedule] = {}
    for s in favourite_first:
        of_tile.setdefault((s.block_m, s.block_n, s.split_k, s.pingpong), s)
        if len(of_tile) == OPENERS:
            break
    return list(of_tile.values())

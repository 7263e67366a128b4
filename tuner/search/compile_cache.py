"""The tuner's work that needs no GPU, which every core does ahead of it: listing spaces, and compiling."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice

from gemmsmith.intrins.arch import Arch
from gemmsmith.tuner.codegen.build import build
from gemmsmith.tuner.codegen.compiler import Binary, compile_afresh, compile_source
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.codegen.source import generate
from gemmsmith.tuner.codegen.target import Target
from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.search.compile_pool import CompilePool
from gemmsmith.tuner.space.legal import Space, build_space
from gemmsmith.tuner.workload.fields import Workload

FEWEST_ASSISTANTS, MOST_ASSISTANTS = 3, 16  # one for each core. Each takes about 75 MiB of its own
SPACES_AHEAD = 64
OPENERS = 6
ELASTIC_OPENERS = 2
FAVOURITES_AHEAD = 6
REMEMBERED = 2048  # compilations, which then never queue behind those of the next job


class CompileCache:
    def __init__(self, target: Target) -> None:
        self.target, self.cores = target, min(MOST_ASSISTANTS, len(os.sched_getaffinity(0)))
        self._assisted = self.cores >= FEWEST_ASSISTANTS
        self._threads = ThreadPoolExecutor(self.cores, "compile_cache")
        self._compile_pool = CompilePool(self.cores * self._assisted)
        self._spaces: OrderedDict[tuple[Workload, tuple[str, ...]], Future[Space]] = OrderedDict()
        self._binaries: OrderedDict[str, Future[Binary]] = OrderedDict()  # by source, which is the same for every M
        self._lock = threading.Lock()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._compile_pool.close()

    def anticipate(self, workloads: Sequence[Workload], intrinsics: Sequence[str], *, compiling: bool = True) -> None:
        """Starts to list their spaces, and to compile what their searches will open with."""
        for workload in workloads[:SPACES_AHEAD]:
            if (key := (workload, tuple(intrinsics))) not in self._spaces and self._assisted:
                listed = self._threads.submit(self._compile_pool.run, build_space, workload, self.target, intrinsics)
                self._spaces[key] = listed
                if compiling:
                    listed.add_done_callback(partial(self._compile_openers, workload, ranged=len(workloads) > 1))
        while len(self._spaces) > 2 * SPACES_AHEAD:  # of jobs that went to other workers
            self._spaces.popitem(last=False)

    def space(self, workload: Workload, intrinsics: Sequence[str]) -> Space:
        listed = self._spaces.pop((workload, tuple(intrinsics)), None)
        return listed.result() if listed else build_space(workload, self.target, intrinsics)

    def compile(self, workload: Workload, schedule: Schedule) -> Future[Binary]:
        """For any M of the function. Once it is done, `kernel` is quick at every M."""
        source = generate(Plan(workload, self.target.arch, schedule))
        compiler = compile_afresh if self._assisted else compile_source  # an assistant need remember nothing
        with self._lock:
            if not (future := self._binaries.get(source)) or future.cancelled():
                future = self._threads.submit(self._compile_pool.run, compiler, source, self.target.arch)
                self._binaries[source] = future
                if len(self._binaries) > REMEMBERED:
                    self._binaries.popitem(last=False)
        return future

    def kernel(self, workload: Workload, schedule: Schedule) -> Kernel:
        """Raises CompileError."""
        return build(workload, self.target.arch, schedule, self._binary)

    def _binary(self, source: str, arch: Arch) -> Binary:
        future = self._binaries.get(source)
        return future.result() if future and not future.cancelled() else compile_source(source, arch)

    def _compile_openers(self, workload: Workload, listed: Future[Space], *, ranged: bool) -> None:
        with suppress(Exception):  # the search meets the same error, and reports it
            for schedule in (*openers(listed.result(), ranged=ranged), *islice(listed.result(), FAVOURITES_AHEAD)):
                self.compile(workload, schedule)


def openers(favourite_first: Iterable[Schedule], *, ranged: bool = False) -> list[Schedule]:
    """The model's favourite of each of its first few tiles. Elastic ones pay between the values of M of a range."""
    rigid: dict[object, Schedule] = {}
    elastic: dict[object, Schedule] = {}
    for s in favourite_first:
        (elastic if s.elastic else rigid).setdefault((s.block_m, s.block_n, s.split_k, s.pingpong), s)
    return [*islice(rigid.values(), OPENERS), *islice(elastic.values(), ELASTIC_OPENERS if ranged else 1)]

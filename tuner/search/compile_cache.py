"""Lists search spaces and compiles kernels in the background, so that the GPU seldom waits, and keeps the results."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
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

FEWEST_PROCESSES, MOST_PROCESSES = 3, 16  # one for each core. Each takes about 75 MiB
SPACES_AHEAD = 64
INITIAL_TILINGS = 6
INITIAL_ELASTIC_TILINGS = 2  # for a range of M
BEST_ESTIMATES_AHEAD = 6  # which the sampler is likely to propose first
REMEMBERED = 2048  # compilations, which then never queue behind those of the next job
KERNELS_REMEMBERED = 512  # with their manifests, which take milliseconds to make for each M


class CompileCache:
    def __init__(self, target: Target) -> None:
        self.target, self.cores = target, min(MOST_PROCESSES, len(os.sched_getaffinity(0)))
        self._pooled = self.cores >= FEWEST_PROCESSES
        self._threads = ThreadPoolExecutor(self.cores, "compile")
        self._compile_pool = CompilePool(self.cores * self._pooled)
        self._spaces: OrderedDict[tuple[Workload, tuple[str, ...]], Future[Space]] = OrderedDict()
        self._binaries: OrderedDict[str, Future[Binary]] = OrderedDict()  # by source, which is the same for every M
        self._lock = threading.Lock()
        self.kernel = lru_cache(KERNELS_REMEMBERED)(self._kernel)
        self._source = lru_cache(KERNELS_REMEMBERED)(self._generate)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._compile_pool.close()

    def anticipate(self, workloads: Sequence[Workload], intrinsics: Sequence[str], *, compiling: bool = True) -> None:
        """Starts to list their spaces and, if `compiling`, to compile the first candidates of their searches."""
        for workload in workloads[:SPACES_AHEAD]:
            if (key := (workload, tuple(intrinsics))) not in self._spaces and self._pooled:
                listed = self._threads.submit(self._compile_pool.run, build_space, workload, self.target, intrinsics)
                self._spaces[key] = listed
                if compiling:
                    listed.add_done_callback(partial(self._compile_initial, workload, ranged=len(workloads) > 1))
        while len(self._spaces) > 2 * SPACES_AHEAD:  # of jobs that went to other workers
            self._spaces.popitem(last=False)

    def space(self, workload: Workload, intrinsics: Sequence[str]) -> Space:
        listed = self._spaces.pop((workload, tuple(intrinsics)), None)
        return listed.result() if listed else build_space(workload, self.target, intrinsics)

    def compile(self, workload: Workload, schedule: Schedule) -> Future[Binary]:
        """For any M of the function. Once it is done, `kernel` is quick at every M."""
        source = self._source(workload, schedule)
        compiler = compile_afresh if self._pooled else compile_source  # a subprocess needs no cache
        with self._lock:
            if not (future := self._binaries.get(source)) or future.cancelled():
                future = self._threads.submit(self._compile_pool.run, compiler, source, self.target.arch)
                self._binaries[source] = future
                if len(self._binaries) > REMEMBERED:
                    self._binaries.popitem(last=False)
        return future

    def _kernel(self, workload: Workload, schedule: Schedule) -> Kernel:
        """Raises CompileError."""
        return build(workload, self.target.arch, schedule, self._binary, self._source(workload, schedule))

    def _generate(self, workload: Workload, schedule: Schedule) -> str:
        return generate(Plan(workload, self.target.arch, schedule))

    def _binary(self, source: str, arch: Arch) -> Binary:
        future = self._binaries.get(source)
        return future.result() if future and not future.cancelled() else compile_source(source, arch)

    def _compile_initial(self, workload: Workload, listed: Future[Space], *, ranged: bool) -> None:
        with suppress(Exception):  # the search meets the same error, and reports it
            space = listed.result()
            for schedule in (*initial_candidates(space, ranged=ranged), *islice(space, BEST_ESTIMATES_AHEAD)):
                self.compile(workload, schedule)


def initial_candidates(by_estimate: Iterable[Schedule], *, ranged: bool = False) -> list[Schedule]:
    """The best estimated schedule of each of the first few tilings, so that a search starts out varied.

    A range of M gets more elastic ones, since they may also win between its tuned values.
    """
    rigid: dict[object, Schedule] = {}
    elastic: dict[object, Schedule] = {}
    for s in by_estimate:
        (elastic if s.elastic else rigid).setdefault((s.block_m, s.block_n, s.split_k, s.pingpong, s.tma_producer), s)
    elastic_count = INITIAL_ELASTIC_TILINGS if ranged else 1
    return [*islice(rigid.values(), INITIAL_TILINGS), *islice(elastic.values(), elastic_count)]

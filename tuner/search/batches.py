"""The search loop, for all of a function's values of M at once.

Candidates are proposed in batches, each for one M. While the GPU times one batch, the CPU's cores compile the next few.
A compiled kernel serves every M, so a candidate is compiled and verified once, and timed at each M where it might win.
"""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice
from math import inf

from gemmsmith.intrins.catalogue import MULTIPLIES
from gemmsmith.tuner.codegen.compiler import Binary, CompileError
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.measure.sandbox import ChildLost, Sandbox
from gemmsmith.tuner.measure.trial import Trial, Verdict
from gemmsmith.tuner.search.compile_cache import CompileCache, initial_candidates
from gemmsmith.tuner.search.study import Study
from gemmsmith.tuner.search.surrogate import nearest
from gemmsmith.tuner.search.task import FEWEST_TRIALS, Searched, Task, fastest_first, has_converged
from gemmsmith.tuner.space.applicability import why_not
from gemmsmith.tuner.space.legal import Space

BATCH_SIZE = 10  # candidates that are timed together
MOST_BATCHES_AHEAD = 6
TRIALS_FOR_A_SEED = 12  # a budget has room for one seed, and one more for each so many trials


@dataclass
class _SearchAtM:
    task: Task
    trials: list[Trial] = field(default_factory=list)
    asked: int = 0  # schedules proposed so far, including those that are still compiling
    limit: float = inf
    initial: list[Schedule] | None = None  # what is tried before the sampler is asked
    late: dict[Schedule, Future[Binary]] = field(default_factory=dict)  # still compiling when their batch ran

    @property
    def m(self) -> int:
        return self.task.workload.m

    @property
    def best(self) -> Trial | None:
        return next(iter(fastest_first(self.trials)), None)

    @property
    def wants_proposals(self) -> bool:
        if self.task.budget.until_converged and FEWEST_TRIALS <= self.asked < self.limit:
            return not has_converged([trial.time_us for trial in self.trials if trial.time_us])
        return self.asked < self.limit


@dataclass
class _Batch:
    search: _SearchAtM
    compiling: dict[Schedule, Future[Binary]]


class _Spaces(dict[int, Space]):
    """The search space of each M, which is listed when it is first needed."""

    def __init__(self, make: Callable[[int], Space]) -> None:
        self._make = make

    def __missing__(self, m: int) -> Space:
        return self.setdefault(m, self._make(m))


class BatchedSearch:
    def __init__(
        self, tasks: Sequence[Task], compile_cache: CompileCache, sandbox: Sandbox, time_limit_s: float
    ) -> None:
        """A candidate is given up after `time_limit_s`, plus a generous multiple of its estimate."""
        self._compile_cache, self._sandbox, self._time_limit_s = compile_cache, sandbox, time_limit_s
        self._searches = {task.workload.m: _SearchAtM(task, limit=task.budget.trial_limit or inf) for task in tasks}
        self._numbers = {task.workload.m: count(len(task.history)) for task in tasks}
        self._began = time.monotonic() - max((trial.elapsed_s for task in tasks for trial in task.history), default=0)
        self._deadline = self._began + sum(task.budget.seconds or inf for task in tasks)
        self._checked: set[Schedule] = set()
        self._ahead: deque[_Batch] = deque()  # proposed, and not yet timed
        self._size = min(BATCH_SIZE, compile_cache.cores)

        workload, intrinsics = tasks[0].workload, tasks[0].intrinsics
        if len(tasks) > 1:  # list spaces only, or the first batches would compile after every other M's candidates
            compile_cache.anticipate([task.workload for task in tasks], intrinsics, compiling=False)
        self._spaces = _Spaces(lambda m: compile_cache.space(self._searches[m].task.workload, intrinsics))
        usable = (
            multiply.name for multiply in MULTIPLIES if not why_not(multiply, workload, compile_cache.target.arch)
        )
        self._study = Study(self._spaces, usable, (schedule for task in tasks for schedule in task.banned))

    def run(self) -> list[Searched]:
        self._sandbox.start()
        for search in self._searches.values():
            self._resume(search)
        try:
            self._propose_ahead()
            while self._ahead:
                self._run_compiled(self._ahead[0])
                self._ahead.popleft()
                self._propose_ahead()
            for search in reversed(self._searches.values()):
                self._run_late(search)
        finally:
            late = (search.late for search in self._searches.values())
            for compiling in (*(batch.compiling for batch in self._ahead), *late):
                for future in compiling.values():
                    future.cancel()
            self._sandbox.catch_up()
        if not all(search.trials for search in self._searches.values()):
            raise GemmsmithError("every kernel that could serve this job was revoked or wrong; pin other intrinsics")
        seconds = (time.monotonic() - self._began) / len(self._searches)
        return [Searched(search.task, search.trials, seconds) for search in self._searches.values()]

    def _resume(self, search: _SearchAtM) -> None:
        for trial in search.task.history:
            if self._study.is_open(search.m, trial.schedule):  # an older release may have tried others
                self._study.ask(search.m, trial.schedule)
                self._study.tell(search.m, trial.schedule, trial.time_us)
                search.trials.append(trial)
        search.asked = len(search.trials)

    def _wants_more(self, search: _SearchAtM) -> bool:
        return time.monotonic() < self._deadline or not search.best

    def _propose_ahead(self, further: int = 0) -> None:
        """A batch that is proposed early has fewer timings to go by, so only enough are to keep the cores busy."""
        cores = self._compile_cache.cores
        most = min(MOST_BATCHES_AHEAD + further, len(self._searches) + cores // BATCH_SIZE + 1)
        while len(self._ahead) < most:
            waiting = sum(not future.done() for batch in self._ahead for future in batch.compiling.values())
            if waiting > cores * 3 // 2 or not (proposed := self._propose()):
                return
            self._ahead.append(proposed)

    def _work_ahead(self) -> None:
        """While the GPU times a batch, so that it does not wait for Python afterwards."""
        self._sandbox.catch_up()
        if self._ahead:
            self._propose_ahead(further=1)
        for batch in islice(self._ahead, 1, 2):
            for schedule, future in batch.compiling.items():
                if future.done() and not future.exception():
                    self._compile_cache.kernel(batch.search.task.workload, schedule)

    def _propose(self) -> _Batch | None:
        """A batch for the M that has had the fewest proposals, or None if no M wants more.

        Kernels for a large M compile slowest. So the first round starts with a small M, which gives the GPU work
        soonest, and later rounds with a large one.
        """
        while unfinished := [
            search for search in self._searches.values() if search.wants_proposals and self._wants_more(search)
        ]:
            search = min(unfinished, key=lambda at: (at.asked, -at.m if at.asked else at.m))
            if schedules := list(islice(self._proposals(search), int(min(self._size, search.limit - search.asked)))):
                search.asked += len(schedules)
                start_compiling = partial(self._compile_cache.compile, search.task.workload)
                return _Batch(search, {schedule: start_compiling(schedule) for schedule in schedules})
            search.limit = search.asked
        return None

    def _proposals(self, search: _SearchAtM) -> Iterator[Schedule]:
        """The draft, the seeds and the initial candidates; then the best at neighbouring M; then the sampler's."""
        if search.initial is None:
            space, ranged = list(self._spaces[search.m]), len(self._searches) > 1
            room = None if search.limit == inf else 1 + int(search.limit) // TRIALS_FOR_A_SEED
            seeds = (nearest(seed, space) for seed in search.task.seeds[:room])
            search.initial = [space[0], *seeds, *initial_candidates(space, ranged=ranged)]
        below = max((m for m in self._searches if m < search.m), default=search.m)
        above = min((m for m in self._searches if m > search.m), default=search.m)
        near = (self._searches[m] for m in (below, above) if max(m, search.m) <= 2 * min(m, search.m))
        best_nearby = filter(None, (neighbour.best for neighbour in near))
        for wanted in (*search.initial, *(trial.schedule for trial in best_nearby)):
            if self._study.is_open(search.m, wanted):
                self._study.ask(search.m, wanted)
                yield wanted
        yield from iter(lambda: self._study.ask(search.m), None)

    def _run_compiled(self, batch: _Batch) -> None:
        """Does not wait for elastic kernels, whose main loop for each tile height takes seconds to compile."""
        if self._wants_more(search := batch.search):
            self._sandbox.prepare(search.task.workload)
            search.late |= batch.compiling
            self._run_ready(search, [schedule for schedule in batch.compiling if not schedule.elastic])

    def _run_late(self, search: _SearchAtM) -> None:
        """Runs what missed its batch. Past the deadline it waits only for the draft, which the winner has to beat."""
        if search.late and self._wants_more(search):
            self._run_ready(search, list(search.late))
        elif search.initial and (draft := search.initial[0]) in search.late:
            self._run_ready(search, [draft])

    def _run_ready(self, search: _SearchAtM, awaited: list[Schedule]) -> None:
        """Waits for some of `search.late`, and runs all that have compiled by then."""
        self._await([search.late[schedule] for schedule in awaited])
        ready = [schedule for schedule, future in search.late.items() if future.done()]
        search.late = {schedule: future for schedule, future in search.late.items() if schedule not in ready}
        if ready:
            self._run(search, ready)

    def _await(self, futures: Collection[Future[Binary]]) -> None:
        if not all(future.done() for future in futures):
            self._sandbox.catch_up()
        while True:
            self._sandbox.check()
            if not wait(futures, 0.2).not_done:
                return

    def _run(self, search: _SearchAtM, schedules: list[Schedule]) -> None:
        trials = {schedule: Trial(next(self._numbers[search.m]), schedule, "ok") for schedule in schedules}
        kernels = {}
        for schedule in schedules:
            try:
                kernels[schedule] = self._compile_cache.kernel(search.task.workload, schedule)
            except CompileError as error:
                trials[schedule] = replace(trials[schedule], outcome="compile_error", detail=str(error)[:1000])
        for schedule, verdict in self._verdicts(search, kernels):
            if isinstance(verdict, ChildLost):
                trials[schedule] = replace(trials[schedule], outcome=verdict.outcome, detail=str(verdict))
            elif verdict.fault:
                trials[schedule] = replace(trials[schedule], outcome="wrong", detail=verdict.fault)
            else:
                trials[schedule] = replace(trials[schedule], time_us=verdict.time_us)
                self._checked.add(schedule)
        ended = [replace(trial, elapsed_s=round(time.monotonic() - self._began, 3)) for trial in trials.values()]
        for trial in ended:
            self._study.tell(search.m, trial.schedule, trial.time_us)
        search.trials += ended
        self._sandbox.defer(partial(search.task.on_trials, ended))

    def _verdicts(
        self, search: _SearchAtM, kernels: dict[Schedule, Kernel]
    ) -> list[tuple[Schedule, Verdict | ChildLost]]:
        """If the batch crashes or hangs the GPU's process, each candidate runs alone, to find which one did."""
        try:
            verdicts = self._timed(search, list(kernels.values()), search.best) if kernels else []
        except ChildLost as loss:
            alone = len(kernels) == 1 and not search.best
            return [(schedule, loss if alone else self._alone(search, kernel)) for schedule, kernel in kernels.items()]
        return list(zip(kernels, verdicts, strict=True))

    def _alone(self, search: _SearchAtM, kernel: Kernel) -> Verdict | ChildLost:
        try:
            return self._timed(search, [kernel], best=None)[0]
        except ChildLost as loss:
            return loss

    def _timed(self, search: _SearchAtM, kernels: list[Kernel], best: Trial | None) -> list[Verdict]:
        """The GPU's clock drifts between batches. So the best kernel runs in each, as a control for the others."""
        workload, space = search.task.workload, self._spaces[search.m]
        unchecked = [index for index, kernel in enumerate(kernels) if kernel.manifest.schedule not in self._checked]
        limit_s = self._time_limit_s + 500 * sum(space[kernel.manifest.schedule] for kernel in kernels) / 1e6
        control = [self._compile_cache.kernel(workload, best.schedule)] if best else []
        sent = [kernel.without_source for kernel in kernels + control]
        self._sandbox.prepare(workload)
        verdicts: list[Verdict] = self._sandbox.call(
            "time_batch", sent, unchecked, limit_s=limit_s, meanwhile=self._work_ahead
        )
        if not (best and best.time_us):
            return verdicts
        scale = best.time_us / (verdicts.pop().time_us or best.time_us)
        return [replace(verdict, time_us=verdict.time_us and verdict.time_us * scale) for verdict in verdicts]

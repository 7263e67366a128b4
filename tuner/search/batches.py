"""One search for all of a function's values of M. Every core compiles ahead, while the GPU times heat after heat.

A compiled kernel serves every M, so a candidate is compiled and verified once, and timed wherever it might win.
"""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from itertools import count, islice
from math import inf

from gemmsmith.intrins.catalogue import MULTIPLIES
from gemmsmith.tuner.codegen.compiler import Binary, CompileError
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.measure.sandbox import ChildLost, Sandbox
from gemmsmith.tuner.measure.trial import Trial, Verdict
from gemmsmith.tuner.search.compile_cache import CompileCache, openers
from gemmsmith.tuner.search.study import Study
from gemmsmith.tuner.search.surrogate import nearest
from gemmsmith.tuner.search.task import Searched, Task, fastest_first
from gemmsmith.tuner.space.applicability import why_not
from gemmsmith.tuner.space.legal import Space

HEAT = 10  # candidates that are timed together
MOST_HEATS_AHEAD = 6
TRIALS_FOR_A_SEED = 12


@dataclass
class _Rung:
    """The search at one M."""

    task: Task
    trials: list[Trial] = field(default_factory=list)
    asked: int = 0
    limit: float = inf
    opening: list[Schedule] | None = None  # what is tried before the sampler is asked
    late: dict[Schedule, Future[Binary]] = field(default_factory=dict)  # still compiling when their heat ran

    @property
    def m(self) -> int:
        return self.task.workload.m

    @property
    def leader(self) -> Trial | None:
        return next(iter(fastest_first(self.trials)), None)


@dataclass
class _Heat:
    rung: _Rung
    compiling: dict[Schedule, Future[Binary]]


class _Spaces(dict[int, Space]):
    def __init__(self, make: Callable[[int], Space]) -> None:
        self._make = make

    def __missing__(self, m: int) -> Space:
        return self.setdefault(m, self._make(m))


class Heats:
    def __init__(
        self, tasks: Sequence[Task], compile_cache: CompileCache, sandbox: Sandbox, time_limit_s: float
    ) -> None:
        """A candidate is given up after `time_limit_s`, plus a generous multiple of its estimate."""
        self._compile_cache, self._sandbox, self._time_limit_s = compile_cache, sandbox, time_limit_s
        self._rungs = {task.workload.m: _Rung(task, limit=task.budget.trial_limit or inf) for task in tasks}
        self._numbers = {task.workload.m: count(len(task.history)) for task in tasks}
        self._began = time.monotonic() - max((trial.elapsed_s for task in tasks for trial in task.history), default=0)
        self._deadline = self._began + sum(task.budget.seconds or inf for task in tasks)
        self._checked: set[Schedule] = set()
        self._size = min(HEAT, compile_cache.cores)

        workload, intrinsics = tasks[0].workload, tasks[0].intrinsics
        if len(tasks) > 1:  # the first heats would queue behind the openers of all the rest
            compile_cache.anticipate([task.workload for task in tasks], intrinsics, compiling=False)
        self._spaces = _Spaces(lambda m: compile_cache.space(self._rungs[m].task.workload, intrinsics))
        usable = (
            multiply.name for multiply in MULTIPLIES if not why_not(multiply, workload, compile_cache.target.arch)
        )
        self._study = Study(self._spaces, usable, (schedule for task in tasks for schedule in task.banned))

    def run(self) -> list[Searched]:
        self._sandbox.start()
        for rung in self._rungs.values():
            self._resume(rung)
        ahead: deque[_Heat] = deque()
        try:
            while True:
                while self._has_room(ahead) and (heat := self._propose()):
                    ahead.append(heat)
                if not ahead:
                    break
                self._run_compiled(ahead[0])
                ahead.popleft()
            for rung in reversed(self._rungs.values()):
                self._run_late(rung)
        finally:
            for compiling in (*(pending.compiling for pending in ahead), *(rung.late for rung in self._rungs.values())):
                for future in compiling.values():
                    future.cancel()
        if not all(rung.trials for rung in self._rungs.values()):
            raise GemmsmithError("every kernel that could serve this job was revoked or wrong; pin other intrinsics")
        seconds = (time.monotonic() - self._began) / len(self._rungs)
        return [Searched(rung.task, rung.trials, seconds) for rung in self._rungs.values()]

    def _resume(self, rung: _Rung) -> None:
        for trial in rung.task.history:
            if self._study.is_open(rung.m, trial.schedule):  # an older release may have tried others
                self._study.ask(rung.m, trial.schedule)
                self._study.tell(rung.m, trial.schedule, trial.time_us)
                rung.trials.append(trial)
        rung.asked = len(rung.trials)

    def _wants(self, rung: _Rung) -> bool:
        return time.monotonic() < self._deadline or not rung.leader

    def _has_room(self, ahead: deque[_Heat]) -> bool:
        """Proposals made early know less, so there are only as many as keep the cores busy."""
        waiting = sum(not future.done() for heat in ahead for future in heat.compiling.values())
        most = min(MOST_HEATS_AHEAD, len(self._rungs) + self._compile_cache.cores // HEAT + 1)
        return len(ahead) < most and waiting <= self._compile_cache.cores * 3 // 2

    def _propose(self) -> _Heat | None:
        """For the M that has had least. Large ones compile slowest, so only the first round ends with them."""
        while open_rungs := [rung for rung in self._rungs.values() if rung.asked < rung.limit and self._wants(rung)]:
            rung = min(open_rungs, key=lambda search: (search.asked, -search.m if search.asked else search.m))
            if schedules := list(islice(self._proposals(rung), int(min(self._size, rung.limit - rung.asked)))):
                rung.asked += len(schedules)
                return _Heat(
                    rung,
                    {schedule: self._compile_cache.compile(rung.task.workload, schedule) for schedule in schedules},
                )
            rung.limit = rung.asked
        return None

    def _proposals(self, rung: _Rung) -> Iterator[Schedule]:
        """The model's favourite and other workloads' winners; the leaders of the next M either way; the sampler's."""
        if rung.opening is None:
            space, ranged = list(self._spaces[rung.m]), len(self._rungs) > 1
            seeds = (
                rung.task.seeds if rung.limit == inf else rung.task.seeds[: 1 + int(rung.limit) // TRIALS_FOR_A_SEED]
            )
            rung.opening = [space[0], *(nearest(seed, space) for seed in seeds), *openers(space, ranged=ranged)]
        below = max((m for m in self._rungs if m < rung.m), default=rung.m)
        above = min((m for m in self._rungs if m > rung.m), default=rung.m)
        leaders = filter(None, (self._rungs[m].leader for m in (below, above) if max(m, rung.m) <= 2 * min(m, rung.m)))
        for wanted in (*rung.opening, *(leader.schedule for leader in leaders)):
            if self._study.is_open(rung.m, wanted):
                self._study.ask(rung.m, wanted)
                yield wanted
        yield from iter(lambda: self._study.ask(rung.m), None)

    def _run_compiled(self, heat: _Heat) -> None:
        """An elastic kernel has a loop for each height, and takes seconds to compile. It can join a later heat."""
        if self._wants(rung := heat.rung):
            self._sandbox.prepare(rung.task.workload)
            rung.late |= heat.compiling
            self._run_ready(rung, [schedule for schedule in heat.compiling if not schedule.elastic])

    def _run_late(self, rung: _Rung) -> None:
        """Past the deadline only the draft is waited for, so that tuning never ends slower than not tuning."""
        if rung.late and self._wants(rung):
            self._run_ready(rung, list(rung.late))
        elif rung.opening and (draft := rung.opening[0]) in rung.late:
            self._run_ready(rung, [draft])

    def _run_ready(self, rung: _Rung, awaited: list[Schedule]) -> None:
        """Waits for some of `rung.late`, and runs all that have compiled by then."""
        self._await([rung.late[schedule] for schedule in awaited])
        ready = [schedule for schedule, future in rung.late.items() if future.done()]
        rung.late = {schedule: future for schedule, future in rung.late.items() if schedule not in ready}
        if ready:
            self._run(rung, ready)

    def _await(self, futures: Collection[Future[Binary]]) -> None:
        while True:
            self._sandbox.check()
            if not wait(futures, 0.2).not_done:
                return

    def _run(self, rung: _Rung, schedules: list[Schedule]) -> None:
        trials = {schedule: Trial(next(self._numbers[rung.m]), schedule, "ok") for schedule in schedules}
        kernels = {}
        for schedule in schedules:
            try:
                kernels[schedule] = self._compile_cache.kernel(rung.task.workload, schedule)
            except CompileError as error:
                trials[schedule] = replace(trials[schedule], outcome="compile_error", detail=str(error)[:1000])
        for schedule, verdict in self._verdicts(rung, kernels):
            if isinstance(verdict, ChildLost):
                trials[schedule] = replace(trials[schedule], outcome=verdict.outcome, detail=str(verdict))
            elif verdict.fault:
                trials[schedule] = replace(trials[schedule], outcome="wrong", detail=verdict.fault)
            else:
                trials[schedule] = replace(trials[schedule], time_us=verdict.time_us)
                self._checked.add(schedule)
        ended = [replace(trial, elapsed_s=round(time.monotonic() - self._began, 3)) for trial in trials.values()]
        for trial in ended:
            self._study.tell(rung.m, trial.schedule, trial.time_us)
        rung.trials += ended
        rung.task.on_trials(ended)

    def _verdicts(self, rung: _Rung, kernels: dict[Schedule, Kernel]) -> list[tuple[Schedule, Verdict | ChildLost]]:
        """If the heat loses the GPU's process, each candidate runs alone, to find whose fault that was."""
        try:
            verdicts = self._timed(rung, list(kernels.values()), rung.leader) if kernels else []
        except ChildLost as loss:
            alone = len(kernels) == 1 and not rung.leader
            return [(schedule, loss if alone else self._alone(rung, kernel)) for schedule, kernel in kernels.items()]
        return list(zip(kernels, verdicts, strict=True))

    def _alone(self, rung: _Rung, kernel: Kernel) -> Verdict | ChildLost:
        try:
            return self._timed(rung, [kernel], leader=None)[0]
        except ChildLost as loss:
            return loss

    def _timed(self, rung: _Rung, kernels: list[Kernel], leader: Trial | None) -> list[Verdict]:
        """The clock drifts between heats. So the leader runs in each, and puts its times on the scale of the others."""
        workload, space = rung.task.workload, self._spaces[rung.m]
        unchecked = [place for place, kernel in enumerate(kernels) if kernel.manifest.schedule not in self._checked]
        limit_s = self._time_limit_s + 500 * sum(space[kernel.manifest.schedule] for kernel in kernels) / 1e6
        pacer = [self._compile_cache.kernel(workload, leader.schedule)] if leader else []
        self._sandbox.prepare(workload)
        verdicts: list[Verdict] = self._sandbox.call("heat", kernels + pacer, unchecked, limit_s=limit_s)
        if not (leader and leader.time_us):
            return verdicts
        scale = leader.time_us / (verdicts.pop().time_us or leader.time_us)
        return [replace(verdict, time_us=verdict.time_us and verdict.time_us * scale) for verdict in verdicts]

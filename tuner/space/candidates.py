"""The schedules worth considering for one multiply: outlines first, and then the variants of a promising one."""

from collections.abc import Iterator
from dataclasses import replace

from gemmsmith.intrins.intrinsic import Multiply
from gemmsmith.tuner.codegen.outline import Outliner
from gemmsmith.tuner.codegen.plan import Plan, template_for, templates_for
from gemmsmith.tuner.codegen.target import Target, usable_multiprocessors
from gemmsmith.tuner.codegen.template import Change
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.workload.fields import SCALE_BLOCK, Workload
from gemmsmith.tuner.workload.operand import ceil_div
from gemmsmith.tuner.workload.packing import packing_of


class Candidates:
    def __init__(self, workload: Workload, target: Target, multiply: Multiply, swap: bool) -> None:
        self._workload, self._target, self._templates = workload, target, templates_for(multiply)
        packing = packing_of(workload)
        depths = [packing.unit_k, 2 * packing.unit_k] if packing else template_for(multiply).depths(multiply)
        if workload.scale == "block" or workload.weights_only:
            depths = [depth for depth in depths if depth % SCALE_BLOCK == 0]
        self._outliner = Outliner(workload, target, multiply, swap, depths)

    def outlines(self) -> Iterator[Plan]:
        """Each legal tiling and division of the work, with a plain guess at the rest."""
        schedules = (schedule for template in self._templates for schedule in template.outlines(self._outliner))
        for plan in map(self._plan, schedules):
            if stages := self._stage_counts(plan):
                plan = self._plan(self._gridded(plan, stages[0]))
                if not plan.fault():
                    yield plan

    def variants(self, outline: Plan) -> Iterator[Plan]:
        """The outline with each legal depth of pipeline, and then with one other choice changed."""
        s = outline.schedule
        for block_k in self._outliner.depths:
            if block_k >= 2 * max(self._workload.k, s.block_k):
                continue
            deeper = self._plan(replace(s, block_k=block_k))
            changes = [{}, *self._changes(outline)] if block_k == s.block_k else [{}]
            for stages in self._stage_counts(deeper):
                base = self._gridded(deeper, stages)
                for change in changes:
                    if not (plan := self._plan(replace(base, **change))).fault():
                        yield plan

    def _changes(self, outline: Plan) -> Iterator[Change]:
        gemm, band = outline.main, outline.schedule.band
        yield from gemm.changes()
        if gemm.y.clusters > 1 and gemm.tiles > self._target.multiprocessors:
            yield from ({"band": other} for other in (band // 2, band * 2) if 0 < other < 2 * gemm.x.clusters)

    def _plan(self, schedule: Schedule) -> Plan:
        return Plan(self._workload, self._target.arch, schedule)

    def _stage_counts(self, plan: Plan) -> list[int]:
        """The deepest rings that let 1, 2 or more blocks share a multiprocessor, the likeliest first."""
        rounds = ceil_div(plan.main.tiles, self._target.multiprocessors)
        counts = []
        for resident in sorted(range(1, min(4, 2 * rounds) + 1), key=lambda resident: abs(resident - rounds)):
            if all(gemm.fits_registers(resident) for gemm in plan.gemms):
                room, useful = plan.main.shared_limit(resident), plan.main.useful_stages(rounds, resident)
                fitting = (n for n in reversed(useful) if all(g.shared_bytes_with(n) <= room for g in plan.gemms))
                counts.append(next(fitting, 0))
        return list(dict.fromkeys(filter(None, counts)))

    def _gridded(self, plan: Plan, stages: int) -> Schedule:
        """Sets the stages, and with them the size of a persistent grid."""
        schedule = replace(plan.schedule, stages=stages)
        if not schedule.blocks:
            return schedule
        gemms = self._plan(schedule).gemms
        resident, cluster = min(gemm.resident for gemm in gemms), max(gemm.cluster for gemm in gemms)
        usable = usable_multiprocessors(self._target.multiprocessors, cluster)
        return replace(schedule, blocks=usable * resident // cluster * cluster)

"""The space of a workload: its legal schedules, each with the cost model's time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches

from gemmsmith.intrins.arch import Arch
from gemmsmith.intrins.catalogue import CATALOGUE, MULTIPLIES, matching
from gemmsmith.intrins.intrinsic import Intrinsic, Multiply
from gemmsmith.tuner.codegen.plan import Plan, template_for
from gemmsmith.tuner.codegen.target import Target
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.space.applicability import swaps, why_absent, why_not
from gemmsmith.tuner.space.candidates import Candidates
from gemmsmith.tuner.space.cost import estimate_us
from gemmsmith.tuner.workload.fields import Workload

MOST_OPENED = 48  # of the best estimated outlines, whose variants are listed from the start
MOST_OPENED_OF_A_TILE = 4


class Space(dict[Schedule, float]):
    """Every outline is listed. Listing all their variants would take seconds, so those of each join as it is opened."""

    def __init__(self, workload: Workload, target: Target, moves: set[str]) -> None:
        self._workload, self._target, self._moves = workload, target, moves
        self._closed: dict[Schedule, None] = {}

    def __copy__(self) -> "Space":
        other = Space(self._workload, self._target, self._moves)
        other.update(self)
        other._closed = dict(self._closed)
        return other

    def add(self, schedule: Schedule) -> bool:
        """Lists one of the same function, perhaps from another M, and says whether it is legal here."""
        if schedule not in self and not (plan := self._plan(schedule)).fault():
            self._list(plan)
        return schedule in self

    def add_outline(self, outline: Plan) -> None:
        self._closed[outline.schedule] = None
        self._list(outline)

    def open(self, schedule: Schedule) -> None:
        """Lists its variants, if it is an outline."""
        if schedule in self._closed:
            del self._closed[schedule]
            outline = self._plan(schedule)
            for plan in Candidates(self._workload, self._target, outline.multiply, schedule.swap).variants(outline):
                self._list(plan)

    def open_all(self) -> None:
        for outline in list(self._closed):
            self.open(outline)

    def sort(self) -> None:
        for schedule in sorted(self, key=self.__getitem__):
            self[schedule] = self.pop(schedule)

    def _plan(self, schedule: Schedule) -> Plan:
        return Plan(self._workload, self._target.arch, schedule)

    def _list(self, plan: Plan) -> None:
        if not self._moves or self._moves & plan.intrinsics:
            self[plan.schedule] = estimate_us(plan, self._target.multiprocessors)


def build_space(workload: Workload, target: Target, intrinsics: Sequence[str] = ()) -> Space:
    """With the best estimate first. `intrinsics` are globs, of which each schedule must use a match."""
    multiplies, moves = _pinned(workload, target.arch, intrinsics)
    legal = [
        plan
        for candidates in _all_candidates(workload, target, _worth_trying(multiplies, workload))
        for outline in candidates.outlines()
        for plan in _using(outline, moves)
    ]
    space = Space(workload, target, moves)
    for outline in [plan for plan in legal if not plan.main.mostly_empty] or legal:
        space.add_outline(outline)
    if not space:
        raise InvalidInput("intrinsics", f"no tiling of {', '.join(intrinsics)} fits this workload; pin another")

    of_tile: Counter[tuple[object, ...]] = Counter()  # the model is rough, so no one tile may crowd out the others
    for s in sorted(space, key=space.__getitem__):
        tile = s.intrinsic, s.block_m, s.block_n, s.swap, s.pingpong, s.elastic, s.tma_producer
        if of_tile[tile] < MOST_OPENED_OF_A_TILE and of_tile.total() < MOST_OPENED:
            of_tile[tile] += 1
            space.open(s)
    space.sort()
    return space


def check_pins(workload: Workload, arch: Arch, intrinsics: Sequence[str]) -> None:
    """Raises InvalidInput, with the reason, unless some kernel for `workload` can use one of `intrinsics`."""
    _pinned(workload, arch, intrinsics)


def explain(workload: Workload, arch: Arch) -> dict[str, str | None]:
    """For each intrinsic, the reason that it does not apply, or None if it does."""
    reasons = {multiply.name: why_not(multiply, workload, arch) for multiply in MULTIPLIES}
    usable = [multiply for multiply in MULTIPLIES if not reasons[multiply.name]]
    used: set[str] = set()
    for candidates in _all_candidates(workload, Target.typical(arch), usable):
        if outline := next(candidates.outlines(), None):
            used.update(*(plan.intrinsics for plan in _by_matrices(outline)))
    return {
        name: None if name in used else reasons.get(name) or why_absent(intrinsic, arch) or _why_unused(intrinsic)
        for name, intrinsic in CATALOGUE.items()
    }


def satisfies(used: Sequence[str], workload: Workload, arch: Arch, intrinsics: Sequence[str]) -> bool:
    """Whether a job pinned to `intrinsics` could have made a kernel that uses the intrinsics named in `used`."""
    if not intrinsics:
        return True
    pinned = matching(intrinsics)
    multiplies = [
        intrinsic for intrinsic in pinned if isinstance(intrinsic, Multiply) and not why_not(intrinsic, workload, arch)
    ]
    return any(intrinsic.name in used for intrinsic in multiplies or pinned)


def _why_unused(intrinsic: Intrinsic) -> str:
    if isinstance(intrinsic, Multiply):
        return "its tile does not fit in registers with this workload's other needs"
    return "no kernel for these types and layouts moves such fragments"


def _pinned(workload: Workload, arch: Arch, globs: Sequence[str]) -> tuple[list[Multiply], set[str]]:
    """The multiplies to consider and, if only moves were pinned, those of which a schedule must use one."""
    usable = [multiply for multiply in MULTIPLIES if not why_not(multiply, workload, arch)]
    if not usable:
        nearest = _nearest_reason(list(MULTIPLIES), workload, arch)
        types = " by ".join(dict.fromkeys((workload.a_dtype, workload.b_dtype)))
        raise InvalidInput("arch", f"nothing on {arch.name} serves this workload in {types}: {nearest}")
    if not globs:
        return usable, set()
    for glob in globs:
        if not matching([glob]):
            close = get_close_matches(glob, [*{intrinsic.family for intrinsic in CATALOGUE.values()}, *CATALOGUE], n=1)
            remedy = f"did you mean {close[0]}?" if close else "`gemmsmith intrinsics` lists them"
            raise InvalidInput("intrinsics", f"{glob!r} matches no intrinsic; {remedy}")
    pinned, reasons = matching(globs), explain(workload, arch)
    applicable = [intrinsic for intrinsic in pinned if not reasons[intrinsic.name]]
    if not applicable:
        multiplies = [intrinsic for intrinsic in pinned if isinstance(intrinsic, Multiply)]
        reason = _nearest_reason(multiplies, workload, arch) if multiplies else reasons[pinned[0].name]
        raise InvalidInput("intrinsics", f"{', '.join(globs)} cannot apply: {reason}")
    if multiplies := [intrinsic for intrinsic in applicable if isinstance(intrinsic, Multiply)]:
        return multiplies, set()
    return usable, {move.name for move in applicable}


def _nearest_reason(multiplies: list[Multiply], workload: Workload, arch: Arch) -> str:
    """The obstacle to the multiply that comes closest, which tells more than a mismatch of types."""
    sparse = workload.sparse != "none"
    nearest = min(
        multiplies, key=lambda multiply: (not swaps(multiply, workload), multiply.sparse != sparse, multiply.min_arch)
    )
    return why_not(nearest, workload, arch) or _why_unused(nearest)


def _all_candidates(workload: Workload, target: Target, multiplies: list[Multiply]) -> Iterator[Candidates]:
    for multiply in multiplies:
        for swap in swaps(multiply, workload):
            yield Candidates(workload, target, multiply, swap)


def _worth_trying(multiplies: list[Multiply], workload: Workload) -> list[Multiply]:
    return [
        multiply for multiply in multiplies if template_for(multiply).worth_trying(multiply, workload)
    ] or multiplies


def _by_matrices(outline: Plan) -> list[Plan]:
    return [Plan(outline.workload, outline.arch, replace(outline.schedule, matrices=count)) for count in (4, 2, 1)]


def _using(outline: Plan, moves: set[str]) -> list[Plan]:
    return [plan for plan in _by_matrices(outline) if moves & plan.intrinsics][:1] if moves else [outline]

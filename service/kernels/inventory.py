"""Every kernel of many functions at once. It reads no manifest and parses no workload, unless it must to choose."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from sqlalchemy import ColumnElement, SQLColumnExpression, exists, select
from sqlalchemy.orm import Session

from gemmsmith.service.kernels import places, results
from gemmsmith.service.kernels.places import Place
from gemmsmith.service.store.tables import BestRow, Json, KernelRow, MeasurementRow
from gemmsmith.tuner.workload.spec import Spec

_REVOKED = KernelRow.revoked_at.is_not(None)
_MAY_BE_SUSPECT = KernelRow.a_dtype == "f64"  # see tuner/manifest/faults.py


class Stored(NamedTuple):
    """A kernel with its race on one model of GPU, or a draft."""

    function_id: str
    m: int
    id: str
    arch: str
    gpu: str | None
    time_us: float | None
    baseline_us: float | None
    speedup: float | None
    baseline: str | None
    contended: bool | None
    revoked: bool
    may_be_suspect: bool


ByFunction = dict[str, dict[int, Stored]]  # and then by M


class Inventory:
    def __init__(self, session: Session, function_ids: Collection[str]) -> None:
        k, m = KernelRow, MeasurementRow
        query = select(k.function_id, k.m, k.id, k.arch, m.gpu, m.time_us, m.baseline_us, m.speedup).outerjoin(m)
        query = query.add_columns(m.details["baseline"].as_string(), results.IS_CONTENDED)
        query = query.add_columns(_REVOKED, _MAY_BE_SUSPECT).where(k.function_id.in_(function_ids))
        self._session, kernels = session, list(map(Stored._make, session.connection().execute(query).all()))
        self._usable = [kernel for kernel in kernels if not kernel.revoked]
        self._revoked = [kernel for kernel in kernels if kernel.revoked]

    def places(self) -> list[Place]:
        """GPUs before drafts, and then those with the most kernels."""
        counts = Counter(map(attrgetter("arch", "gpu"), self._usable + self._revoked))
        return sorted(map(Place._make, counts), key=lambda place: (not place.gpu, -counts[place], place.label))

    def serving(self, place: Place, fields: Mapping[str, Json], pins: Sequence[str]) -> ByFunction:
        """The kernels that `places.serving` would give. `fields` has each function's workload, with any M."""
        usable = _at(place, self._usable)
        found = _by_function(usable)
        rivals = [kernel for kernel in usable if found[kernel.function_id][kernel.m] is not kernel]
        doubtful = usable if pins else [kernel for kernel in usable if kernel.may_be_suspect]
        if not (rivals or doubtful):
            return found
        unsure = {(kernel.function_id, kernel.m) for kernel in doubtful}
        undecided = unsure | {(kernel.function_id, kernel.m) for kernel in rivals}
        for function_id, m in undecided:
            del found[function_id][m]
        chosen = self._recorded_best(place, undecided - unsure)
        rest = [Spec.parse(fields[function_id] | {"m": m}).workloads[0] for function_id, m in undecided - chosen.keys()]
        for result in places.serving(self._session, rest, place, pins).values():
            chosen[result.workload.function_id, result.workload.m] = result.id, result.gpu
        for kernel in usable:
            if chosen.get((kernel.function_id, kernel.m)) == (kernel.id, kernel.gpu):
                found[kernel.function_id][kernel.m] = kernel
        return found

    def _recorded_best(self, place: Place, among: Collection[tuple[str, int]]) -> dict[tuple[str, int], results.Key]:
        """By function and M. Only a pin or a known fault makes another kernel serve in its place."""
        k = KernelRow
        query = select(k.function_id, k.m, k.id).join(BestRow).where(k.arch == place.arch, BestRow.gpu == place.gpu)
        rows = self._session.execute(query.where(k.function_id.in_({function_id for function_id, _ in among})))
        return {(function_id, m): (best, place.gpu) for function_id, m, best in rows if (function_id, m) in among}

    def revoked(self, place: Place) -> ByFunction:
        """One for each M that has any."""
        return _by_function(_at(place, self._revoked))


def may_have_lost_a_kernel(function_id: SQLColumnExpression[str]) -> ColumnElement[bool]:
    return exists().where(KernelRow.function_id == function_id, _REVOKED | _MAY_BE_SUSPECT)


def _at(place: Place, kernels: Sequence[Stored]) -> list[Stored]:
    arch, gpu = place
    return [kernel for kernel in kernels if kernel.arch == arch and gpu in (None, kernel.gpu)]


def _by_function(kernels: Sequence[Stored]) -> ByFunction:
    found: ByFunction = defaultdict(dict)
    for kernel in kernels:
        found[kernel.function_id][kernel.m] = kernel
    return found

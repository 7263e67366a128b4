"""Every kernel of many functions at once. It reads no manifest and parses no workload, unless it must to choose."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from gemmsmith.service.kernels import places, results
from gemmsmith.service.kernels.places import Place
from gemmsmith.service.store.tables import Json, KernelRow, MeasurementRow
from gemmsmith.tuner.workload.fields import Workload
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
    best: bool
    revoked: bool
    may_be_suspect: bool


ByFunction = dict[str, dict[int, Stored]]  # and then by M


class Inventory:
    def __init__(self, session: Session, function_ids: Collection[str]) -> None:
        k, m = KernelRow, MeasurementRow
        query = select(k.function_id, k.m, k.id, k.arch, m.gpu, m.time_us, m.baseline_us, m.speedup).outerjoin(m)
        query = query.add_columns(m.details["baseline"].as_string(), results.IS_CONTENDED, results.IS_BEST)
        query = query.add_columns(_REVOKED, _MAY_BE_SUSPECT).where(k.function_id.in_(function_ids))
        self._session, self._kernels = session, list(map(Stored._make, session.connection().execute(query).all()))

    def places(self) -> list[Place]:
        """GPUs before drafts, and then those with the most kernels."""
        counts = Counter((kernel.arch, kernel.gpu) for kernel in self._kernels)
        return sorted(map(Place._make, counts), key=lambda place: (not place.gpu, -counts[place], place.label))

    def serving(self, place: Place, fields: Mapping[str, Json], pins: Sequence[str]) -> ByFunction:
        """The kernels that `places.serving` would give. `fields` has each function's workload, with any M."""
        usable: dict[tuple[str, int], list[Stored]] = defaultdict(list)
        for kernel in self._at(place):
            if not kernel.revoked:
                usable[kernel.function_id, kernel.m].append(kernel)
        chosen: list[Stored] = []
        undecided: list[Workload] = []
        for (function_id, m), kernels in usable.items():
            obvious = kernels if len(kernels) == 1 else [kernel for kernel in kernels if kernel.best]
            if len(obvious) == 1 and not (pins or obvious[0].may_be_suspect):
                chosen += obvious
            else:
                undecided += Spec.parse(fields[function_id] | {"m": m}).workloads
        for result in places.serving(self._session, undecided, place, pins).values() if undecided else ():
            kernels = usable[result.workload.function_id, result.workload.m]
            chosen += (kernel for kernel in kernels if (kernel.id, kernel.gpu) == (result.id, result.gpu))
        return _by_function(chosen)

    def revoked(self, place: Place) -> ByFunction:
        """One for each M that has any."""
        return _by_function([kernel for kernel in self._at(place) if kernel.revoked])

    def _at(self, place: Place) -> list[Stored]:
        arch, gpu = place
        return [kernel for kernel in self._kernels if kernel.arch == arch and gpu in (None, kernel.gpu)]


def functions_in_doubt(session: Session, function_ids: Collection[str]) -> set[str]:
    """Those that may have lost a kernel since it was tuned."""
    query = select(KernelRow.function_id).where(KernelRow.function_id.in_(function_ids))
    return set(session.scalars(query.where(or_(_REVOKED, _MAY_BE_SUSPECT)).distinct()))


def _by_function(kernels: Sequence[Stored]) -> ByFunction:
    found: ByFunction = defaultdict(dict)
    for kernel in kernels:
        found[kernel.function_id][kernel.m] = kernel
    return found

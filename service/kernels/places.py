"""The models of GPU on which a function has kernels, and which of those serve it now."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from gemmsmith.service.errors import NotFound
from gemmsmith.service.kernels import best, results
from gemmsmith.service.kernels.results import Result
from gemmsmith.service.store.tables import KernelRow, MeasurementRow
from gemmsmith.tuner.workload.fields import Workload


class Place(NamedTuple):
    """A model of GPU. Without one, it is an architecture on which drafts may serve, and nothing has a time."""

    arch: str
    gpu: str | None

    @property
    def label(self) -> str:
        return self.gpu or f"{self.arch} drafts"

    @property
    def query(self) -> dict[str, str | None]:
        """What `pick` takes to give it back."""
        return {"gpu": self.gpu, "arch": None if self.gpu else self.arch}


def of_functions(session: Session, function_ids: Collection[str]) -> list[Place]:
    """Where the functions have kernels: GPUs before drafts, and then those with the most."""
    k, m = KernelRow, MeasurementRow
    query = select(k.arch, m.gpu).outerjoin(m).where(k.function_id.in_(function_ids)).group_by(k.arch, m.gpu)
    return [Place(*row) for row in session.execute(query.order_by(m.gpu.is_(None), func.count().desc(), m.gpu))]


def pick(among: Sequence[Place], gpu: str, arch: str, default: Place) -> Place:
    if not (gpu or arch):
        return default
    for place in (*among, default):
        if place.gpu == (gpu or None) and arch in ("", place.arch):
            return place
    raise NotFound(f"this was never tuned on {gpu}" if gpu else f"this has no drafts for {arch}")


def serving(session: Session, workloads: Iterable[Workload], place: Place, pins: Sequence[str]) -> dict[str, Result]:
    """By the id of each workload that has a kernel there."""
    by_id, keys = {workload.id: workload for workload in workloads}, []
    for workload_id, among in best.candidates(session.connection(), by_id).items():
        here = (candidate for candidate in among if candidate.arch == place.arch and place.gpu in (None, candidate.gpu))
        if chosen := best.choose(here, by_id[workload_id], place.arch, place.gpu, pins, allow_draft=not place.gpu):
            keys.append((chosen.id, chosen.gpu))
    return {result.workload.id: result for result in results.load(session, keys)}


def tuned_values_of_m(session: Session, function_id: str, place: Place) -> set[int]:
    """Also those whose kernels were all revoked."""
    query = select(KernelRow.m).outerjoin(MeasurementRow).where(results.IS_SEARCHED)
    query = query.where(KernelRow.function_id == function_id, KernelRow.arch == place.arch)
    return set(session.scalars(query.where(MeasurementRow.gpu == place.gpu) if place.gpu else query))

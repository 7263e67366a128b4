"""What serves a function today, on one model of GPU. A job only records what did when it ended."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from gemmsmith.service.bundles.lines import lines_of_spans
from gemmsmith.service.bundles.schemas import NamedKernel
from gemmsmith.service.dashboard import results
from gemmsmith.service.dashboard.results import Result
from gemmsmith.service.errors import NotFound
from gemmsmith.service.jobs import intervals
from gemmsmith.service.jobs import store as jobs
from gemmsmith.service.kernels import best, store
from gemmsmith.service.store.tables import KernelRow, MeasurementRow
from gemmsmith.tuner.manifest.format import Manifest
from gemmsmith.tuner.manifest.span import Span, label_of
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.spec import Spec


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


def places(session: Session, function_ids: Collection[str]) -> list[Place]:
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


class Segment(NamedTuple):
    """Values of M that one kernel serves, with their span if they were raced."""

    label: str
    kernel_id: str
    span: Span | None


@dataclass(frozen=True)
class Dispatch:
    """One function of a bundle."""

    lines: list[NamedKernel]
    surveyed: bool  # every stretch between its tuned kernels was raced

    @classmethod
    def of(cls, session: Session, spec: Spec, place: Place, kernels: Mapping[str, Result]) -> "Dispatch":
        """Takes what `serving` gives, which must have some kernel of `spec`."""
        ids = (kernels[workload.id].id for workload in spec.workloads if workload.id in kernels)
        tuned = [store.manifest_of(session, store.row_of(session, kernel_id), place.gpu) for kernel_id in ids]
        found = [intervals.find(session, pair, place.gpu) if place.gpu else [] for pair in intervals.ends(tuned)]
        if not any(found):
            limits = {line["kernel_id"]: line["max_m"] for line in jobs.dispatch(session, tuned)}
            return cls([NamedKernel(name=spec.name, id=limit, max_m=limits[limit]) for limit in limits], surveyed=False)
        spans = [span for raced, kernel in zip(found, tuned, strict=True) for span in raced or [_own_span(kernel)]]
        return cls([NamedKernel.model_validate(line) for line in lines_of_spans(spec, spans)], all(found))

    @property
    def spans(self) -> list[Span]:
        return [span for line in self.lines for span in line.spans]

    def segments(self) -> Iterator[Segment]:
        """Every M from 1 up."""
        first = 1
        for line in self.lines:
            assert line.max_m
            for span in line.spans:
                if first < span.min_m:
                    yield Segment(label_of(first, span.min_m - 1), line.id, None)
                yield Segment(span.label, line.id, span)
                first = span.max_m + 1
            if first <= line.max_m:
                yield Segment(f"from {first}" if line is self.lines[-1] else label_of(first, line.max_m), line.id, None)
            first = line.max_m + 1


def _own_span(kernel: Manifest) -> Span:
    """The one M at which every tuned kernel was raced."""
    m = kernel.workload.m
    return Span(arch=kernel.arch, min_m=m, max_m=m, kernel_id=kernel.id, speedup=kernel.speedup)

"""Which kernel a function's bundle runs at each M. A job only records what it ran when the job ended."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy.orm import Session

from gemmsmith.service.bundles.lines import lines_of_spans
from gemmsmith.service.bundles.schemas import NamedKernel
from gemmsmith.service.jobs import intervals
from gemmsmith.service.jobs import store as jobs
from gemmsmith.service.kernels import store
from gemmsmith.service.kernels.places import Place
from gemmsmith.service.kernels.results import Result
from gemmsmith.tuner.manifest.format import Manifest
from gemmsmith.tuner.manifest.span import Span, label_of
from gemmsmith.tuner.workload.spec import Spec


class Segment(NamedTuple):
    """Values of M that one kernel serves, with their span if they were raced."""

    label: str
    kernel_id: str
    span: Span | None


@dataclass(frozen=True)
class DispatchTable:
    """One function of a bundle."""

    lines: list[NamedKernel]
    swept: bool  # every interval between its tuned kernels was raced

    @classmethod
    def of(cls, session: Session, spec: Spec, place: Place, kernels: Mapping[str, Result]) -> "DispatchTable":
        """Takes what `places.serving` gives, which must have some kernel of `spec`."""
        ids = (kernels[workload.id].id for workload in spec.workloads if workload.id in kernels)
        tuned = [store.manifest_of(session, store.row_of(session, kernel_id), place.gpu) for kernel_id in ids]
        found = [intervals.find(session, pair, place.gpu) if place.gpu else [] for pair in intervals.ends(tuned)]
        if not any(found):
            limits = {line["kernel_id"]: line["max_m"] for line in jobs.dispatch(session, tuned)}
            return cls([NamedKernel(name=spec.name, id=limit, max_m=limits[limit]) for limit in limits], swept=False)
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

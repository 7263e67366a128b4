"""Brings a lock up to date with a list of workloads, without moving a pin that it already has."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, product
from typing import TYPE_CHECKING, Any

from gemmsmith.service.bundles.lines import lines_of_spans
from gemmsmith.service.client.lock import Lock, LockedFunction, Pin
from gemmsmith.service.client.pinned_bundle import warn_if_temporary
from gemmsmith.service.schemas import Job
from gemmsmith.tuner.bundle.index import Line
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.manifest.span import Span, between
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.spec import Spec

if TYPE_CHECKING:
    from gemmsmith.service.client.rest import Client

Place = Mapping[str, str]  # an `arch`, a `gpu`, both, or neither for the server's choice
Ends = tuple[str | None, str]  # the ids of the kernels around an interval of M; the first has no lower one


class Pinning:
    """A pin belongs to a workload and an architecture, so it survives a change of name."""

    def __init__(self, specs: Sequence[Spec], places: Sequence[Place], earlier: Lock | None) -> None:
        self._specs, self._places, self._earlier = specs, places or [{}], earlier
        self._pins: dict[str, dict[str, Pin]] = {}
        for _, workload, pin in earlier.pins() if earlier else ():
            self._pins.setdefault(workload.id, {})[pin.arch] = pin
        self._switches: dict[tuple[str, str], int] = {}
        self._intervals: dict[Ends, list[Span]] = {}  # empty where neighbours were pinned without spans
        for function in earlier.functions.values() if earlier else ():
            for arch in function.archs:
                pins, spans = function.tuned(arch), [span for span in function.spans if span.arch == arch]
                self._learn(pins, spans)
                if not spans:
                    self._switches |= {(low.kernel_id, high.kernel_id): low.max_m for low, high in pairwise(pins)}

    def drop_false_pins(self, client: "Client") -> None:
        """Those whose kernels are for another workload or architecture than the lock says, or are only drafts."""
        for workload in (workload for spec in self._specs for workload in spec.workloads):
            pins = self._pins.get(workload.id, {}).values()
            self._pins[workload.id] = {
                pin.arch: pin for pin in pins if pin.fits(workload, client.manifest(pin.kernel_id))
            }

    def work(self) -> Iterator[tuple[Spec, Place]]:
        """The jobs to run. Spans are raced between neighbours, so one that is to give them has every M."""
        swept = {high for (_, high), spans in self._intervals.items() if spans}
        for spec, place in product(self._specs, self._places):
            missing, pins = self._missing(spec, place), self._held(spec, place)
            if swept & {pin.kernel_id for pin in pins} and (missing or not self._spans(pins)):
                yield spec, place
            elif missing:
                yield Spec(spec.name, missing), place

    def uncovered(self) -> list[str]:
        """The names that the earlier lock does not serve in full."""
        named = {(name, workload.id) for name, workload, _ in self._earlier.pins()} if self._earlier else set()
        absent = {
            spec.name for spec in self._specs for workload in spec.workloads if (spec.name, workload.id) not in named
        }
        unpinned = {spec.name for spec, place in product(self._specs, self._places) if self._missing(spec, place)}
        return sorted(absent | unpinned)

    def is_current(self) -> bool:
        """Whether the earlier lock has all that is wanted, and no more."""
        if not self._earlier or self.uncovered():
            return False
        return len(list(self._earlier.pins())) == sum(len(pin) for spec in self._specs for pin in self._pins_of(spec))

    def add(self, client: "Client", spec: Spec, job: Job) -> None:
        pins = []
        for workload, line in zip(spec.workloads, job.dispatch, strict=True):
            draft = client.manifest(line.kernel_id).status == "draft"
            pin = Pin(arch=job.arch, **line.model_dump(), m=workload.m, draft=draft, gpu=job.gpu)
            pins.append(pin)
            if self._pins.setdefault(workload.id, {}).setdefault(job.arch, pin).gpu != job.gpu and job.gpu:
                raise InvalidInput("--gpu", f"{spec.name} is pinned on {job.arch}, but not for {job.gpu}; add --update")
        if job.spans:
            self._learn(pins, job.spans)

    def finish(self, client: "Client", prefix: str) -> Lock:
        """Has the server make the bundle, and records its dispatch."""
        kernels = [line for spec in self._specs for pins in self._pins_of(spec) for line in self._lines(spec, pins)]
        bundle, functions = client.bundle(kernels=kernels, prefix=prefix), {}
        warn_if_temporary(bundle)
        for spec in sorted(self._specs, key=lambda spec: spec.name):
            by_arch = sorted(self._pins_of(spec), key=lambda pins: pins[0].arch)
            pins = [pin for arch_pins in by_arch for pin in arch_pins]
            functions[spec.name] = LockedFunction(
                workload={key: value for key, value in spec.workloads[0].fields().items() if key != "m"},
                dispatch=[_pin_of_line(client, line, pins) for line in bundle.functions[spec.name]],
                spans=[span for arch_pins in by_arch for span in self._spans(arch_pins)],
            )
        return Lock.of(sha256=bundle.sha256, prefix=prefix, functions=functions)

    def _lines(self, spec: Spec, pins: list[Pin]) -> list[dict[str, Any]]:
        if spans := self._spans(pins):
            return lines_of_spans(spec, spans)
        return [
            {"name": spec.name, "id": pin.kernel_id, "max_m": self._kept_switch(pin, following)}
            for pin, following in zip(pins, [*pins[1:], None], strict=True)
        ]

    def _learn(self, pins: list[Pin], spans: Sequence[Span]) -> None:
        """An interval that is already known stays as it is, like a switch."""
        for ends, (above, up_to) in zip(_ends(pins), pairwise([0, *(pin.m for pin in pins)]), strict=True):
            self._intervals.setdefault(ends, between(spans, above, up_to))

    def _spans(self, pins: list[Pin]) -> list[Span]:
        """All or none: `swap` would take an interval without them for one that lost."""
        intervals = [self._intervals.get(end, []) for end in _ends(pins)]
        return [span for interval in intervals for span in interval] if all(intervals) else []

    def _missing(self, spec: Spec, place: Place) -> tuple[Workload, ...]:
        return tuple(workload for workload in spec.workloads if not self._pin(workload, place))

    def _held(self, spec: Spec, place: Place) -> list[Pin]:
        return [pin for workload in spec.workloads if (pin := self._pin(workload, place))]

    def _pin(self, workload: Workload, place: Place) -> Pin | None:
        pins = self._pins.get(workload.id, {}).values()
        return next((pin for pin in pins if place.items() <= {"arch": pin.arch, "gpu": pin.gpu}.items()), None)

    def _pins_of(self, spec: Spec) -> list[list[Pin]]:
        """For each architecture, by rising M."""
        found = (self._held(spec, place) for place in self._places)
        return list({pins[0].arch: pins for pins in found}.values())

    def _kept_switch(self, pin: Pin, following: Pin | None) -> int | None:
        """Between two kernels that were neighbours, the switch stays where it was: moving it would change bits."""
        return self._switches.get((pin.kernel_id, following.kernel_id)) if following else None


def _ends(pins: Sequence[Pin]) -> list[Ends]:
    ids = [pin.kernel_id for pin in pins]
    return list(zip([None, *ids], ids, strict=False))


def _pin_of_line(client: "Client", line: Line, pins: Sequence[Pin]) -> Pin:
    if pin := next((pin for pin in pins if pin.kernel_id == line.kernel_id), None):
        return pin.model_copy(update={"max_m": line.max_m})
    return Pin(**line.model_dump(), m=client.manifest(line.kernel_id).workload.m, filler=True)

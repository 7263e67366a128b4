"""Brings a lock up to date with a list of workloads, without moving a pin that it already has."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, product
from typing import TYPE_CHECKING

from gemmsmith.service.bundles.lock import FORMAT, Lock, LockedFunction, Pin
from gemmsmith.service.schemas import Job
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.spec import Spec
from gemmsmith.tuner.workload import Workload

if TYPE_CHECKING:
    from gemmsmith.service.client import Client

Place = Mapping[str, str]  # an `arch`, a `gpu`, both, or neither for the server's choice


class Pinning:
    """A pin belongs to a workload and an architecture, so it survives a change of name."""

    def __init__(self, specs: Sequence[Spec], places: Sequence[Place], earlier: Lock | None) -> None:
        self._specs, self._places, self._earlier = specs, places or [{}], earlier
        self._pins: dict[str, dict[str, Pin]] = {}
        for _, workload, pin in earlier.pins() if earlier else ():
            self._pins.setdefault(workload.id, {})[pin.arch] = pin
        self._switches = {
            (low.kernel_id, high.kernel_id): low.max_m
            for function in (earlier.functions.values() if earlier else ())
            for low, high in pairwise(function.dispatch)
        }

    def missing(self) -> Iterator[tuple[Spec, Place]]:
        """What has to be tuned."""
        for spec, place in product(self._specs, self._places):
            if workloads := tuple(each for each in spec.workloads if not self._pin(each, place)):
                yield Spec(spec.name, workloads), place

    def uncovered(self) -> list[str]:
        """The names that the earlier lock does not serve in full."""
        named = {(name, workload.id) for name, workload, _ in self._earlier.pins()} if self._earlier else set()
        absent = {spec.name for spec in self._specs for each in spec.workloads if (spec.name, each.id) not in named}
        return sorted(absent | {spec.name for spec, _ in self.missing()})

    def is_current(self) -> bool:
        """Whether the earlier lock has all that is wanted, and no more."""
        if not self._earlier or self.uncovered():
            return False
        return len(list(self._earlier.pins())) == sum(len(each) for spec in self._specs for each in self._pins_of(spec))

    def add(self, client: "Client", spec: Spec, job: Job) -> None:
        for workload, line in zip(spec.workloads, job.dispatch, strict=True):
            draft = client.manifest(line.kernel_id).status == "draft"
            pin = Pin(arch=job.arch, **line.model_dump(), m=workload.m, draft=draft, gpu=job.gpu)
            if self._pins.setdefault(workload.id, {}).setdefault(job.arch, pin).gpu != job.gpu and job.gpu:
                raise InvalidInput("--gpu", f"{spec.name} is pinned on {job.arch}, but not for {job.gpu}; add --update")

    def finish(self, client: "Client", prefix: str) -> Lock:
        """Has the server make the bundle, and records its dispatch."""
        kernels = [
            {"name": spec.name, "id": pin.kernel_id, "max_m": self._kept_switch(pin, following)}
            for spec in self._specs
            for pins in self._pins_of(spec)
            for pin, following in zip(pins, [*pins[1:], None], strict=True)
        ]
        bundle, functions = client.bundle(kernels=kernels, prefix=prefix), {}
        for spec in sorted(self._specs, key=lambda spec: spec.name):
            pins = {pin.kernel_id: pin for each in self._pins_of(spec) for pin in each}
            lines = bundle.functions[spec.name]
            functions[spec.name] = LockedFunction(
                workload={key: value for key, value in spec.workloads[0].fields().items() if key != "m"},
                dispatch=[pins[line.kernel_id].model_copy(update={"max_m": line.max_m}) for line in lines],
            )
        return Lock(format=FORMAT, sha256=bundle.sha256, prefix=prefix, functions=functions)

    def _pin(self, workload: Workload, place: Place) -> Pin | None:
        pins = self._pins.get(workload.id, {}).values()
        return next((pin for pin in pins if place.items() <= {"arch": pin.arch, "gpu": pin.gpu}.items()), None)

    def _pins_of(self, spec: Spec) -> list[list[Pin]]:
        """For each architecture, by rising M."""
        found = ([pin for each in spec.workloads if (pin := self._pin(each, place))] for place in self._places)
        return list({pins[0].arch: pins for pins in found}.values())

    def _kept_switch(self, pin: Pin, following: Pin | None) -> int | None:
        """Between two kernels that were neighbours, the switch stays where it was: moving it would change bits."""
        return self._switches.get((pin.kernel_id, following.kernel_id)) if following else None

"""A model's layers, and what they add up to: the time of its GEMMs, and of the tuning that is left."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from gemmsmith.service.jobs.effort import share_done
from gemmsmith.service.kernels.results import Result, baseline_of
from gemmsmith.service.schemas import OPEN_STATES, Job
from gemmsmith.service.store.tables import LayerRow
from gemmsmith.tuner.workload.spec import Spec


@dataclass(frozen=True)
class LayerView:
    spec: Spec  # under the layer's name, which may not be its job's
    count: int | None  # of its calls in one pass, if the file says
    job: Job
    joined: bool

    @classmethod
    def of(cls, row: LayerRow, job: Job) -> "LayerView":
        return cls(Spec.parse(job.workload | {"name": row.name}), row.count, job, row.joined)

    @property
    def calls(self) -> int:
        return self.count or 1

    @property
    def function_id(self) -> str:
        return self.spec.workloads[0].function_id

    def kernels(self, serving: Mapping[str, Result]) -> dict[int, Result]:
        """By M."""
        return {workload.m: serving[workload.id] for workload in self.spec.workloads if workload.id in serving}


@dataclass(frozen=True)
class Total:
    """One pass through those layers that were raced at this many tokens. No time is estimated for the others."""

    tokens: int
    counted: list[tuple[LayerView, Result]]

    @property
    def time_us(self) -> float:
        return sum(layer.calls * (result.time_us or 0) for layer, result in self.counted)

    @property
    def baseline_us(self) -> float:
        return sum(layer.calls * (result.baseline_us or 0) for layer, result in self.counted)

    @property
    def speedup(self) -> float:
        return self.baseline_us / self.time_us

    @property
    def baseline(self) -> str:
        return baseline_of(result for _, result in self.counted)

    @property
    def contended(self) -> bool:
        return any(result.contended for _, result in self.counted)


def countable(layers: Sequence[LayerView]) -> Sequence[LayerView]:
    """Beside layers with counts, one with none has no fair share."""
    return [layer for layer in layers if layer.count] or layers


def totals(layers: Sequence[LayerView], serving: Mapping[str, Result]) -> dict[int, Total]:
    """By rising number of tokens."""
    found: dict[int, Total] = {}
    for layer in countable(layers):
        for m, result in layer.kernels(serving).items():
            if result.speedup:
                found.setdefault(m, Total(m, [])).counted.append((layer, result))
    return dict(sorted(found.items()))


@dataclass(frozen=True)
class Progress:
    jobs: Sequence[Job]  # each once

    @classmethod
    def of(cls, layers: Sequence[LayerView]) -> "Progress":
        return cls(list({layer.job.id: layer.job for layer in layers}.values()))

    @property
    def open(self) -> list[Job]:
        return [job for job in self.jobs if job.state in OPEN_STATES]

    @property
    def workloads(self) -> int:
        return sum(job.progress.workloads for job in self.jobs)

    @property
    def done(self) -> float:
        return sum(map(_done, self.jobs))

    def seconds_left(self, now: datetime) -> float | None:
        """At the pace of these jobs so far, on as many GPUs as run them now. None until there is a pace."""
        started = [(job, job.started_at) for job in self.jobs if job.started_at and job.state in _PACED]
        done = sum(_done(job) for job, _ in started)
        running = sum(job.state == "running" and not job.waiting_for for job in self.jobs)
        if not (done and running):
            return None
        spent = sum(((job.finished_at or now) - began).total_seconds() for job, began in started)
        return spent / done * sum(job.progress.workloads - _done(job) for job in self.open) / running


_PACED = ("running", "succeeded")  # any other has stood still for some of the time since it started


def _done(job: Job) -> float:
    """In values of M."""
    return job.progress.workloads * share_done(job) if job.state in _PACED else job.progress.workloads_done

"""The table of a model's layers, and the time that their GEMMs add up to."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from sqlalchemy.orm import Session

from gemmsmith.service.jobs import queries
from gemmsmith.service.kernels import results
from gemmsmith.service.kernels.inventory import Stored
from gemmsmith.service.models.coverage import LayerCoverage
from gemmsmith.tuner.manifest.span import Span

MAX_CHOICES = 48  # of a number of tokens; a trace can have thousands


@dataclass
class Total:
    """One pass through the layers that were raced at this many tokens. No time is estimated for the others."""

    tokens: int
    time_us: float = 0
    baseline_us: float = 0
    kernels: list[Stored] = field(default_factory=list)
    unserved: bool = False  # some layer needs this M, has no kernel for it, and is not being tuned

    @property
    def speedup(self) -> float | None:
        return self.baseline_us / self.time_us if self.kernels else None

    @property
    def baseline(self) -> str:
        return results.baseline_of(kernel.baseline for kernel in self.kernels)

    @property
    def contended(self) -> bool:
        return any(kernel.contended for kernel in self.kernels)


class LayerAtM(NamedTuple):
    """A row of the table."""

    layer: LayerCoverage
    kernel: Stored | None  # if it was tuned at this M
    share: float | None  # of the total time


ORDERS: dict[str, Callable[[LayerAtM], Any]] = {
    "name": lambda row: row.layer.name,
    "calls": lambda row: row.layer.stored.calls,
    "speedup": lambda row: row.kernel and row.kernel.speedup,
    "time": lambda row: row.kernel and row.kernel.time_us,
    "share": lambda row: row.share,
}


class Times:
    """At `tokens`, or else the fewest that the most layers need. So a revocation never moves the page to another M."""

    def __init__(self, layers: Sequence[LayerCoverage], tokens: int | None) -> None:
        self._layers = layers
        self._has_calls = any(layer.stored.calls for layer in layers)
        self.counted = [layer for layer in layers if self._calls(layer)]
        needed = Counter(m for layer in self.counted for m in layer.stored.job.values_of_m)
        commonest = sorted(needed, key=lambda m: (-needed[m], m))[:MAX_CHOICES]
        self._totals = self._sum()
        self.choices = [self._totals[m] for m in sorted(commonest)]
        self.total = self._totals.get(tokens or commonest[0]) or Total(tokens or 0)

    @property
    def any_raced(self) -> bool:
        return any(total.kernels for total in self._totals.values())

    @property
    def whole(self) -> list[Total]:
        """Those that every counted layer is in, by rising number of tokens."""
        return [total for _, total in sorted(self._totals.items()) if len(total.kernels) == len(self.counted)]

    @cached_property
    def uncounted(self) -> list[str]:
        return [layer.name for layer in self._layers if not self._calls(layer)]

    @cached_property
    def unraced(self) -> list[str]:
        kernels = ((layer, layer.kernels.get(self.total.tokens)) for layer in self.counted)
        return [layer.name for layer, kernel in kernels if not (kernel and kernel.baseline_us)]

    def rows(self, sort: str = "") -> list[LayerAtM]:
        """In the model's order, or by one of ORDERS with "-" for falling. Rows that have no such figure come last."""
        rows = []
        for layer in self._layers:
            kernel, calls = layer.kernels.get(self.total.tokens), self._calls(layer)
            time_us = calls * kernel.time_us if kernel and kernel.time_us and kernel.baseline_us else None
            rows.append(LayerAtM(layer, kernel, time_us / self.total.time_us if time_us else None))
        if not (key := ORDERS.get(sort.removeprefix("-"))):
            return rows
        return sorted(filter(key, rows), key=key, reverse=sort.startswith("-")) + [row for row in rows if not key(row)]

    def _calls(self, layer: LayerCoverage) -> int:
        """Beside layers that say how often they are called, one that does not has no fair share."""
        return layer.stored.calls or int(not self._has_calls)

    def _sum(self) -> dict[int, Total]:
        totals = {m: Total(m) for m in {m for layer in self._layers for m in layer.stored.job.values_of_m}}
        for layer in self._layers:
            calls = self._calls(layer)
            for m in () if layer.tuning else layer.unserved:
                totals[m].unserved = True
            for m, kernel in layer.kernels.items():
                if calls and kernel.time_us and kernel.baseline_us:
                    total = totals[m]
                    total.time_us += calls * kernel.time_us
                    total.baseline_us += calls * kernel.baseline_us
                    total.kernels.append(kernel)
        return totals


def spans_at(session: Session, layers: Sequence[LayerCoverage], gpu: str, m: int) -> dict[str, Span]:
    """By layer, the raced span that holds an M at which it was not tuned."""
    ends = {}
    for layer in layers:
        tuned = sorted(layer.kernels)
        if m not in layer.kernels and (above := bisect_left(tuned, m)) < len(tuned):
            ends[layer.name] = layer.kernels[tuned[max(0, above - 1)]].id, layer.kernels[tuned[above]].id
    raced = queries.spans_between(session, set(ends.values()), gpu)
    return {name: span for name, pair in ends.items() for span in raced.get(pair, ()) if span.min_m <= m <= span.max_m}

"""What a swap did, in words and figures."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from gemmsmith.torch.policy import ALWAYS, Policy, races_of, unsurveyed
from gemmsmith.torch.sites import Site
from gemmsmith.tuner.manifest.span import label_of
from gemmsmith.tuner.runtime.function import Function, calls_of, spans_of

LOST = "cuBLASLt was faster"
_BANDS = (16, 128, 1024)  # where the report's columns of M end, but for the last
_NAMES_SHOWN = 3


@dataclass(frozen=True)
class Outcome:
    """What `swap` did with one layer."""

    layer: str
    swapped: bool
    reason: str

    def __str__(self) -> str:
        return f"{self.layer or 'the model'}: {'swapped' if self.swapped else 'left alone'}: {self.reason}"


@dataclass(frozen=True, repr=False)
class Report:
    """What `tune` did. It prints as a table."""

    covered: float  # the share of the weights that the model multiplies by, from 0 to 1
    outcomes: list[Outcome]
    spans: dict[str, list[dict[str, Any]]]  # of each function in use, by name
    _text: str = field(default="", compare=False)

    def __repr__(self) -> str:
        return self._text


class Placement(NamedTuple):
    layer: Site
    site: Site  # the layer, or the fusion that it is in
    function: Function | None
    reason: str

    @property
    def outcome(self) -> Outcome:
        fused = f"fused as {self.site.label}: " if self.function and self.site is not self.layer else ""
        return Outcome(self.layer.path, self.function is not None, fused + self.reason)


def report_of(placements: Sequence[Placement]) -> Report:
    total = sum(each.layer.weights for each in placements)
    served: dict[Function, dict[Site, None]] = {}
    left: dict[str, list[Site]] = {}
    for layer, site, function, reason in placements:
        if function:
            served.setdefault(function, {})[site] = None
        else:
            left.setdefault(f"{LOST} in every span" if reason.startswith(LOST) else reason, []).append(layer)
    covered = sum(each.layer.weights for each in placements if each.function) / (total or 1)
    lines = [f"gemmsmith covers {_percent(covered)} of the {total:,} weights that the model multiplies by."]
    lines += _table({function: list(sites) for function, sites in served.items()}, total) if served else []
    for reason, layers in left.items():
        share = _percent(sum(each.weights for each in layers) / (total or 1))
        lines.append(f"Left alone, {share}: {len(layers)} × {_names(layers)}: {reason}")
    spans = {function.name: function.spans for function in served}
    return Report(covered, [each.outcome for each in placements], spans, "\n".join(lines))


def races_in_words(function: Function) -> str:
    races: Iterable[tuple[float | None, object]] = ((span.speedup, span.label) for span in spans_of(function))
    if unsurveyed(function):
        manifests = [entry.kernel.manifest for entry in calls_of(function).entries]
        races = ((manifest.speedup, manifest.workload.m) for manifest in manifests)
    words = (f"{'untimed' if speedup is None else f'{speedup:.2f}× cuBLASLt'} at M = {m}" for speedup, m in races)
    return f"{function.name} is {', '.join(words)}"


def left_to_pytorch(function: Function, policy: Policy) -> str:
    if policy == ALWAYS or (unsurveyed(function) and all(map(policy.accepts, races_of(function)))):
        return ""
    which = "where cuBLASLt was faster" if unsurveyed(function) else "that lost or were never raced"
    return f"; PyTorch keeps the values of M {which}"


def _table(served: dict[Function, list[Site]], total: int) -> Iterator[str]:
    spans = [span for function in served for span in spans_of(function)]
    low, high = min((span.min_m for span in spans), default=1), max((span.max_m for span in spans), default=0)
    ends = [low - 1, *(end for end in _BANDS if low <= end < high), high] if spans else []
    bands = [(below + 1, end) for below, end in pairwise(ends)]
    rows = [["layers", "N × K", "weights", *(f"M = {label_of(*band)}" for band in bands)]]
    for function, sites in served.items():
        w, share = sites[0].workload, _percent(sum(site.weights for site in sites) / total)
        speedups = (_speedups(function, sites[0].policy.over(function), *band) for band in bands)
        rows.append([f"{len(sites)} × {_names(sites)}", f"{w.n} × {w.k}", share, *speedups])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    if bands:
        partial = any(cell.endswith("*") for row in rows for cell in row[3:])
        yield "Speedups are over tuned cuBLASLt doing the same fused work." + " * PyTorch keeps some M there." * partial


def _speedups(function: Function, policy: Policy, low: int, high: int) -> str:
    """The least and the greatest among the spans that a band of M touches."""
    races = [race for race in races_of(function) if race.min_m <= high and race.max_m >= low]
    if not (ours := list(filter(policy.accepts, races))):
        return "PyTorch"
    speedups = [] if unsurveyed(function) else sorted(race.speedup for race in ours if race.speedup)
    ends = dict.fromkeys(f"{each:.2f}" for each in speedups[:1] + speedups[-1:])
    return ("–".join(ends) + "×" if ends else "untimed") + "*" * (ours != races)


def _names(sites: Iterable[Site]) -> str:
    names = list(dict.fromkeys(site.label for site in sites))
    return ", ".join(names[:_NAMES_SHOWN] + ["…"] * (len(names) > _NAMES_SHOWN))


def _percent(share: float) -> str:
    """Only all is 100%, and only nothing is 0%."""
    return f"{share:.0%}" if share in (0, 1) else "<0.1%" if share < 0.001 else f"{min(share, 0.999):.1%}"

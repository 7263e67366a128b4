"""What a swap did, in words and figures."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import isinf
from typing import Any, NamedTuple

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.models.formats import MXFP4, MXFP8, NVFP4, PLAIN_TYPES
from gemmsmith.torch.layers.site import Site, StockRace
from gemmsmith.torch.operators.policy import ALWAYS, Policy, Race, archs_without_spans, races_of
from gemmsmith.tuner.manifest.span import label_of
from gemmsmith.tuner.runtime.function import Function, calls_of, spans_of
from gemmsmith.tuner.workload.fields import Workload

LOST = "cuBLASLt was faster"
LOST_TO_STOCK = "the stock module was faster"
_BANDS = (16, 128, 1024)  # where the report's columns of M end, but for the last
_NAMES_SHOWN = 3
_WIDENED = (
    "† cuBLASLt lacks this format, so the rival was its 16-bit GEMM, or our kernel unfused where that was faster."
)


@dataclass(frozen=True)
class Outcome:
    """What `swap` did with one layer."""

    layer: str
    swapped: bool
    reason: str

    def __str__(self) -> str:
        return f"{self.layer or 'the model'}: {'swapped' if self.swapped else 'left alone'}: {self.reason}"


@dataclass(frozen=True)
class Example:
    """What `tune` saw when it ran its `example`."""

    kernel_calls: int
    pytorch_calls: dict[str, int]  # the other calls to swapped layers, by the reason
    idle: list[str]  # the swapped layers that ran no kernel
    distance: float | None  # of its results from those before the swap, unless it returns no tensor
    speedup: float


@dataclass(frozen=True, repr=False)
class Report:
    """What `tune` did. It prints as a table."""

    covered: float  # the share of the weights that the model multiplies by, from 0 to 1
    outcomes: list[Outcome]
    spans: dict[str, list[dict[str, Any]]]  # of each function in use, by name
    example: Example | None = None
    _text: str = field(default="", compare=False)

    def __repr__(self) -> str:
        return self._text


class Placement(NamedTuple):
    layer: Site
    site: Site  # the layer, or the fusion that it is in
    function: Function | None
    reason: str
    refused: Site | None = None  # a fusion of the layer that did not compute what the module does

    @property
    def outcome(self) -> Outcome:
        fused = f"fused as {self.site.label}: " if self.function and self.site is not self.layer else ""
        refused = f"; not fused as {self.refused.label}: {self.refused.obstacle}" if self.refused else ""
        raced = "".join(f"; {words}" for words in _stock_race_in_words(self.site.race))
        return Outcome(self.layer.path, self.function is not None, fused + self.reason + raced + refused)


def report_of(placements: Sequence[Placement], example: Example | None = None) -> Report:
    total = sum(placement.layer.weights for placement in placements)
    served: dict[Function, dict[Site, None]] = {}
    left: dict[str, list[Site]] = {}
    for layer, site, function, reason, _ in placements:
        if function:
            served.setdefault(function, {})[site] = None
        else:
            left.setdefault(f"{LOST} in every span" if reason.startswith(LOST) else reason, []).append(layer)
    covered = sum(placement.layer.weights for placement in placements if placement.function) / (total or 1)
    lines = [f"gemmsmith covers {_percent(covered)} of the {total:,} weights that the model multiplies by."]
    lines += _table({function: list(sites) for function, sites in served.items()}, total) if served else []
    raced: dict[str, list[Site]] = {}
    for site in dict.fromkeys(placement.site for placement in placements):
        for words in _stock_race_in_words(site.race):
            raced.setdefault(words, []).append(site)
    lines += [f"{len(sites)} × {_names(sites)}: {words}" for words, sites in raced.items()]
    for reason, layers in left.items():
        share = _percent(sum(layer.weights for layer in layers) / (total or 1))
        lines.append(f"Left alone, {share}: {len(layers)} × {_names(layers)}: {reason}")
    refused: dict[str | None, list[Site]] = {}
    for fusion in dict.fromkeys(placement.refused for placement in placements if placement.refused):
        refused.setdefault(fusion.obstacle, []).append(fusion)
    lines += [f"Not fused: {len(fusions)} × {_names(fusions)}: {reason}" for reason, fusions in refused.items()]
    lines += _example_in_words(example, placements, total) if example else []
    spans = {function.name: function.spans for function in served}
    return Report(covered, [placement.outcome for placement in placements], spans, example, "\n".join(lines))


def races_in_words(function: Function) -> str:
    races: Iterable[tuple[float | None, object]] = ((span.speedup, span.label) for span in spans_of(function))
    if archs_without_spans(function):
        manifests = [entry.kernel.manifest for entry in calls_of(function).entries]
        races = ((manifest.speedup, manifest.workload.m) for manifest in manifests)
    rival = "16-bit cuBLASLt" if calls_of(function).workload.widens_b else "cuBLASLt"
    words = (f"{'untimed' if speedup is None else f'{speedup:.2f}× {rival}'} at M = {m}" for speedup, m in races)
    return f"{function.name} is {', '.join(words)}"


def left_to_pytorch(function: Function, policy: Policy) -> str:
    if policy == ALWAYS or (archs_without_spans(function) and all(map(policy.accepts, races_of(function)))):
        return ""
    which = "where cuBLASLt was faster" if archs_without_spans(function) else "that lost or were never raced"
    return f"; PyTorch keeps the values of M {which}"


def _stock_race_in_words(race: StockRace) -> Iterator[str]:
    if figures := ", ".join(_stock_figures(race.speedups)):
        yield f"raced against the stock module: {figures}"
    if race.obstacle:
        yield f"not raced {'at a larger M' if figures else 'against the stock module'}, because {race.obstacle}"


def _stock_figures(speedups: Mapping[Race, float]) -> Iterator[str]:
    """Neighbouring spans whose races ended alike are given together."""

    def ending(span: Race) -> tuple[bool, bool]:
        return speedups[span] < 1, isinf(speedups[span])

    runs: list[list[Race]] = []
    for span in speedups:
        if runs and runs[-1][-1].max_m + 1 == span.min_m and ending(runs[-1][-1]) == ending(span):
            runs[-1].append(span)
        else:
            runs.append([span])
    for run in runs:
        figure = "it ran out of memory" if isinf(speedups[run[0]]) else _extremes(speedups[span] for span in run)
        yield f"{figure} at M = {label_of(run[0].min_m, run[-1].max_m)}"


def _example_in_words(example: Example, placements: Sequence[Placement], total: int) -> Iterator[str]:
    moved = "it returns no tensor" if example.distance is None else f"its results moved by {example.distance:.2g}"
    yield f"The example runs {example.speedup:.2f}× as fast as before, and {moved}."
    calls = example.kernel_calls + sum(example.pytorch_calls.values())
    yield f"Kernels made {example.kernel_calls:,} of its {calls:,} calls to swapped layers."
    yield from (f"PyTorch made {count:,}, because {reason}." for reason, count in example.pytorch_calls.items())
    if idle := [placement.layer for placement in placements if placement.layer.path in example.idle]:
        share = _percent(sum(layer.weights for layer in idle) / total)
        yield f"Ran no kernel, {share}: {len(idle)} × {_names(idle)}"


def _table(served: dict[Function, list[Site]], total: int) -> Iterator[str]:
    spans = [span for function in served for span in spans_of(function)]
    low, high = min((span.min_m for span in spans), default=1), max((span.max_m for span in spans), default=0)
    ends = [low - 1, *(end for end in _BANDS if low <= end < high), high] if spans else []
    bands = [(below + 1, end) for below, end in pairwise(ends)]
    rows = [["layers", "N × K", "format", "weights", *(f"M = {label_of(*band)}" for band in bands)]]
    for function, sites in served.items():
        w, share = sites[0].workload, _percent(sum(site.weights for site in sites) / total)
        policy = sites[0].policy.over(function, sites[0].race.overruled)
        speedups = (_speedups(function, policy, *band) for band in bands)
        rows.append([f"{len(sites)} × {_names(sites)}", f"{w.n} × {w.k}", _format(w), share, *speedups])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    if bands:
        partial = any(cell.endswith("*") for row in rows for cell in row[4:])
        yield "Speedups are over tuned cuBLASLt doing the same fused work." + " * PyTorch keeps some M there." * partial
    if any(sites[0].workload.widens_b for sites in served.values()):
        yield _WIDENED


def _format(w: Workload) -> str:
    """Of the weights, with a mark if their rival has 16 bits."""
    if w.b_dtype in PLAIN_TYPES:
        return w.b_dtype
    if w.b_dtype == "e2m1":
        name = (MXFP4 if w.group_size == MXFP4.group_size else NVFP4).title
    elif w.scale_dtype:
        name = MXFP8.title
    else:
        kind = f"{'INT' if DTYPES[w.b_dtype].integer else 'FP'}{DTYPES[w.b_dtype].bits}"
        name = f"{kind} in groups of {w.group_size}" if w.group_size else f"{kind} by {w.scale}"
    return name + " times FP8" * w.w4a8 + "†" * w.widens_b


def _speedups(function: Function, policy: Policy, low: int, high: int) -> str:
    """The least and the greatest among the spans that a band of M touches."""
    races = [race for race in races_of(function) if race.min_m <= high and race.max_m >= low]
    if not (ours := list(filter(policy.accepts, races))):
        return "not raced" if policy == ALWAYS else "PyTorch"
    speedups = [] if archs_without_spans(function) else [race.speedup for race in ours if race.speedup]
    return (_extremes(speedups) if speedups else "untimed") + "*" * (ours != races)


def _extremes(speedups: Iterable[float]) -> str:
    rising = sorted(speedups)
    return "–".join(dict.fromkeys(f"{speedup:.2f}" for speedup in (rising[0], rising[-1]))) + "×"


def _names(sites: Iterable[Site]) -> str:
    names = list(dict.fromkeys(site.label for site in sites))
    return ", ".join(names[:_NAMES_SHOWN] + ["…"] * (len(names) > _NAMES_SHOWN))


def _percent(share: float) -> str:
    """Only all is 100%, and only nothing is 0%."""
    return f"{share:.0%}" if share in (0, 1) else "<0.1%" if share < 0.001 else f"{min(share, 0.999):.1%}"

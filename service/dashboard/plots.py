"""Charts of finished kernels."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from gemmsmith.service.dashboard import figures
from gemmsmith.service.dashboard.charts import Axis, Chart, Point, Series
from gemmsmith.service.dashboard.layers import Total
from gemmsmith.service.kernels.results import Result, baseline_of
from gemmsmith.tuner.manifest.span import Span
from gemmsmith.tuner.workload.roofline import peaks

TERA = 1e12


def function_against_m(results: Collection[Result], spans: Sequence[Span]) -> Chart | None:
    """No line joins the tuned values of M: only a span says anything of what lies between them."""
    if not (points := [_point(result, result.workload.m, result.speedup) for result in results if result.speedup]):
        return None
    bars: dict[bool, list[Point]] = {False: [], True: []}
    for span in spans:
        if span.speedup:
            note = f"M = {span.label}\nat worst {figures.ratio(span.speedup)}"
            bars[span.lost] += [Point(m, span.speedup, note) for m in (span.min_m, span.max_m)]
    return _speedups(
        "M (rows)",
        "tuned M",
        points,
        baseline_of(result.baseline for result in results),
        Series(label="worst in a span", style="bars", tone="win", points=bars[False]),
        Series(label="worst in a span that lost", style="bars", tone="loss", points=bars[True]),
    )


def model_against_tokens(totals: Sequence[Total], label: str) -> Chart | None:
    if len(totals) < 2:
        return None
    points = []
    for total in totals:
        times = f"{figures.long_time(total.time_us)}, {figures.ratio(total.speedup)}" + ", contended" * total.contended
        points.append(Point(total.tokens, total.speedup or 1, f"{figures.counted(total.tokens, 'token')}\n{times}"))
    return _speedups("Tokens", label, points, baseline_of(total.baseline for total in totals))


def _speedups(across: str, label: str, points: Sequence[Point], baseline: str, *others: Series) -> Chart:
    wins, losses = [point for point in points if point.y >= 1], [point for point in points if point.y < 1]
    return Chart(
        summary=f"Speedup against {across}: {baseline} is faster at {len(losses)} of {len(points)} points.",
        x=Axis(label=across, log=2),
        y=Axis(label="Speedup (×)"),
        series=[
            Series(label=label, style="points", tone="win", points=wins),
            Series(label=f"{baseline} is faster", style="points", tone="loss", points=losses),
            *others,
            Series(label=baseline, style="rule", tone="muted", points=[Point(points[0].x, 1)]),
        ],
    )


def rooflines(results: Sequence[Result]) -> dict[str, Chart]:
    """One for each model of GPU."""
    gpus = sorted({result.gpu for result in results if result.gpu})
    return {gpu: chart for gpu in gpus if (chart := _roofline([result for result in results if result.gpu == gpu]))}


def _roofline(results: Sequence[Result]) -> Chart | None:
    """Operations are counted as if dense, and bytes as if each crossed the memory bus once."""
    wins: list[Point] = []
    losses: list[Point] = []
    roofs: defaultdict[tuple[float, float], set[str]] = defaultdict(set)
    for result in results:
        if result.gpu and result.time_us and (operations := result.workload.operations):
            point = _point(result, operations / result.bytes_moved, operations / result.time_us * 1e6 / TERA)
            (losses if result.speedup and result.speedup < 1 else wins).append(point)
            if peak := peaks(result.gpu, result.workload):
                roofs[peak].add(result.workload.a_dtype + (" 2:4" if result.workload.sparse != "none" else ""))
    if not (intensities := [point.x for point in wins + losses]):
        return None
    series = [
        Series(label="kernel", style="points", tone="win", points=wins),
        Series(label="kernel slower than its baseline", style="points", tone="loss", points=losses),
    ]
    for (rate, bandwidth), types in sorted(roofs.items()):
        ridge = rate / bandwidth
        corners = (min(*intensities, ridge) / 2, ridge, max(*intensities, ridge) * 2)
        label = f"{', '.join(sorted(types))} peak"
        roof = [Point(x, min(rate, x * bandwidth) / TERA) for x in corners]
        series.append(Series(label=label, style="line", tone="muted", points=roof))
    return Chart(
        summary=f"A roofline of {figures.counted(len(intensities), 'kernel')}.",
        x=Axis(label="Arithmetic intensity (FLOP/byte)", log=10),
        y=Axis(label="Throughput (TFLOP/s)", log=10),
        series=series,
    )


def _point(result: Result, x: float, y: float) -> Point:
    times = f"{figures.microseconds(result.time_us)}, {figures.ratio(result.speedup)}"
    times += ", contended" * result.contended
    return Point(x, y, f"{result.name}\n{figures.shape(result.workload)}\n{times}", result.url)

"""Charts of finished kernels."""

from collections import defaultdict
from collections.abc import Sequence

from gemmsmith.service.dashboard import figures
from gemmsmith.service.dashboard.charts import Axis, Chart, Point, Series
from gemmsmith.service.dashboard.results import Result
from gemmsmith.tuner.workload.roofline import peaks

TERA = 1e12


def speedup_against_m(results: Sequence[Result]) -> Chart | None:
    """Takes the results of one function."""
    by_gpu: defaultdict[str, list[Point]] = defaultdict(list)
    for each in sorted(results, key=lambda each: each.workload.m):
        if each.gpu and each.speedup:
            by_gpu[each.gpu].append(_point(each, each.workload.m, each.speedup))
    if not by_gpu:
        return None
    baseline = " or ".join(sorted({each.baseline for each in results if each.baseline}))
    points = [point for line in by_gpu.values() for point in line]
    losses = [point for point in points if point.y < 1]
    return Chart(
        summary=f"Speedup against M. {baseline} is faster at {len(losses)} of {len(points)} points.",
        x=Axis(label="M (rows)", log=2),
        y=Axis(label="Speedup (×)"),
        series=[
            *(Series(label=gpu, style="joined", points=line) for gpu, line in by_gpu.items()),
            Series(label=f"{baseline} is faster", style="points", tone="loss", points=losses),
            Series(label=baseline, style="rule", tone="muted", points=[Point(points[0].x, 1)]),
        ],
    )


def roofline(results: Sequence[Result]) -> Chart | None:
    """Operations are counted as if dense, and bytes as if each crossed the memory bus once."""
    wins: list[Point] = []
    losses: list[Point] = []
    roofs: defaultdict[tuple[str, float, float], set[str]] = defaultdict(set)
    for each in results:
        if each.gpu and each.time_us and (operations := each.workload.operations):
            point = _point(each, operations / each.bytes_moved, operations / each.time_us * 1e6 / TERA)
            (losses if each.speedup and each.speedup < 1 else wins).append(point)
            if peak := peaks(each.gpu, each.workload):
                roofs[each.gpu, *peak].add(each.workload.a_dtype + (" 2:4" if each.workload.sparse != "none" else ""))
    if not (intensities := [point.x for point in wins + losses]):
        return None
    several_gpus = len({gpu for gpu, *_ in roofs}) > 1
    series = [
        Series(label="kernel", style="points", tone="win", points=wins),
        Series(label="kernel slower than cuBLASLt", style="points", tone="loss", points=losses),
    ]
    for (gpu, rate, bandwidth), types in sorted(roofs.items()):
        ridge = rate / bandwidth
        corners = (min(*intensities, ridge) / 2, ridge, max(*intensities, ridge) * 2)
        label = f"{gpu if several_gpus else ''} {', '.join(sorted(types))} peak".strip()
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
    return Point(x, y, f"{result.name}\n{figures.shape(result.workload)}\n{times}", result.url)

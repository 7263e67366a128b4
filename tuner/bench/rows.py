"""A stored kernel's figures from two fresh races: back to back, and with a small kernel between launches."""

from collections.abc import Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.workload.roofline import floor_us

if TYPE_CHECKING:
    from gemmsmith.tuner.search.tuning import Tuner


class Row(BaseModel):
    name: str
    m: int
    n: int
    k: int
    gpu: str
    kernel_id: str
    schedule: str
    time_us: float
    baseline: str | None
    baseline_us: float | None
    speedup: float | None
    spaced_time_us: float
    spaced_speedup: float | None
    tflops: float
    roofline_share: float | None
    peers_us: dict[str, float]
    tuning_seconds: float | None
    contended: bool


def measure(tuner: "Tuner", name: str, kernel: Kernel, *, peers: bool, rival: Path | None = None) -> Row:
    manifest, w = kernel.manifest, kernel.manifest.workload
    rivals = partial(_peers, kernel=kernel, rival=rival) if peers and find_spec("torch") else None
    plain, spaced = (
        tuner.race(w, [kernel], baseline=True, peers=rivals),
        tuner.race(w, [kernel], baseline=True, spacing="always"),
    )
    time, floor = plain.times_us[0], floor_us(tuner.gpu.name, w)
    return Row(
        name=name,
        m=w.m,
        n=w.n,
        k=w.k,
        gpu=tuner.gpu.name,
        kernel_id=manifest.id,
        schedule=manifest.schedule.describe(),
        time_us=time,
        baseline=plain.baseline,
        baseline_us=plain.baseline_us,
        speedup=plain.baseline_us and plain.baseline_us / time,
        spaced_time_us=spaced.times_us[0],
        spaced_speedup=spaced.baseline_us and spaced.baseline_us / spaced.times_us[0],
        tflops=w.operations / time / 1e6,
        roofline_share=floor and floor / time,
        peers_us=plain.peers_us,
        tuning_seconds=manifest.measurement.tuning_seconds if manifest.measurement else None,
        contended=plain.contended or spaced.contended,
    )


def _peers(*arguments: Any, **options: Any) -> Mapping[str, Any]:
    """Only the process that holds the GPU pays for importing PyTorch."""
    from gemmsmith.tuner.bench.peers import peer_replays

    return peer_replays(*arguments, **options)


def summary(rows: Sequence[Row]) -> str:
    speedups = [row.speedup for row in rows if row.speedup]
    if not speedups:
        return "cuBLASLt has none of these GEMMs"
    losses = sum(speedup < 1 for speedup in speedups)
    spaced = geometric_mean(row.spaced_speedup for row in rows if row.spaced_speedup)
    return (
        f"{geometric_mean(speedups):.3f}× tuned cuBLASLt in geometric mean ({spaced:.3f}× with a kernel between); "
        f"the worst row is {min(speedups):.3f}×, and cuBLASLt is faster on {losses} of {len(speedups)}"
    )

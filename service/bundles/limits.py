"""What a bundle cannot hold, which a client asks before it tunes."""

from collections.abc import Sequence

from gemmsmith.service.bundles.schemas import MAX_KERNELS
from gemmsmith.tuner.bundle.names import symbols
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.spec import Spec


def check_bundle(specs: Sequence[Spec], archs: int, prefix: str) -> None:
    """Refuses now what the server would refuse after all the tuning."""
    symbols(prefix, [spec.name for spec in specs])
    if (count := sum(len(spec.workloads) for spec in specs) * max(1, archs)) > MAX_KERNELS:
        raise InvalidInput("workloads", f"need {count} kernels, and the limit for one bundle is {MAX_KERNELS}")

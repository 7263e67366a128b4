"""The kernels that a known fault can affect, and that no certification has cleared.

Release c927545f0364 made f64 kernels whose sums go wrong once blocks share a multiprocessor: those whose warp tile is
one `mma` fragment. Its certification never filled the GPU, so it passed them.
"""

from gemmsmith.intrins.catalogue import MULTIPLY
from gemmsmith.tuner.manifest.format import Manifest

FAULT = "is an f64 kernel of release c927545f0364, whose sums can be wrong on a full GPU"

_FIRST_GENERATOR = "6f00ac2d5ffb2743"
_CAUGHT_BY = 2  # the first certification that fills the GPU


def predates_fix(generator: str, certification: int | None) -> bool:
    """Whether `is_suspect` could hold, for a caller that has yet to parse the manifest. A draft has passed None."""
    return certification < _CAUGHT_BY if certification else generator == _FIRST_GENERATOR


def is_suspect(manifest: Manifest) -> bool:
    schedule, measurement = manifest.schedule, manifest.measurement
    if manifest.workload.a_dtype != "f64" or schedule.family != "mma":
        return False
    rows, columns, _ = MULTIPLY[schedule.intrinsic].shape
    one_fragment = schedule.warp_m * schedule.warp_n == rows * columns
    passed = measurement.certification if measurement else None
    return one_fragment and predates_fix(manifest.provenance.generator, passed)

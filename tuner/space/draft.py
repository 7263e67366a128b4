"""A kernel with no search."""

from collections.abc import Sequence

from gemmsmith.intrins.arch import Arch
from gemmsmith.tuner.codegen.build import build
from gemmsmith.tuner.codegen.target import Target
from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.space.legal import build_space
from gemmsmith.tuner.workload.fields import Workload


def draft(workload: Workload, arch: Arch, intrinsics: Sequence[str] = ()) -> Kernel:
    """The cost model's best guess, compiled. It has never run."""
    return build(workload, arch, next(iter(build_space(workload, Target.typical(arch), intrinsics))))

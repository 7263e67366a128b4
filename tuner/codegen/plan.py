"""What follows from a workload and a schedule: each of its GEMMs, fitted to a skeleton."""

from gemmsmith.intrins.arch import Arch
from gemmsmith.intrins.catalogue import MULTIPLY
from gemmsmith.intrins.intrinsic import Multiply
from gemmsmith.tuner.codegen.skeleton import Skeleton
from gemmsmith.tuner.codegen.warp import Warp
from gemmsmith.tuner.codegen.warpgroup import Warpgroup
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.workload.fields import Workload

SKELETONS: tuple[type[Skeleton], ...] = (Warp, Warpgroup)


def skeleton_for(multiply: Multiply) -> type[Skeleton]:
    return next(each for each in SKELETONS if each.runs(multiply))


class Plan:
    def __init__(self, workload: Workload, arch: Arch, schedule: Schedule) -> None:
        self.workload, self.arch, self.schedule = workload, arch, schedule
        self.multiply = MULTIPLY[schedule.intrinsic]
        self.gemms = (skeleton_for(self.multiply)(workload, arch, schedule),)
        self.main = self.gemms[0]

    @property
    def intrinsics(self) -> set[str]:
        return {intrinsic.name for gemm in self.gemms for intrinsic in gemm.intrinsics.values()}

    def fault(self) -> str | None:
        """Why this plan makes no kernel, if it does not."""
        return next(filter(None, (gemm.fault() for gemm in self.gemms)), None)

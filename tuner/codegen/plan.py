"""What follows from a workload and a schedule: each of its GEMMs, fitted to a kernel template."""

from dataclasses import replace

from gemmsmith.intrins.arch import Arch
from gemmsmith.intrins.catalogue import MULTIPLY
from gemmsmith.intrins.intrinsic import Multiply
from gemmsmith.tuner.codegen.preparing import Preparing, preparing_of
from gemmsmith.tuner.codegen.template import KernelTemplate, Role
from gemmsmith.tuner.codegen.warp import Warp
from gemmsmith.tuner.codegen.warp_tma import WarpTma
from gemmsmith.tuner.codegen.warpgroup import Warpgroup
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.packing import packed_bytes

KERNEL_TEMPLATES: tuple[type[KernelTemplate], ...] = (Warp, WarpTma, Warpgroup)
EXPERTS_FOR_A_PAIR = 8  # or more, and so few pairs share an expert that sorting costs more than it saves
SHORT_LAYER_BYTES = 32 << 20  # of one token's second matrices. Past it, fetching a little early gains nothing


def templates_for(multiply: Multiply) -> list[type[KernelTemplate]]:
    return [template for template in KERNEL_TEMPLATES if template.runs(multiply)]


def template_for(multiply: Multiply) -> type[KernelTemplate]:
    """The one that serves every workload that the instruction can."""
    return templates_for(multiply)[0]


class Plan:
    def __init__(self, workload: Workload, arch: Arch, schedule: Schedule) -> None:
        self.workload, self.arch, self.schedule = workload, arch, schedule
        self.multiply = MULTIPLY[schedule.intrinsic]
        template = WarpTma if schedule.tma_producer else template_for(self.multiply)
        if workload.top_k:
            parts = zip(workload.gemms, _roles(workload, workload.top_k), strict=True)
            inner = replace(schedule, d_offset_factor=128 // workload.operand("d").bits)  # both write to workspace
            self.gemms = [template(gemm, arch, template.adapted(inner, gemm, role), role) for gemm, role in parts]
        else:
            self.gemms = [template(workload.gemms[0], arch, schedule, Role(quantised_a=workload.a_from != "none"))]
        self.main = self.gemms[0]

    @property
    def preparings(self) -> list[Preparing | None]:
        """For each GEMM."""
        first, *second = map(preparing_of, self.workload.parts, self.workload.gemms)
        return [first, None] if self.main.quantises_output else [first, *second]

    @property
    def intrinsics(self) -> set[str]:
        return {intrinsic.name for gemm in self.gemms for intrinsic in gemm.intrinsics.values()}

    def fault(self) -> str | None:
        """Why this plan makes no kernel, if it does not."""
        return next(filter(None, (gemm.fault() for gemm in self.gemms)), None)


def _roles(w: Workload, top_k: int) -> tuple[Role, Role]:
    """Unsorted, each pair takes a line of the table of groups, so there can be no more pairs than that."""
    few_tokens = max(1, w.groups // (EXPERTS_FOR_A_PAIR * top_k)) if top_k <= w.groups else 0
    down = w.down.operand("b")
    size = packed_bytes(w.down) or down.total_bytes // w.groups
    aligned = size % 16 == 0 and (w.packed_operand or down.promised_bytes % 16 == 0)
    fetched = size if aligned and size * top_k <= SHORT_LAYER_BYTES else 0
    up, second = (Role(top_k, few_tokens, quantised_a=part.a_from != "none") for part in w.parts)
    return up._replace(gathers=True, down_bytes=fetched), second

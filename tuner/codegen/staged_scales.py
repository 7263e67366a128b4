"""How the warpgroup kernel holds block scales in shared memory, as `kernels/staged_scales.cuh` describes."""

from gemmsmith.tuner.codegen.constants import Constants
from gemmsmith.tuner.codegen.matrix import MatrixFormulas
from gemmsmith.tuner.codegen.template import KernelTemplate
from gemmsmith.tuner.codegen.tma import tensor_map
from gemmsmith.tuner.manifest.format import TensorMap
from gemmsmith.tuner.workload.fields import SCALE_BLOCK, SCALE_WINDOW
from gemmsmith.tuner.workload.operand import ceil_div, round_up

BOX_ALIGNMENT = 128  # of what TMA writes to shared memory, in bytes


class StagedScales:
    """Without block scales, it takes no threads, registers or memory."""

    def __init__(self, gemm: KernelTemplate) -> None:
        self._gemm, self._used = gemm, gemm.workload.scale == "block"
        self._rows = gemm.a.block if self._used and gemm.workload.scales_a else 0

    @property
    def by_tma(self) -> bool:
        """Whether TMA brings A's. It needs rows that are aligned to 16 bytes, and cannot gather or transpose them."""
        gemm = self._gemm
        return self._rows > 0 and not (gemm.schedule.swap or gemm.role.gathers) and gemm.scale_pitch % SCALE_WINDOW == 0

    @property
    def copiers(self) -> int:
        """Threads: the group that gathers A, or else one or three warps beside TMA's."""
        if not self._used:
            return 0
        return 128 if self._gemm.role.gathers else 96 if self._rows >= 128 and not self.by_tma else 32

    @property
    def early(self) -> bool:
        """Swapped, a thread needs a scale for every other sum, so a wide tile reads them only as it adds."""
        return not self._gemm.schedule.swap or self._gemm.sum_registers <= 64

    @property
    def registers(self) -> int:
        """That hold the products of A's and B's scales, for a batch of instructions."""
        if self._gemm.schedule.swap:
            return self._rows // 4 if self.early else 0
        return self._segments

    def shared_bytes(self, stages: int) -> int:
        return self._windows(stages) * self._window_bytes if self._used else 0

    def constants(self, offset: int) -> Constants:
        return {
            "OFFSET": offset,
            "WINDOWS": self._windows(self._gemm.schedule.stages) if self._used else 1,
            "WINDOW_BYTES": self._window_bytes,
            "COPIERS": self.copiers,
            "BY_TMA": self.by_tma,
            "EARLY": self.early,
        }

    def tensor_map(self, scales: MatrixFormulas) -> TensorMap | None:
        return tensor_map(scales, self._gemm.a_scales, 32, 4 * SCALE_WINDOW, self._rows) if self.by_tma else None

    @property
    def _segments(self) -> int:
        return self._gemm.b.block // self._gemm.scale_segment if self._used else 0

    @property
    def _window_bytes(self) -> int:
        return round_up(4 * SCALE_WINDOW * (self._rows + self._segments), BOX_ALIGNMENT)

    def _windows(self, stages: int) -> int:
        """One to fill, and all that the ring's steps may still be reading. A tile leaves part of its windows unused."""
        s, steps = self._gemm.schedule, self._gemm.steps
        steps_in_one = max(1, SCALE_WINDOW * SCALE_BLOCK // s.block_k)
        unused = 2 * (steps_in_one - 1) if s.slices_k > 1 else -steps % steps_in_one
        tiles = ceil_div(stages, max(1, steps // s.slices_k)) if s.blocks else 0
        return 1 + min(stages, ceil_div(stages + tiles * unused, steps_in_one))

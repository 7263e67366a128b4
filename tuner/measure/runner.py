"""The `BenchmarkRunner` for a real GPU. It verifies, times and races kernels."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from typing import Any

import cupy
import pynvml

from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.measure.baseline import Baseline, tune_baseline
from gemmsmith.tuner.measure.case import Case, settings_for
from gemmsmith.tuner.measure.certification import certify, standard_for
from gemmsmith.tuner.measure.contention import Watch
from gemmsmith.tuner.measure.harness import Buffer, Harness
from gemmsmith.tuner.measure.input_cache import InputCache
from gemmsmith.tuner.measure.module_cache import MODULE_BYTES, MOST_MODULES, ModuleCache
from gemmsmith.tuner.measure.pace import affordable
from gemmsmith.tuner.measure.timing import (
    MOST_LAUNCHES,
    Arguments,
    Replay,
    Rotation,
    capture,
    copies_of,
    launch_counts,
    race,
)
from gemmsmith.tuner.measure.trial import Peers, Race, Spacing, Verdict
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.runtime.launcher import Launcher
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.roofline import other_matrices_bytes
from gemmsmith.tuner.workload.routing import DESCRIPTION

BATCH_ROUNDS = 5
SLOW = 1.25  # times the fastest of a batch: not worth timing well


class _Prepared:
    """What is kept for one workload, each part made when first needed."""

    def __init__(self, harness: Harness, workload: Workload, inputs: InputCache) -> None:
        self._harness, self.workload, self._inputs = harness, workload, inputs
        self.search_launches, self.race_launches = launch_counts(workload)
        self._rotation: Rotation | None = None
        self._baselines: list[Baseline | None] = []

    @property
    def bytes_needed(self) -> int:
        """Two cases with their products in double, the factors in double for a moment, two rotations, and kernels."""
        w = self.workload
        sizes = [operand.total_bytes for gemm in w.gemms for operand in gemm.operands.values()]
        sizes += [other_matrices_bytes(w)]
        rotations = 1 if w.groups > 1 else 2
        doubles = sum(g.batch * (2 * g.m * g.b_columns + g.m * g.k + g.k * g.b_columns) for g in w.gemms)
        across = w.epilogue_graph.across_columns
        doubles += 4 * w.gemms[0].m * w.batch * sum(w.n // node.columns_of_a_result(w.n) for node in across)
        operands = sum(size * (3 + rotations * copies_of(w, size, self.race_launches)) for size in sizes)
        return 8 * doubles + operands + MOST_MODULES * MODULE_BYTES

    @cached_property
    def cases(self) -> list[Case]:
        return [Case(self._harness, self.workload, setting, self._inputs) for setting in settings_for(self.workload)]

    def check(self, launcher: Launcher) -> Verdict:
        return Verdict(next(filter(None, (case.fault(launcher) for case in self.cases)), None))

    def rotation(self, packer: Launcher) -> Rotation:
        if not self._rotation:
            self._rotation = Rotation(self._harness, self.workload, self.race_launches, packer, self._inputs)
        return self._rotation

    def baseline(self, kernel: Kernel, launcher: Launcher, plain: Kernel | None) -> Baseline | None:
        if not self._baselines:
            self._baselines.append(tune_baseline(self._harness, self.workload, self.rotation(launcher), kernel, plain))
        return self._baselines[0]


class CudaRunner:
    def __init__(self, index: int) -> None:
        self.harness = Harness(index)
        pynvml.nvmlInit()
        try:
            self._nvml = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{self.harness.gpu.uuid}")
        except pynvml.NVMLError:  # under MIG, the driver gives the instance's UUID, which NVML spells otherwise
            self._nvml = pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{self.harness.gpu.uuid}")
        self._modules, self._inputs = ModuleCache(self.harness), InputCache(self.harness)
        self._function_id = ""  # whose inputs are cached
        self._prepared: _Prepared

    def driver(self) -> str:
        return f"{pynvml.nvmlSystemGetDriverVersion()} ({driver.cuda_version()})"

    def anticipate(self, workload: Workload) -> None:
        for part in workload.parts:
            self.harness.anticipate(part.epilogue_graph)

    def prepare(self, workload: Workload) -> None:
        self._prepared = _Prepared(self.harness, workload, self._inputs)
        needed = self._prepared.bytes_needed
        if workload.function_id != self._function_id or needed > self.harness.free_bytes():
            self._inputs.clear()
        self._function_id = workload.function_id
        pool = cupy.get_default_memory_pool()
        if pool.free_bytes() > cupy.cuda.Device().mem_info[0]:  # the blocks of smaller workloads pile up there
            pool.free_all_blocks()
        if needed > (free := self.harness.free_bytes()):
            sizes = f"{needed / 2**30:.1f} GiB, but {self.harness.gpu.name} has {free / 2**30:.1f} GiB free"
            raise GemmsmithError(f"verifying and timing this workload takes {sizes}; tune a smaller M or batch")

    def release(self) -> None:
        del self._prepared
        self._inputs.clear()
        self._modules.clear()
        cupy.get_default_memory_pool().free_all_blocks()

    def time_batch(self, kernels: Sequence[Kernel], unchecked: Collection[int]) -> list[Verdict]:
        launchers = dict(enumerate(self._modules.launchers(kernels)))
        faults = {index: self._judged(partial(_Prepared.check, launcher=launchers[index])).fault for index in unchecked}
        prepared = self._prepared
        replays = {
            index: self._replay(launcher, prepared.search_launches, "alternately")
            for index, launcher in launchers.items()
            if not faults.get(index)
        }
        times = race(self.harness, replays, 1)
        if close := {index: replays[index] for index in times if times[index] <= SLOW * min(times.values())}:
            times |= race(self.harness, close, affordable(BATCH_ROUNDS, prepared.workload), levelled=True)
        times = self._unspaced(times, prepared.search_launches)
        return [Verdict(faults.get(index), time_us=times.get(index)) for index in launchers]

    def certify(self, kernel: Kernel) -> Verdict:
        standard = [standard_for(kernel.manifest)] if kernel.manifest.workload.batch_invariant else []
        launcher, *standard_launcher = self._modules.launchers([kernel, *standard])
        return self._judged(lambda prepared: certify(self.harness, launcher, prepared.cases, *standard_launcher))

    def race(
        self,
        kernels: Sequence[Kernel],
        rounds: int,
        *,
        baseline: bool = False,
        spacing: Spacing = "never",
        peers: Peers | None = None,
        plain: Kernel | None = None,
        patient: bool = False,
        watched: bool = True,
    ) -> Race:
        prepared, launchers = self._prepared, self._modules.launchers(kernels)
        replays: dict[int | str, Replay] = {
            index: self._replay(launcher, prepared.race_launches, spacing) for index, launcher in enumerate(launchers)
        }
        rival = prepared.baseline(kernels[0], launchers[0], plain) if baseline else None
        if rival:
            replays[rival.name] = rival.replay(self.harness, spacing=spacing)
        if peers:
            replays.update(peers(self.harness, prepared.workload, prepared.race_launches).items())
        watch = Watch(self._nvml) if watched else None
        times = race(self.harness, replays, rounds, levelled=not baseline)
        if spacing == "alternately":
            times = self._unspaced(times, prepared.race_launches)
        return Race(
            times_us=tuple(times.pop(index) for index in range(len(kernels))),
            baseline_us=times.pop(rival.name) if rival else None,
            baseline=rival.name if rival else None,
            peers_us=times,
            routing=DESCRIPTION if prepared.workload.groups > 1 else None,
            contended=bool(watch and watch.contended(patient=patient)),
        )

    def _judged(self, judge: Callable[[_Prepared], Verdict]) -> Verdict:
        """A wrong kernel is revoked, so none may be blamed for inputs that an earlier one has overwritten."""
        verdict = judge(self._prepared)
        if verdict.fault and self._inputs.damaged():
            self._inputs.clear()
            self.prepare(self._prepared.workload)
            return judge(self._prepared)
        return verdict

    def _unspaced(self, times: dict[Any, float], launches: int) -> dict[Any, float]:
        """Without the small kernels' own time, so that a search's times can be set beside a baseline's."""
        share = launches // 2 / launches * self._small_kernel_us
        return {key: max(time - share, time / 2) for key, time in times.items()}

    @cached_property
    def _small_kernel_us(self) -> float:
        replay = capture(self.harness, lambda _: self.harness.small_kernel(), [{}] * MOST_LAUNCHES)
        return race(self.harness, {0: replay}, BATCH_ROUNDS)[0]

    def _replay(self, launcher: Launcher, count: int, spacing: Spacing) -> Replay:
        harness, m = self.harness, self._prepared.workload.m
        workspace = Buffer(harness, launcher.manifest.workspace_bytes(m))

        def call(arguments: Arguments) -> None:
            launcher.run(m, arguments | {"workspace": workspace.address}, harness.stream)

        return capture(harness, call, self._prepared.rotation(launcher).sets[:count], spacing=spacing, keeps=workspace)

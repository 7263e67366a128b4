"""The real Rig: verifies, times and races kernels on one GPU."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property

import cupy
import pynvml

from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.measure.baseline import Baseline, tune_baseline
from gemmsmith.tuner.measure.case import Case, settings_for
from gemmsmith.tuner.measure.certification import certify
from gemmsmith.tuner.measure.contention import Watch
from gemmsmith.tuner.measure.harness import Buffer, Harness
from gemmsmith.tuner.measure.timing import Arguments, Replay, Rotation, capture, copies_of, launch_counts, race
from gemmsmith.tuner.measure.trial import Peers, Race, Verdict
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.runtime.launcher import Launcher
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.routing import DESCRIPTION


class _Prepared:
    """What is kept for one workload, each part made when first needed."""

    def __init__(self, harness: Harness, workload: Workload) -> None:
        self._harness, self.workload = harness, workload
        self.search_launches, self.race_launches = launch_counts(workload)
        self._rotation: Rotation | None = None
        self._baselines: list[Baseline | None] = []

    @property
    def bytes_needed(self) -> int:
        """Two cases with their products in double, the factors in double for a moment, and two rotations."""
        w = self.workload
        sizes = [each.total_bytes for gemm in w.gemms for each in gemm.operands.values()]
        sizes += [w.operand("d").total_bytes] * w.add_c
        rotations = 1 if w.groups > 1 else 2
        doubles = sum(g.batch * (2 * g.m * g.b_columns + g.m * g.k + g.k * g.b_columns) for g in w.gemms)
        return 8 * doubles + sum(size * (3 + rotations * copies_of(w, size, self.race_launches)) for size in sizes)

    @cached_property
    def cases(self) -> list[Case]:
        return [Case(self._harness, self.workload, each) for each in settings_for(self.workload)]

    def rotation(self, packer: Launcher) -> Rotation:
        self._rotation = self._rotation or Rotation(self._harness, self.workload, self.race_launches, packer)
        return self._rotation

    def baseline(self, kernel: Kernel, launcher: Launcher) -> Baseline | None:
        if not self._baselines:
            self._baselines.append(tune_baseline(self._harness, self.workload, self.rotation(launcher), kernel))
        return self._baselines[0]


class CudaRig:
    def __init__(self, index: int) -> None:
        self.harness = Harness(index)
        pynvml.nvmlInit()
        try:
            self._nvml = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{self.harness.gpu.uuid}")
        except pynvml.NVMLError:  # under MIG, the driver gives the instance's UUID, which NVML spells otherwise
            self._nvml = pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{self.harness.gpu.uuid}")
        self._prepared: _Prepared

    def driver(self) -> str:
        return f"{pynvml.nvmlSystemGetDriverVersion()} ({driver.cuda_version()})"

    def prepare(self, workload: Workload) -> None:
        self._prepared = _Prepared(self.harness, workload)
        needed, free = self._prepared.bytes_needed, self.harness.free_bytes()
        if needed > free:
            sizes = f"{needed / 2**30:.1f} GiB, but {self.harness.gpu.name} has {free / 2**30:.1f} GiB free"
            raise GemmsmithError(f"verifying and timing this workload takes {sizes}; tune a smaller M or batch")

    def release(self) -> None:
        del self._prepared
        cupy.get_default_memory_pool().free_all_blocks()

    def attempt(self, kernel: Kernel, slow_us: float | None) -> Verdict:
        with self._loaded(kernel) as launcher:
            for case in self._prepared.cases:
                if fault := case.fault(launcher):
                    return Verdict(fault)
            replays = {0: self._replay(launcher, self._prepared.search_launches, spaced=False)}
            glimpse = race(self.harness, replays, 1)[0]
            return Verdict(
                None, time_us=glimpse if slow_us and glimpse > slow_us else race(self.harness, replays, 3)[0]
            )

    def certify(self, kernel: Kernel) -> Verdict:
        with self._loaded(kernel) as launcher:
            return certify(self.harness, launcher, self._prepared.cases)

    def race(
        self,
        kernels: Sequence[Kernel],
        rounds: int,
        *,
        baseline: bool = False,
        spaced: bool = False,
        peers: Peers | None = None,
    ) -> Race:
        prepared = self._prepared
        with ExitStack() as stack:
            launchers = [stack.enter_context(self._loaded(kernel)) for kernel in kernels]
            replays: dict[int | str, Replay] = {
                index: self._replay(launcher, prepared.race_launches, spaced=spaced)
                for index, launcher in enumerate(launchers)
            }
            rival = prepared.baseline(kernels[0], launchers[0]) if baseline else None
            if rival:
                replays[rival.name] = rival.replay(self.harness, spaced=spaced)
            if peers:
                replays.update(peers(self.harness, prepared.workload, prepared.race_launches).items())
            watch = Watch(self._nvml)
            times = race(self.harness, replays, rounds, levelled=not baseline)
        return Race(
            times_us=tuple(times.pop(index) for index in range(len(kernels))),
            baseline_us=times.pop(rival.name) if rival else None,
            baseline=rival.name if rival else None,
            peers_us=times,
            routing=DESCRIPTION if prepared.workload.groups > 1 else None,
            contended=watch.contended(patient=baseline and not spaced),  # only such a race's figures are stored
        )

    @contextmanager
    def _loaded(self, kernel: Kernel) -> Iterator[Launcher]:
        launcher = Launcher(kernel.manifest, kernel.cubin, self.harness.gpu.index)
        yield launcher
        self.harness.synchronise()
        launcher.unload()

    def _replay(self, launcher: Launcher, count: int, *, spaced: bool) -> Replay:
        harness, m = self.harness, self._prepared.workload.m
        workspace = Buffer(harness, launcher.manifest.workspace_bytes(m))

        def call(arguments: Arguments) -> None:
            launcher.run(m, arguments | {"workspace": workspace.address}, harness.stream)

        return capture(harness, call, self._prepared.rotation(launcher).sets[:count], spaced=spaced, keeps=workspace)

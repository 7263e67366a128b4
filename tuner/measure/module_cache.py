"""Kernels stay loaded between races, since one cubin serves every M, and loading it takes as long as timing it."""

from collections import OrderedDict
from collections.abc import Sequence

from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.measure.harness import Harness
from gemmsmith.tuner.runtime.launcher import Launcher

MOST_MODULES = 256  # about as many as a function's search compiles
MODULE_BYTES = 512 << 10  # of the GPU's memory, that is set aside for each


class ModuleCache:
    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        self._loaded: OrderedDict[object, Launcher] = OrderedDict()  # the one that was used last comes last

    def launchers(self, kernels: Sequence[Kernel]) -> list[Launcher]:
        """They, and any graph of their launches, may be used only until the next call or `clear`."""
        launchers = list(map(self._launcher, kernels))
        self._keep_only(max(MOST_MODULES, len(kernels)))
        return launchers

    def clear(self) -> None:
        self._keep_only(0)

    def _launcher(self, kernel: Kernel) -> Launcher:
        key = kernel.cubin, *kernel.manifest.symbols.items()
        if key not in self._loaded:
            self._loaded[key] = Launcher(kernel.manifest, kernel.cubin, self._harness.gpu.index)
        self._loaded.move_to_end(key)
        return self._loaded[key].following(kernel.manifest)

    def _keep_only(self, count: int) -> None:
        if len(self._loaded) > count:
            self._harness.synchronise()
        while len(self._loaded) > count:
            self._loaded.popitem(last=False)[1].unload()

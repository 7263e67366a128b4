"""Runs a manifest's launches. The tuner times kernels through this, and users call them through it."""

from collections.abc import Mapping, Sequence
from copy import copy
from ctypes import byref, c_uint64
from functools import lru_cache
from typing import Any

from cuda.bindings import driver as cu

from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.manifest.format import Launch, Manifest
from gemmsmith.tuner.manifest.kernel import runs_on
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.runtime.prepared import Inputs, Preparer, Run

Arguments = Mapping[str, Any]  # the address of each buffer, and the value of each scalar

_NO_FAULT = 2**64 - 1


class Launcher:
    """A kernel loaded on one device, whose primary context must be current in every call. Safe across threads."""

    def __init__(self, manifest: Manifest, cubin: bytes, device: int) -> None:
        driver.check_version()
        gpu = driver.gpu(device)
        if not runs_on(manifest, gpu.arch, gpu.shared_bytes):
            raise InvalidInput("arch", f"the kernel is for {manifest.arch}, but {gpu.name} is {gpu.arch}")
        self.manifest, self.device = manifest, device
        with driver.outside_capture():
            self._module = driver.fetch("cuModuleLoadData", c_uint64, cubin)
            functions = {name: self._function(name, size) for name, size in manifest.symbols.items()}
        self._preparer = Preparer(functions, device)
        self._trusting = lru_cache(maxsize=4096)(self._prepare_trusting)

    def _function(self, name: str, shared_bytes: int) -> int:
        function = driver.fetch("cuModuleGetFunction", c_uint64, self._module, name.encode())
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.call("cuFuncSetAttribute", function, limit, shared_bytes)
        return function

    def following(self, manifest: Manifest) -> "Launcher":
        """The same loaded kernel, launched in another way."""
        twin = copy(self)
        twin.manifest, twin._trusting = manifest, lru_cache(twin._prepare_trusting)
        return twin

    def prepare(self, launches: Sequence[Launch], inputs: Inputs, overlap: bool) -> Run:
        """`launches` are those of a path. `overlap` is programmatic dependent launch."""
        return self._preparer.prepare(launches, inputs, overlap and int(self.manifest.arch[3:]) >= 90)

    def _prepare_trusting(self, m: int, overlap: bool) -> tuple[Run, list[str]]:
        names = _inputs_of(launches := self.manifest.path(m).launches)
        return self.prepare(launches, Inputs(names), overlap), names

    def run(self, m: int, arguments: Arguments, stream: int, overlap: bool = True) -> None:
        """Trusts its arguments."""
        if m:
            run, names = self._trusting(m, overlap)
            run(stream, m, *map({"types": 0, **arguments}.__getitem__, names))

    def pack(self, m: int, arguments: Arguments, stream: int, operand: str | None = None) -> tuple[int, int] | None:
        """Packs, waits, and returns the first place that could not be packed: its row, through all groups, and K."""
        manifest, w = self.manifest, self.manifest.workload
        pack, k = (manifest.down_pack, w.down.k) if operand == "down" else (manifest.pack, w.k)
        assert pack
        launch, fault = pack.launch, c_uint64()
        if not launch.blocks(m):
            return None
        run = self.prepare([launch], Inputs(["fault"], fixed=arguments), overlap=False)
        with driver.scratch(self.device, 8, stream) as address:
            driver.call("cuMemsetD8Async", address, 0xFF, 8, stream)
            run(stream, m, address)
            driver.call("cuMemcpyDtoHAsync_v2", byref(fault), address, 8, stream)
        driver.call("cuStreamSynchronize", stream)
        return None if fault.value == _NO_FAULT else divmod(fault.value, k)

    def unload(self) -> None:
        """Only for an owner that knows that no launch or graph still needs the kernel."""
        driver.call("cuModuleUnload", self._module)


def _inputs_of(launches: Sequence[Launch]) -> list[str]:
    words = [word for launch in launches for word in launch.words]
    words += [tensor_map.address for launch in launches for tensor_map in launch.tensor_maps if tensor_map]
    return list(dict.fromkeys(name for word in words if (name := word.buffer or word.scalar)))

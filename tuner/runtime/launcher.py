"""Runs a manifest's launches. The tuner times kernels through this, and users call them through it."""

import ctypes
import struct
import threading
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from cuda.bindings import driver as cu

from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.manifest.format import Launch, Manifest, TensorMap
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.runtime.driver import ok

Arguments = Mapping[str, Any]  # the address of each buffer, and the value of each scalar

_NO_FAULT = 2**64 - 1


class Launcher:
    """A kernel loaded on one device, whose primary context must be current in every call. Safe across threads."""

    def __init__(self, manifest: Manifest, cubin: bytes, device: int) -> None:
        gpu = driver.gpu(device)
        if gpu.arch != manifest.arch:
            raise InvalidInput("arch", f"the kernel is for {manifest.arch}, but {gpu.name} is {gpu.arch}")
        self.manifest, self.device = manifest, device
        with driver.outside_capture():
            self._module = ok(cu.cuModuleLoadData(cubin))
            self._functions = {name: self._function(name, size) for name, size in manifest.symbols.items()}
        self._lock = threading.Lock()
        self._prepared = lru_cache(maxsize=4096)(self._prepare)

    def _function(self, name: str, shared_bytes: int) -> Any:
        function = ok(cu.cuModuleGetFunction(self._module, name.encode()))
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        ok(cu.cuFuncSetAttribute(function, limit, shared_bytes))
        return function

    def _prepare(self, m: int, overlap: bool) -> list["PreparedLaunch"]:
        path = self.manifest.path(m)
        overlap = overlap and int(self.manifest.arch[3:]) >= 90
        return [PreparedLaunch(launch, self._functions[launch.function], m, overlap) for launch in path.launches]

    def run(self, m: int, arguments: Arguments, stream: int, overlap: bool = True) -> None:
        """Trusts its arguments. `overlap` is programmatic dependent launch."""
        if m:
            arguments = {"types": 0, **arguments}
            with self._lock:
                for launch in self._prepared(m, overlap):
                    launch(arguments, stream)

    def pack(self, m: int, arguments: Arguments, stream: int) -> tuple[int, int] | None:
        """Packs, waits, and returns the row and K of the first place that could not be packed, if there is one."""
        assert self.manifest.pack
        launch, fault = self.manifest.pack.launch, ctypes.c_uint64()
        if not launch.blocks(m):
            return None
        with driver.scratch(self.device, 8, stream) as address:
            ok(cu.cuMemsetD8Async(address, 0xFF, 8, stream))
            PreparedLaunch(launch, self._functions[launch.function], m, False)({**arguments, "fault": address}, stream)
            ok(cu.cuMemcpyDtoHAsync(ctypes.addressof(fault), address, 8, stream))
        ok(cu.cuStreamSynchronize(stream))
        return None if fault.value == _NO_FAULT else divmod(fault.value, self.manifest.workload.k)

    def unload(self) -> None:
        """Only for an owner that knows that no launch or graph still needs the kernel."""
        ok(cu.cuModuleUnload(self._module))


class PreparedLaunch:
    """One launch at one M, with all worked out but the call's addresses and scalars."""

    def __init__(self, launch: Launch, function: Any, m: int, overlap: bool) -> None:
        self._function = function
        self._values = [word.value(m) for word in launch.words]
        self._variables = [
            (index, name, self._values[index])
            for index, word in enumerate(launch.words)
            if (name := word.buffer or word.scalar)
        ]
        formats = ("d" if word.scalar in ("alpha", "beta") else "q" for word in launch.words)
        self._struct = struct.Struct("".join(formats))
        self._words = ctypes.create_string_buffer(self._struct.size)

        self._maps = [_encode(each, m) if each else cu.CUtensorMap() for each in launch.tensor_maps]
        self._addressed = [
            (index, (self._maps[index], each.address.buffer or "", each.address.value(m)))
            for index, each in enumerate(launch.tensor_maps)
            if each
        ]
        self._addresses = [-1] * len(self._maps)
        pointers = [*(each.getPtr() for each in self._maps), ctypes.addressof(self._words)]
        self._parameters = (ctypes.c_void_p * len(pointers))(*pointers)
        self._parameters_address = ctypes.addressof(self._parameters)
        self._config, self._stream = _configure(launch, m, overlap), 0

    def __call__(self, arguments: Arguments, stream: int) -> None:
        values = self._values
        for index, name, offset in self._variables:
            values[index] = arguments[name] + offset
        self._struct.pack_into(self._words, 0, *values)
        for index, (encoded, buffer, offset) in self._addressed:
            if (address := arguments[buffer] + offset) != self._addresses[index]:
                ok(cu.cuTensorMapReplaceAddress(encoded, address))
                self._addresses[index] = address
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        if (result := cu.cuLaunchKernelEx(self._config, self._function, self._parameters_address, 0))[0]:
            ok(result)


def _encode(tensor_map: TensorMap, m: int) -> Any:
    swizzle = f"{tensor_map.swizzle}B" if tensor_map.swizzle else "NONE"
    return ok(
        cu.cuTensorMapEncodeTiled(
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{tensor_map.element.upper()}"),
            3,
            1024,  # any aligned address: each call replaces it
            [cu.cuuint64_t(dim(m)) for dim in tensor_map.dims],
            [cu.cuuint64_t(stride(m)) for stride in tensor_map.strides],
            [cu.cuuint32_t(extent(m)) for extent in tensor_map.box],
            [cu.cuuint32_t(1)] * 3,
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


def _configure(launch: Launch, m: int, overlap: bool) -> Any:
    attributes = []
    if launch.cluster > 1:
        attributes.append(cluster := cu.CUlaunchAttribute())
        cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = launch.cluster, 1, 1
    if overlap:
        attributes.append(early := cu.CUlaunchAttribute())
        early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
    config = cu.CUlaunchConfig()
    config.gridDimX, config.blockDimX, config.sharedMemBytes = launch.blocks(m), launch.threads, launch.shared_bytes
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config

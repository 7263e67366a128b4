"""The CUDA driver: its errors, and the GPUs that it sees.

The run time calls it through ctypes, which can be given a launch's arguments already converted.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any
from uuid import UUID

from cuda.bindings import driver as cu

from gemmsmith.intrins.arch import KIB
from gemmsmith.tuner.errors import GpuError

LIBRARY = "libcuda.so.1"
LEAST_VERSION = 13000  # the cubins come from CUDA 13, which drivers know from release 580

_PARAMETERS: dict[str, list[Any]] = {
    "cuInit": [c_int],
    "cuDriverGetVersion": [c_void_p],
    "cuDeviceGetCount": [c_void_p],
    "cuDeviceGetName": [c_void_p, c_int, c_int],
    "cuDeviceGetUuid_v2": [c_void_p, c_int],
    "cuDeviceGetAttribute": [c_void_p, c_int, c_int],
    "cuDevicePrimaryCtxRetain": [c_void_p, c_int],
    "cuCtxGetCurrent": [c_void_p],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [c_void_p],
    "cuStreamSynchronize": [c_void_p],
    "cuThreadExchangeStreamCaptureMode": [c_void_p],
    "cuModuleLoadData": [c_void_p, c_char_p],
    "cuModuleUnload": [c_void_p],
    "cuModuleGetFunction": [c_void_p, c_void_p, c_char_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    "cuTensorMapReplaceAddress": [c_void_p, c_void_p],
    "cuMemPoolCreate": [c_void_p, c_void_p],
    "cuMemPoolSetAttribute": [c_void_p, c_int, c_void_p],
    "cuMemAllocFromPoolAsync": [c_void_p, c_size_t, c_void_p, c_void_p],
    "cuMemFreeAsync": [c_uint64, c_void_p],
    "cuMemsetD8Async": [c_uint64, ctypes.c_ubyte, c_size_t, c_void_p],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_uint64, c_size_t, c_void_p],
}


@dataclass(frozen=True)
class Gpu:
    index: int  # among those that CUDA_VISIBLE_DEVICES shows
    uuid: str
    name: str
    arch: str
    multiprocessors: int
    shared_bytes: int = 48 * KIB  # the most that one block may have


def failure(result: int) -> GpuError:
    return GpuError(f"the CUDA driver reported {cu.CUresult(result).name}")


def ok(result: tuple[Any, ...]) -> Any:
    """The value of a call through `cuda.bindings` that succeeded."""
    if result[0]:
        raise failure(result[0])
    return result[-1]


@cache
def unchecked(name: str, *, waits: bool = True) -> Any:
    """A function that takes only ctypes objects, and so converts nothing. One that never waits keeps the GIL."""
    try:
        return (ctypes.CDLL if waits else ctypes.PyDLL)(LIBRARY)[name]
    except OSError as error:
        raise GpuError("no NVIDIA driver is installed") from error


@cache
def typed(name: str) -> Any:
    return ctypes.cast(unchecked(name), ctypes.CFUNCTYPE(c_int, *_PARAMETERS[name]))


def call(name: str, *arguments: Any) -> None:
    if result := typed(name)(*arguments):
        raise failure(result)


def fetch(name: str, kind: type[c_int | c_uint64], *arguments: Any) -> int:
    """What a call leaves in its first argument. A handle or an address is a c_uint64."""
    value = kind()
    call(name, byref(value), *arguments)
    return value.value


@cache
def initialise() -> None:
    call("cuInit", 0)


def attribute(device: int, name: str) -> int:
    return fetch("cuDeviceGetAttribute", c_int, getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)


@cache
def gpu(index: int) -> Gpu:
    initialise()
    uuid, name = ctypes.create_string_buffer(16), ctypes.create_string_buffer(256)
    call("cuDeviceGetUuid_v2", uuid, index)
    call("cuDeviceGetName", name, len(name), index)
    return Gpu(
        index,
        str(UUID(bytes=uuid.raw)),
        name.value.decode(),
        f"sm_{attribute(index, 'COMPUTE_CAPABILITY_MAJOR')}{attribute(index, 'COMPUTE_CAPABILITY_MINOR')}",
        attribute(index, "MULTIPROCESSOR_COUNT"),
        attribute(index, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
    )


def attached_gpus() -> list[Gpu]:
    """Creates no context. Without a driver there are none."""
    try:
        initialise()
    except GpuError:
        return []
    return [gpu(index) for index in range(fetch("cuDeviceGetCount", c_int))]


def cuda_version() -> str:
    version = fetch("cuDriverGetVersion", c_int)
    return f"CUDA {version // 1000}.{version % 1000 // 10}"


def check_version() -> None:
    if fetch("cuDriverGetVersion", c_int) < LEAST_VERSION:
        raise GpuError(f"the NVIDIA driver is for {cuda_version()}, but kernels need CUDA 13: release 580 or later")


@cache
def primary_context(device: int) -> int:
    """The context that CuPy, PyTorch and the CUDA runtime share."""
    initialise()
    return fetch("cuDevicePrimaryCtxRetain", c_uint64, device)


def is_current(device: int) -> bool:
    return primary_context(device) == fetch("cuCtxGetCurrent", c_uint64)


@contextmanager
def current(device: int) -> Iterator[None]:
    call("cuCtxPushCurrent_v2", primary_context(device))
    try:
        yield
    finally:
        typed("cuCtxPopCurrent_v2")(byref(c_void_p()))


@cache
def _pool(device: int) -> int:
    """The default pool gives its memory back at every synchronisation, which would make the next call slow."""
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device
    with outside_capture():
        pool = fetch("cuMemPoolCreate", c_uint64, properties.getPtr())
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        call("cuMemPoolSetAttribute", pool, threshold, byref(c_uint64(1 << 30)))
    return pool


@contextmanager
def scratch(device: int, size: int, stream: int) -> Iterator[int]:
    """Memory that lives in the order of `stream`. Under graph capture it belongs to the graph."""
    address = fetch("cuMemAllocFromPoolAsync", c_uint64, size, _pool(device), stream)
    try:
        yield address
    finally:
        typed("cuMemFreeAsync")(address, stream)


@contextmanager
def outside_capture() -> Iterator[None]:
    """Lets one-time set-up run even while a graph is being captured."""
    mode = c_int(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))

"""The CUDA driver: its errors, and the GPUs that it sees."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any
from uuid import UUID

from cuda.bindings import driver as cu

from gemmsmith.tuner.errors import GpuError


@dataclass(frozen=True)
class Gpu:
    index: int  # among those that CUDA_VISIBLE_DEVICES shows
    uuid: str
    name: str
    arch: str
    multiprocessors: int


def ok(result: tuple[Any, ...]) -> Any:
    """The value of a driver call that succeeded."""
    if result[0]:
        raise GpuError(f"the CUDA driver reported {result[0].name}")
    return result[-1]


@cache
def initialise() -> None:
    try:
        ok(cu.cuInit(0))
    except RuntimeError as error:  # the library itself is missing
        raise GpuError("no NVIDIA driver is installed") from error


def attribute(device: int, name: str) -> int:
    return int(ok(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)))


@cache
def gpu(index: int) -> Gpu:
    initialise()
    return Gpu(
        index,
        str(UUID(bytes=bytes(ok(cu.cuDeviceGetUuid(index)).bytes))),
        ok(cu.cuDeviceGetName(256, index)).partition(b"\0")[0].decode(),
        f"sm_{attribute(index, 'COMPUTE_CAPABILITY_MAJOR')}{attribute(index, 'COMPUTE_CAPABILITY_MINOR')}",
        attribute(index, "MULTIPROCESSOR_COUNT"),
    )


def attached_gpus() -> list[Gpu]:
    """Creates no context. Without a driver there are none."""
    try:
        initialise()
    except GpuError:
        return []
    return [gpu(index) for index in range(ok(cu.cuDeviceGetCount()))]


def cuda_version() -> str:
    version = ok(cu.cuDriverGetVersion())
    return f"CUDA {version // 1000}.{version % 1000 // 10}"


@cache
def primary_context(device: int) -> int:
    """The context that CuPy, PyTorch and the CUDA runtime share."""
    initialise()
    return int(ok(cu.cuDevicePrimaryCtxRetain(device)))


def is_current(device: int) -> bool:
    return primary_context(device) == int(cu.cuCtxGetCurrent()[1])


@contextmanager
def current(device: int) -> Iterator[None]:
    ok(cu.cuCtxPushCurrent(cu.CUcontext(primary_context(device))))
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


@cache
def _pool(device: int) -> Any:
    """The default pool gives its memory back at every synchronisation, which would make the next call slow."""
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device
    with outside_capture():
        pool = ok(cu.cuMemPoolCreate(properties))
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        ok(cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(1 << 30)))
    return pool


@contextmanager
def scratch(device: int, size: int, stream: int) -> Iterator[int]:
    """Memory that lives in the order of `stream`. Under graph capture it belongs to the graph."""
    address = ok(cu.cuMemAllocFromPoolAsync(size, _pool(device), stream))
    try:
        yield int(address)
    finally:
        cu.cuMemFreeAsync(address, stream)


@contextmanager
def outside_capture() -> Iterator[None]:
    """Lets one-time set-up run even while a graph is being captured."""
    before = ok(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(before)

"""Tensor maps, encoded once for a geometry and kept for each address that it is used at."""

import ctypes
from ctypes import c_uint32, c_uint64
from weakref import WeakValueDictionary

from cuda.bindings import driver as cu

from gemmsmith.tuner.manifest.format import TensorMap
from gemmsmith.tuner.runtime import driver

BYTES = 128
SLOTS = 1024  # several times the weights of one shape in the deepest models
_ALIGNMENT = 128  # the driver asks for 64, and CUDA 13's header declares 128


def _aligned(count: int) -> tuple[memoryview, int]:
    """Room for so many maps, filled with zeros, and its address."""
    memory = ctypes.create_string_buffer(count * BYTES + _ALIGNMENT)
    skip = -ctypes.addressof(memory) % _ALIGNMENT
    return memoryview(memory).cast("B")[skip : skip + count * BYTES], ctypes.addressof(memory) + skip


_zeros, UNUSED = _aligned(1)


def encode(tensor_map: TensorMap, m: int) -> bytes:
    """Its geometry: the map at an address that stands in for any."""
    swizzle = f"{tensor_map.swizzle}B" if tensor_map.swizzle else "NONE"
    memory, pointer = _aligned(1)
    driver.call(
        "cuTensorMapEncodeTiled",
        pointer,
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{tensor_map.element.upper()}"),
        3,
        1024,
        (c_uint64 * 3)(*(dim(m) for dim in tensor_map.dims)),
        (c_uint64 * 2)(*(stride(m) for stride in tensor_map.strides)),
        (c_uint32 * 3)(*(extent(m) for extent in tensor_map.box)),
        (c_uint32 * 3)(1, 1, 1),
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return bytes(memory)


class Slots:
    """Room for the maps at one place among a launch's parameters. When it is full, all are forgotten.

    So a pointer is good until the next look-up, and two maps of one launch may not share their slots.
    """

    def __init__(self) -> None:
        self._memory, self._start = _aligned(SLOTS)
        self._replace_address = driver.typed("cuTensorMapReplaceAddress")
        self._owners: list[Pointers] = []  # of each slot in use
        self._by_geometry = WeakValueDictionary[bytes, Pointers]()

    def pointers(self, geometry: bytes) -> "Pointers":
        """B has one geometry at every M, so that its maps outlast a change of M."""
        return self._by_geometry.setdefault(geometry, Pointers(self, geometry))

    def fill(self, owner: "Pointers", address: int) -> int:
        if len(self._owners) == SLOTS:
            for owned in self._owners:
                owned.clear()
            self._owners.clear()
        offset = len(self._owners) * BYTES
        self._owners.append(owner)
        self._memory[offset : offset + BYTES] = owner.geometry
        if result := self._replace_address(self._start + offset, address):
            raise driver.failure(result)
        return self._start + offset


class Pointers(dict[int, int]):
    """To the map of one geometry at each address."""

    def __init__(self, slots: Slots, geometry: bytes) -> None:
        self._slots, self.geometry = slots, geometry

    def __missing__(self, address: int) -> int:
        self[address] = pointer = self._slots.fill(self, address)
        return pointer

"""Tensor maps, encoded once for a geometry and kept for each address that it is used at."""

import ctypes
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from functools import partial
from typing import Any

from cuda.bindings import driver as cu

from gemmsmith.tuner.manifest.format import Formula, TensorMap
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


class Encoder:
    """Gives a map's geometry at any M: the map at an address that stands in for any. For one thread at a time."""

    def __init__(self, tensor_map: TensorMap) -> None:
        swizzle = f"{tensor_map.swizzle}B" if tensor_map.swizzle else "NONE"
        formulas = tensor_map.dims, tensor_map.strides, tensor_map.box
        arrays: tuple[Any, ...] = (c_uint64 * 3)(), (c_uint64 * 2)(), (c_uint32 * 3)()
        self._varying: list[tuple[Any, int, Formula]] = []
        for array, sizes in zip(arrays, formulas, strict=True):
            array[:] = [size(0) for size in sizes]
            self._varying += [(array, index, size) for index, size in enumerate(sizes) if size.terms]
        self._memory, pointer = _aligned(1)
        self._encode = partial(
            driver.unchecked("cuTensorMapEncodeTiled", waits=False),
            c_void_p(pointer),
            c_int(getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{tensor_map.element.upper()}")),
            c_uint32(3),
            c_void_p(1024),
            *arrays,
            (c_uint32 * 3)(1, 1, 1),
            c_int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            c_int(getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}")),
            c_int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            c_int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )

    @property
    def depends_on_m(self) -> bool:
        return bool(self._varying)

    def geometry(self, m: int) -> bytes:
        for array, index, size in self._varying:
            array[index] = size(m)
        self._memory[:] = _zeros
        if result := self._encode():
            raise driver.failure(result)
        return bytes(self._memory)


class Slots:
    """Room for the maps at one place among a launch's parameters. When it is full, all are forgotten.

    So a pointer is good until the next look-up, and two maps of one launch may not share their slots.
    """

    def __init__(self) -> None:
        self._memory, self._start = _aligned(SLOTS)
        self._replace_address = driver.typed("cuTensorMapReplaceAddress")
        self._owners: list[Pointers] = []  # of each slot in use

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

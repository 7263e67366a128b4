"""The child's stream and memory, and the kernels of `kernels/reference.cu`."""

import ctypes
import struct
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import cupy
import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray
from nvmath.bindings import cublas

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.intrins.dtype import DTYPES, DType, Type
from gemmsmith.tuner.codegen.compiler import compile_source
from gemmsmith.tuner.epilogue.graph import Epilogue
from gemmsmith.tuner.measure.sources import REFERENCE, comparison_source
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.runtime.driver import ok
from gemmsmith.tuner.workload.arguments import Array
from gemmsmith.tuner.workload.operand import Operand, ceil_div, round_up

POISON = 0xFF
GUARD_BYTES = 1 << 16
THREADS = 256
_KERNELS = ("fill", "expand", "quantise", "mix_experts", "disturb", "scan", "checksum")
_JUDGING = ("across_columns", "settle", "compare")
DISTURBED_CYCLES = 500_000
CRAMPED_MULTIPROCESSORS = 4


class Pattern(IntEnum):
    UNIT = 0
    SMALL = 1
    RANDOM = 2
    EXTREME = 3
    SMALL_POSITIVE = 4
    RANDOM_POSITIVE = 5
    SOMETIMES_TINY = 6
    ANY_U4 = 7
    ANY_S4 = 8


@dataclass(frozen=True)
class DeviceMatrix:
    """A batch of strided matrices. Strides count elements, and one of 0 repeats."""

    dtype: Type | Literal["e8m0"]
    shape: tuple[int, int, int]
    strides: tuple[int, int, int]
    address: int = 0

    @classmethod
    def of(cls, operand: Operand) -> "DeviceMatrix":
        rows, columns = (operand.ld, 1) if operand.layout == "row" else (1, operand.ld)
        return cls(operand.dtype, (operand.batch, operand.rows, operand.columns), (operand.stride, rows, columns))

    def along(self, axes: Sequence[bool]) -> "DeviceMatrix":
        """Takes an array as `lying` gives it, and which of the three axes it has. The others get one element."""
        own = zip(self.shape[3 - sum(axes) :], self.strides[3 - sum(axes) :], strict=True)
        (batch, between), (rows, down), (columns, across) = (next(own) if present else (1, 0) for present in axes)
        return replace(self, shape=(batch, rows, columns), strides=(between, down, across))

    @classmethod
    def lying(cls, array: Array) -> "DeviceMatrix":
        *_, batch, rows, columns = 1, 1, 1, *array.shape
        *_, between, down, across = 0, 0, 0, *array.strides
        return cls(array.dtype, (batch, rows, columns), (between, down, across))

    @property
    def format(self) -> DType:
        return DTYPES["f32" if self.dtype == "tf32" else "u8" if self.dtype == "e8m0" else self.dtype]

    def member(self, index: int) -> "DeviceMatrix":
        """One of the batch. An absent matrix stays so."""
        address = self.address and self.address + index * self.strides[0] * self.format.bits // 8
        return replace(self, shape=(1, *self.shape[1:]), address=address)

    def with_rows(self, rows: int) -> "DeviceMatrix":
        return replace(self, shape=(self.shape[0], rows, self.shape[2]))

    @property
    def bytes(self) -> int:
        last = sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True))
        return self.format.bytes(last + 1) if all(self.shape) else 0

    @property
    def words(self) -> tuple[int, ...]:
        dtype = self.format
        exponent = 8 if self.dtype == "e8m0" else 0 if dtype.integer else dtype.bits - 1 - dtype.mantissa
        return self.address, dtype.bits, exponent, dtype.mantissa, dtype.signed, *self.shape, *self.strides

    @property
    def grid(self) -> tuple[int, int]:
        batch, rows, columns = self.shape
        lines, length = (rows, columns) if self.strides[2] <= self.strides[1] else (columns, rows)
        across = max(1, min(ceil_div(length, 4 * THREADS), 1024))
        return across, max(1, min(lines * batch, 4096 // across))


ABSENT = DeviceMatrix("f32", (0, 0, 0), (0, 0, 0))


class Findings(NamedTuple):
    wrong: int
    stray: int
    checksum: int
    judged: bool
    batch: int
    row: int
    column: int
    got: float
    wanted: float


_FINDINGS = struct.Struct("QQQQqqqdd")


class Buffer:
    """Poisoned memory between poisoned guard bands. It starts `skew` bytes past a well-aligned address."""

    def __init__(self, harness: "Harness", size: int, skew: int = 0) -> None:
        self.size, self.whole_size = size, round_up(size + 2 * GUARD_BYTES + skew, 16)
        self._memory = cupy.cuda.alloc(self.whole_size)
        self.base: int = self._memory.ptr
        self.address = self.base + GUARD_BYTES + skew
        harness.set_bytes(self.base, POISON, self.whole_size)


class Harness:
    def __init__(self, index: int) -> None:
        self.gpu = driver.gpu(index)
        cupy.cuda.Device(index).use()
        ok(cu.cuCtxSetCurrent(cu.CUcontext(driver.primary_context(index))))
        self.cupy_stream = cupy.cuda.Stream(non_blocking=True)
        self.cupy_stream.use()
        self.stream: int = self.cupy_stream.ptr
        self._kernels = self.load(REFERENCE, *_KERNELS)
        self._judging = cache(lambda epilogue: self.load(comparison_source(epilogue), *_JUDGING))
        self._compiler = ThreadPoolExecutor(1)
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        ok(cu.cuFuncSetAttribute(self._kernels["disturb"], limit, self.gpu.shared_bytes))
        self._findings = Buffer(self, _FINDINGS.size)
        self._eviction = Buffer(self, 3 * driver.attribute(index, "L2_CACHE_SIZE"))
        self._cublas = cublas.create()
        cublas.set_stream(self._cublas, self.stream)

    def load(self, source: str, *names: str) -> dict[str, Any]:
        module = ok(cu.cuModuleLoadData(compile_source(source, ARCHS[self.gpu.arch]).cubin))
        return {name: ok(cu.cuModuleGetFunction(module, name.encode())) for name in names}

    def anticipate(self, epilogue: Epilogue) -> None:
        """Compiles its kernels of `kernels/comparison.cu` in the background, so that `load` finds them compiled."""
        self._compiler.submit(compile_source, comparison_source(epilogue), ARCHS[self.gpu.arch])

    def launch(
        self, function: Any, grid: tuple[int, int], *words: float, stream: int | None = None, shared_bytes: int = 0
    ) -> None:
        """Passes one struct, of a double for each float and a 64-bit integer for each other word."""
        packed = struct.pack("".join("d" if isinstance(word, float) else "q" for word in words), *words)
        argument = ctypes.create_string_buffer(packed)
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(argument))
        stream = stream or self.stream
        ok(cu.cuLaunchKernel(function, *grid, 1, THREADS, 1, 1, shared_bytes, stream, ctypes.addressof(parameters), 0))

    def set_bytes(self, address: int, value: int, size: int) -> None:
        if size:
            ok(cu.cuMemsetD8Async(address, value, size, self.stream))

    def copy(self, to: int, source: int, size: int) -> None:
        if size:
            ok(cu.cuMemcpyDtoDAsync(to, source, size, self.stream))

    def copy_rows(self, to: int, to_pitch: int, source: int, row_bytes: int, rows: int) -> None:
        """From rows that lie end to end."""
        runtime = cupy.cuda.runtime
        runtime.memcpy2DAsync(
            to, to_pitch, source, row_bytes, row_bytes, rows, runtime.memcpyDeviceToDevice, self.stream
        )

    def synchronise(self) -> None:
        ok(cu.cuStreamSynchronize(self.stream))

    def free_bytes(self) -> int:
        return int(cu.cuMemGetInfo()[1] + cupy.get_default_memory_pool().free_bytes())

    def upload(self, address: int, array: NDArray[Any]) -> None:
        if array.size:  # from pageable memory, which the driver has read by the time that it returns
            array = np.ascontiguousarray(array)
            ok(cu.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, self.stream))

    def over(self, kernel: str, matrix: DeviceMatrix, *words: float) -> None:
        """Runs a kernel whose struct starts with `matrix`, over each of its elements. Takes the other members."""
        self.launch(self._kernels[kernel], matrix.grid, *matrix.words, *words)

    def evaluating(self, kernel: str, epilogue: Epilogue, matrix: DeviceMatrix, *words: float) -> None:
        """As `over`, for a kernel of `kernels/comparison.cu`."""
        self.launch(self._judging(epilogue)[kernel], matrix.grid, *matrix.words, *words)

    def multiply(self, product: int, a: int, b: int, batch: int, m: int, n: int, k: int) -> None:
        """Dense doubles, by cuBLAS: exact for integers, whose sums stay far below 2^53. K runs fastest in both."""
        one, zero = ctypes.c_double(1), ctypes.c_double(0)
        self.set_bytes(product, 0, 8 * batch * m * n)
        rows, ways = max(1, 2**30 // max(n, k)), (cublas.Operation.T, cublas.Operation.N)
        for top in range(0, m if k else 0, rows):
            factors = (b, k, k * n, a + 8 * top * k, k, m * k)
            output = (ctypes.addressof(zero), product + 8 * top * n, n, m * n)
            sizes = (n, min(rows, m - top), k, ctypes.addressof(one))
            cublas.dgemm_strided_batched_64(self._cublas, *ways, *sizes, *factors, *output, batch)

    def compare(
        self, epilogue: Epilogue, output: DeviceMatrix, words: Sequence[float], guarded: list[Buffer]
    ) -> Findings:
        """Takes the members of `Comparison` between `output` and `findings`. All of `guarded` should then be poison."""
        self.set_bytes(self._findings.address, 0, _FINDINGS.size)
        self.evaluating("compare", epilogue, output, *words, self._findings.address)
        for buffer in guarded:
            self._scan(buffer.base, buffer.whole_size)
        return self._read_findings()

    def checksum(self, buffer: Buffer) -> int:
        """With its guard bands."""
        self.set_bytes(self._findings.address, 0, _FINDINGS.size)
        self._scan(buffer.base, buffer.whole_size, "checksum")
        return self._read_findings().checksum

    def _read_findings(self) -> Findings:
        found = ctypes.create_string_buffer(_FINDINGS.size)
        ok(cu.cuMemcpyDtoHAsync(ctypes.addressof(found), self._findings.address, _FINDINGS.size, self.stream))
        self.synchronise()
        return Findings(*_FINDINGS.unpack(found.raw))

    def side_by_side(self, tasks: Sequence[Callable[[int], None]], *, cramped: bool) -> None:
        """Gives each task a stream of its own, beside one that keeps half of the multiprocessors busy.

        If `cramped`, that one takes all but a few for itself, so that even a small grid must share the rest.
        They run as the branches of a graph, which starts them together however slowly the host queued them.
        """
        streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(len(tasks) + 1)]
        with self.capturing() as graphs:
            fork = self.cupy_stream.record()
            disturb: Callable[[int], None] = partial(self._disturb, cramped)
            for task, stream in zip([disturb, *tasks], streams, strict=True):
                stream.wait_event(fork)
                task(stream.ptr)
                self.cupy_stream.wait_event(stream.record())
        graphs[0].launch(self.cupy_stream)
        self.synchronise()

    @contextmanager
    def capturing(self) -> Iterator[list[Any]]:
        """Records what is launched. The list then holds its graph."""
        graphs: list[Any] = []
        self.cupy_stream.begin_capture()
        try:
            yield graphs
        finally:
            graphs.append(self.cupy_stream.end_capture())

    def _disturb(self, cramped: bool, stream: int) -> None:
        words = (self._eviction.address, self._eviction.size // 8, DISTURBED_CYCLES, self._findings.address)
        every = self.gpu.multiprocessors
        blocks, shared_bytes = (every - CRAMPED_MULTIPROCESSORS, self.gpu.shared_bytes) if cramped else (every // 2, 0)
        self.launch(self._kernels["disturb"], (max(1, blocks), 1), *words, stream=stream, shared_bytes=shared_bytes)

    def evict_l2(self) -> None:
        self._scan(self._eviction.base, self._eviction.whole_size)

    def small_kernel(self) -> None:
        """An ordinary launch that does next to nothing."""
        self._scan(self._eviction.base, 16 * THREADS)

    def _scan(self, address: int, size: int, kernel: str = "scan") -> None:
        blocks = min(ceil_div(size, 16 * THREADS), 8 * self.gpu.multiprocessors)
        self.launch(self._kernels[kernel], (blocks, 1), address, size // 16, self._findings.address)

"""Users' arrays, whichever library they come from. PyTorch and CuPy are read directly, since DLPack takes longer."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, cached_property
from operator import attrgetter, is_, itemgetter
from typing import Any, NamedTuple

from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.workload.arguments import packed_strides

Ints = tuple[int, ...]


class View(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: str
    device: int
    export: object = None  # a DLPack capsule, without which the producer may free the memory


class Library:
    """Any array with DLPack, which a call reads through its `View`. New arrays come from CuPy."""

    address: Callable[[Any], int] = attrgetter("address")
    new_address: Callable[[Any], int] = attrgetter("data.ptr")  # of an array from `allocator`

    def view(self, name: str, array: Any, stream: int) -> View:
        if not hasattr(array, "__dlpack__"):
            raise InvalidInput(name, f"should be a CuPy, PyTorch or DLPack array, not {type(array).__name__}")
        if array.__dlpack_device__()[0] not in (2, 13):  # CUDA, and CUDA managed
            raise InvalidInput(name, "is not on a CUDA device")
        capsule = array.__dlpack__(stream=stream or 1)  # DLPack's name for the default stream
        tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
        shape = tuple(tensor.shape[: tensor.ndim])
        strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else packed_strides(shape)
        dtype = _DLPACK_TYPES.get(tensor.code, "unknown{}").format(tensor.bits)
        return View((tensor.data or 0) + tensor.byte_offset, shape, strides, dtype, tensor.device_id, capsule)

    def guard(self, *arrays: Any) -> Callable[..., bool]:
        """A quick test that as many others differ from these only in their addresses. It may say no in error."""
        return lambda *others: False

    def streams(self, name: str, array: Any) -> Callable[[], int]:
        """Gives the current stream of the array's device."""
        return lambda: 0

    def allocator(self, shape: Ints, strides: Ints, dtype: str, device: int) -> Callable[[], Any]:
        """Makes arrays on the library's current stream."""
        import cupy
        import ml_dtypes

        kind = cupy.dtype(getattr(ml_dtypes, dtype, dtype))
        span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        size, byte_strides = span * kind.itemsize, tuple(stride * kind.itemsize for stride in strides)
        packed = strides == packed_strides(shape) or 0 in shape

        def allocate() -> Any:
            if not driver.is_current(device):
                with driver.current(device):
                    return allocate()
            return (
                cupy.ndarray(shape, kind) if packed else cupy.ndarray(shape, kind, cupy.cuda.alloc(size), byte_strides)
            )

        return allocate

    def on_stream(self, stream: int, device: int) -> AbstractContextManager[object]:
        import cupy

        return cupy.cuda.Stream.from_external(_Handle(stream)) if stream else cupy.cuda.Stream.null  # type: ignore[no-any-return]


class _CuPy(Library):
    address = attrgetter("data.ptr")
    _form = attrgetter("__class__", "shape", "strides", "dtype", "data.device_id")

    def view(self, name: str, array: Any, stream: int) -> View:
        size, memory = array.itemsize, array.data
        strides = tuple(-1 if stride % size else stride // size for stride in array.strides)  # -1 matches no kernel
        return View(memory.ptr, array.shape, strides, _type_name(array.dtype), memory.device_id)

    def guard(self, *arrays: Any) -> Callable[..., bool]:
        form, forms = self._form, list(map(self._form, arrays))

        def matches(*others: Any) -> bool:
            try:
                return list(map(form, others)) == forms
            except AttributeError:  # of another library
                return False

        return matches

    def streams(self, name: str, array: Any) -> Callable[[], int]:
        current, device = sys.modules["cupy"].cuda.get_current_stream, array.data.device_id
        return lambda: current(device).ptr


class _Torch(Library):
    """It imports PyTorch's internals only once it is given a tensor."""

    @cached_property
    def _internals(self) -> Any:
        from gemmsmith.tuner.runtime import torch_internals

        return torch_internals

    @cached_property
    def address(self) -> Callable[[Any], int]:  # type: ignore[override]
        return sys.modules["torch"].Tensor.data_ptr  # type: ignore[no-any-return]

    @cached_property
    def new_address(self) -> Callable[[Any], int]:  # type: ignore[override]
        return self.address

    def view(self, name: str, array: Any, stream: int) -> View:
        device = self.device(name, array)
        return View(array.data_ptr(), tuple(array.shape), array.stride(), _type_name(array.dtype), device)

    def device(self, name: str, array: Any) -> int:
        if not array.is_cuda:
            raise InvalidInput(name, "is not on a CUDA device")
        return int(array.get_device())

    def guard(self, *arrays: Any, any_rows: Sequence[Any] = ()) -> Callable[..., bool]:
        """PyTorch's own says no to any tensor that comes twice, as when `c` is `out`, so it sees each only once.

        In the places of `any_rows`, the first size may differ.
        """
        identities = list(map(id, arrays))
        firsts = list(map(identities.index, identities))
        distinct = itemgetter(*sorted(set(firsts)))
        if len(set(firsts)) in (1, len(arrays)):
            return self._guard(arrays, any_rows)
        check, repeated = self._guard(distinct(arrays), any_rows), itemgetter(*firsts)
        return lambda *others: (
            len(others) == len(firsts) and all(map(is_, others, repeated(others))) and check(*distinct(others))
        )

    def _guard(self, arrays: Sequence[Any], any_rows: Sequence[Any]) -> Callable[..., bool]:
        return self._internals.tensor_guard(arrays, any_rows)  # type: ignore[no-any-return]

    def streams(self, name: str, array: Any) -> Callable[[], int]:
        return self._internals.current_stream(self.device(name, array))  # type: ignore[no-any-return]

    def allocator(self, shape: Ints, strides: Ints, dtype: str, device: int) -> Callable[[], Any]:
        torch = sys.modules["torch"]
        kind, current_device = getattr(torch, dtype), self._internals.current_device()
        on_current_device = self._internals.empty_strided_cuda()

        def allocate() -> Any:
            if current_device() == device:
                return on_current_device(shape, strides, kind)
            return torch.empty_strided(shape, strides, dtype=kind, device=torch.device("cuda", device))

        return allocate

    def row_allocator(self, row: Ints, dtype: str, device: int) -> Callable[[int], Any]:
        """Makes contiguous tensors with any number of such rows."""
        torch, strides = sys.modules["torch"], packed_strides((1, *row))
        kind, current_device = getattr(torch, dtype), self._internals.current_device()
        on_current_device = self._internals.empty_strided_cuda()

        def allocate(rows: int) -> Any:
            if current_device() == device:
                return on_current_device((rows, *row), strides, kind)
            return torch.empty((rows, *row), dtype=kind, device=torch.device("cuda", device))

        return allocate

    def on_stream(self, stream: int, device: int) -> AbstractContextManager[object]:
        cuda = sys.modules["torch"].cuda
        return cuda.stream(cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device))  # type: ignore[no-any-return]


DLPACK, CUPY, TORCH = Library(), _CuPy(), _Torch()


@cache
def _library_of(kind: Any) -> Library:
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    return TORCH if "torch" in packages else CUPY if "cupy" in packages else DLPACK


def library_of(array: object) -> Library:
    kind: Any = type(array)
    return _library_of(kind)


def view_of(name: str, array: object, stream: int) -> View:
    return library_of(array).view(name, array, stream)


@cache
def _type_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def stream_handle(stream: Any) -> int:
    if isinstance(stream, int):
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    try:
        return int(getattr(stream, "cuda_stream", stream))
    except (TypeError, ValueError):
        raise InvalidInput("stream", f"should be a stream or its handle, not {type(stream).__name__}") from None


class _Handle(int):
    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, int(self)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_DLPACK_TYPES = {
    0: "int{}",
    1: "uint{}",
    2: "float{}",
    4: "bfloat{}",
    10: "float8_e4m3fn",
    12: "float8_e5m2",
    14: "float8_e8m0fnu",
}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

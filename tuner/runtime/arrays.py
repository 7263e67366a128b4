"""Users' arrays, whichever library they come from. PyTorch and CuPy are read directly, since DLPack takes longer."""

import ctypes
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any, NamedTuple

from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.arguments import packed_strides


class View(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: str
    device: int


Form = tuple[Any, ...]  # all about an array but its address, in whatever terms are quickest to get


class Library:
    """Any array with DLPack. New arrays come from CuPy, and the default stream is CUDA's own."""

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
        return View((tensor.data or 0) + tensor.byte_offset, shape, strides, dtype, tensor.device_id)

    def read(self, arrays: dict[str, Any], stream: int, addresses: dict[str, Any]) -> list[Form]:
        """Puts each array's address under its name, and returns their forms. Every call pays for this."""
        views = [view_of(name, array, stream) for name, array in arrays.items()]
        addresses.update(zip(arrays, (view.address for view in views), strict=True))
        return [view[1:] for view in views]

    def current_stream(self, array: Any) -> int:
        return 0

    def allocator(self, shape: tuple[int, ...], dtype: str, device: int) -> Callable[[], Any]:
        """Makes arrays on the library's current stream, while the device's context is current."""
        import cupy
        import ml_dtypes

        return partial(cupy.ndarray, shape, cupy.dtype(getattr(ml_dtypes, dtype, dtype)))

    def on_stream(self, stream: int, device: int) -> AbstractContextManager[object]:
        import cupy

        return cupy.cuda.Stream.from_external(_Handle(stream)) if stream else cupy.cuda.Stream.null  # type: ignore[no-any-return]

    def address(self, allocated: Any) -> int:
        return int(allocated.data.ptr)

    def strided(self, flat: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        return type(flat)(shape, flat.dtype, flat.data, tuple(stride * flat.itemsize for stride in strides))


class _CuPy(Library):
    def view(self, name: str, array: Any, stream: int) -> View:
        size, memory = array.itemsize, array.data
        strides = tuple(-1 if stride % size else stride // size for stride in array.strides)  # -1 matches no kernel
        return View(memory.ptr, array.shape, strides, str(array.dtype), memory.device_id)

    def read(self, arrays: dict[str, Any], stream: int, addresses: dict[str, Any]) -> list[Form]:
        forms: list[Form] = []
        for name, array in arrays.items():
            memory = array.data
            addresses[name] = memory.ptr
            forms.append((array.shape, array.strides, array.dtype, memory.device_id))
        return forms

    def current_stream(self, array: Any) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(array.data.device_id).ptr)


class _Torch(Library):
    def view(self, name: str, array: Any, stream: int) -> View:
        if not array.is_cuda:
            raise InvalidInput(name, "is not on a CUDA device")
        dtype = str(array.dtype).removeprefix("torch.")
        return View(array.data_ptr(), tuple(array.shape), array.stride(), dtype, array.get_device())

    def read(self, arrays: dict[str, Any], stream: int, addresses: dict[str, Any]) -> list[Form]:
        forms: list[Form] = []
        for name, array in arrays.items():
            addresses[name] = array.data_ptr()
            forms.append((array.shape, array.stride(), array.dtype, array.get_device()))
        return forms

    def current_stream(self, array: Any) -> int:
        # What PyTorch's own compiled code calls: the public function builds an object, in several microseconds.
        device = array.get_device()
        return 0 if device < 0 else int(sys.modules["torch"]._C._cuda_getCurrentRawStream(device))

    def allocator(self, shape: tuple[int, ...], dtype: str, device: int) -> Callable[[], Any]:
        torch = sys.modules["torch"]
        return partial(torch.empty, shape, dtype=getattr(torch, dtype), device=torch.device("cuda", device))

    def on_stream(self, stream: int, device: int) -> AbstractContextManager[object]:
        cuda = sys.modules["torch"].cuda
        return cuda.stream(cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device))  # type: ignore[no-any-return]

    def address(self, allocated: Any) -> int:
        return int(allocated.data_ptr())

    def strided(self, flat: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        return flat.as_strided(shape, strides)


_ANY, _CUPY, _TORCH = Library(), _CuPy(), _Torch()


@cache
def libraries_of(*kinds: Any) -> tuple[Library, Library]:
    """The library of the first kind of array, and one that can read all of them."""
    packages = [{base.__module__.partition(".")[0] for base in kind.__mro__} for kind in kinds]
    each = [_TORCH if "torch" in names else _CUPY if "cupy" in names else _ANY for names in packages]
    return each[0], each[0] if len(set(each)) == 1 else _ANY


def library_of(array: object) -> Library:
    kind: Any = type(array)
    return libraries_of(kind)[0]


def view_of(name: str, array: object, stream: int) -> View:
    return library_of(array).view(name, array, stream)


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


_DLPACK_TYPES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 10: "float8_e4m3fn", 12: "float8_e5m2"}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

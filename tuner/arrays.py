"""Users' arrays, whichever library they come from. PyTorch and CuPy are read directly, since DLPack takes longer."""

import ctypes
import sys
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

from gemmsmith.tuner.errors import InvalidInput


class View(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: str
    device: int


_view = partial(tuple.__new__, View)  # a third of the time of View(...), which a call spends for each array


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

    def current_stream(self, array: Any) -> int:
        return 0

    def empty(self, shape: tuple[int, ...], dtype: str, device: int, stream: int) -> Any:
        import cupy
        import ml_dtypes

        with cupy.cuda.Device(device):
            dtype_object = getattr(ml_dtypes, dtype, dtype)
            if stream == cupy.cuda.get_current_stream().ptr:
                return cupy.empty(shape, dtype_object)
            with cupy.cuda.Stream.from_external(_Handle(stream)):
                return cupy.empty(shape, dtype_object)

    def strided(self, flat: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        return type(flat)(shape, flat.dtype, flat.data, tuple(stride * flat.itemsize for stride in strides))


class _CuPy(Library):
    def view(self, name: str, array: Any, stream: int) -> View:
        size, memory = array.itemsize, array.data
        strides = tuple([-1 if stride % size else stride // size for stride in array.strides])  # -1 matches no kernel
        return _view((memory.ptr, array.shape, strides, _type_name(array.dtype), memory.device_id))

    def current_stream(self, array: Any) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(array.data.device_id).ptr)


class _Torch(Library):
    def view(self, name: str, array: Any, stream: int) -> View:
        if (device := array.get_device()) < 0:
            raise InvalidInput(name, "is not on a CUDA device")
        return _view((array.data_ptr(), array.shape, array.stride(), _type_name(array.dtype), device))

    def current_stream(self, array: Any) -> int:
        # What PyTorch's own compiled code calls: the public function builds an object, in several microseconds.
        device = array.get_device()
        return 0 if device < 0 else int(sys.modules["torch"]._C._cuda_getCurrentRawStream(device))

    def empty(self, shape: tuple[int, ...], dtype: str, device: int, stream: int) -> Any:
        torch = sys.modules["torch"]
        if stream == torch._C._cuda_getCurrentRawStream(device):
            return torch.empty(shape, dtype=getattr(torch, dtype), device=device)
        own = torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)
        with torch.cuda.stream(own):
            return torch.empty(shape, dtype=getattr(torch, dtype), device=device)

    def strided(self, flat: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        return flat.as_strided(shape, strides)


def library_of(array: object) -> Library:
    kind: Any = type(array)
    return _library_of(kind)


def view_of(name: str, array: object, stream: int) -> View:
    kind: Any = type(array)
    return _library_of(kind).view(name, array, stream)


@cache
def _library_of(kind: Any) -> Library:
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    return _Torch() if "torch" in packages else _CuPy() if "cupy" in packages else Library()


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


@cache
def _type_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def packed_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(prod(shape[i + 1 :]) for i in range(len(shape)))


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

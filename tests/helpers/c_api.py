"""Builds a bundle's C launcher, and calls it through ctypes."""

import ctypes
import subprocess
from ctypes import c_char_p, c_double, c_int64, c_size_t, c_uint64
from enum import IntEnum
from functools import cache
from importlib.metadata import files
from pathlib import Path

from support import environment

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.bundle.files import bundle_files
from gemmsmith.tuner.bundle.write import write_folder
from gemmsmith.tuner.space.draft import draft
from gemmsmith.tuner.workload.fields import Workload

EXAMPLE = Path(__file__).parents[2] / "examples" / "cmake"
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
NO_PDL = 1

# Between them: tensor maps, two paths, a repacking launch with workspace, every optional buffer, and both packs.
WORKLOADS = {
    "fused": {"m": 512, "n": 256, "k": 256, "dtype": "bf16", "bias": True, "add_c": True},
    "columns": {"m": 256, "n": 128, "k": 128, "a_layout": "col"},
    "scaled": {"m": 16, "n": 64, "k": 8192, "dtype": "s8", "scale": "row"},
    "w4": {"m": 16, "n": 128, "k": 256, "a_dtype": "f16", "b_dtype": "u4", "group_size": 128, "zero_point": True},
    "sparse": {"m": 128, "n": 64, "k": 128, "sparse": "a"},
}

Status = IntEnum(
    "Status",
    "SUCCESS NO_DRIVER NO_DEVICE WRONG_ARCH INVALID_ARGUMENT M_OUT_OF_RANGE MISALIGNED WORKSPACE_TOO_SMALL "
    "WRONG_PACK_FORMAT NOT_PACKABLE DRIVER_ERROR",
    start=0,
)


def _fields(kind, names):
    return [(name, kind) for name in names.split()]


class NamedTensor(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("data", c_uint64))


class NamedNumber(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", c_double))


class Args(ctypes.Structure):
    """Stated again here, since programs that are already built depend on this layout."""

    _fields_ = (
        ("size", c_size_t),
        ("m", c_int64),
        *_fields(c_uint64, "a b d c bias a_scale b_scale"),
        *_fields(c_double, "alpha beta"),
        *_fields(c_uint64, "workspace workspace_bytes stream flags"),
        ("pack_format", c_char_p),
        *_fields(c_uint64, "offsets ids weights down down_bias down_scale"),
        ("tensors", ctypes.POINTER(NamedTensor)),
        ("tensors_count", c_size_t),
        ("numbers", ctypes.POINTER(NamedNumber)),
        ("numbers_count", c_size_t),
    )


class PackArgs(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        *_fields(c_int64, "m values row_stride column_stride scales zeros packed packed_bytes stream"),
        *_fields(c_int64, "bad_row bad_column order"),
    )


class Library:
    def __init__(self, path):
        self.c = ctypes.CDLL(str(path))

    def init(self):
        return Status(self.c.gemmsmith_init())

    def call(self, name, /, named_tensors=(), named_numbers=(), **fields):
        """The tables take pairs of a name and a value. An array that has no field joins the table of tensors."""
        tensors = [*named_tensors, *((key, fields.pop(key)) for key in list(fields) if not hasattr(Args, key))]
        for table, kind, pairs in (("tensors", NamedTensor, tensors), ("numbers", NamedNumber, named_numbers)):
            if lines := [(key and key.encode(), value) for key, value in pairs]:
                fields |= {table: (kind * len(lines))(*lines), f"{table}_count": len(lines)}
        args = Args(**{"size": ctypes.sizeof(Args), "alpha": 1} | fields)
        return Status(self.c[f"gemmsmith_{name}"](ctypes.byref(args)))

    def pack(self, name, operand=None, **fields):
        """The status, and the place that could not be packed."""
        args = PackArgs(size=ctypes.sizeof(PackArgs), **fields)
        function = self.c[f"gemmsmith_{name}_pack{'_down' * (operand == 'down')}"]
        return Status(function(ctypes.byref(args))), (args.bad_row, args.bad_column)

    def size(self, symbol, m):
        return ctypes.CFUNCTYPE(c_size_t, c_int64)((f"gemmsmith_{symbol}", self.c))(m)

    def packed_bytes(self, name, operand):
        if operand == "down":
            return ctypes.CFUNCTYPE(c_size_t)((f"gemmsmith_{name}_packed_down_bytes", self.c))()
        return self.size(f"{name}_packed_bytes", 1)

    def pack_tensors(self, name, operand, packed, values, **others):
        """Packs PyTorch's tensors for B or down, as `Function.pack` takes them."""
        fields = {key: tensor.data_ptr() for key, tensor in (others | {"values": values, "packed": packed}).items()}
        *_, row, column = values.stride()
        return self.pack(name, operand, **fields, row_stride=row, column_stride=column, packed_bytes=len(packed))

    def pack_format(self, name):
        return ctypes.CFUNCTYPE(c_char_p)((f"gemmsmith_{name}_pack_format", self.c))()


@cache
def kernel_of(name, arch="sm_90"):
    return draft(Workload.parse(WORKLOADS[name]), ARCHS[arch])


def run(*command, **variables):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment(**variables))


def build(*command):
    result = run(*command)
    assert result.returncode == 0, result.stdout + result.stderr


def build_library(functions, folder, *flags):
    write_folder(bundle_files(functions), folder)
    library = folder / "bundle.so"
    build("cc", *STRICT, "-O2", "-shared", "-fPIC", folder / "gemmsmith.c", *flags, "-ldl", "-lpthread", "-o", library)
    return library


def build_mock_driver(path):
    header = next(file.locate() for file in files("nvidia-cuda-runtime") if file.name == "cuda.h")
    source = Path(__file__).with_name("mock_driver.c")
    build("cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-I", header.parent, source, "-o", path)
    return path


def build_example(folder, lock, *options):
    flags = [f"-DCMAKE_{language}_FLAGS=-Wall -Wextra -Werror" for language in ("C", "CXX")]
    build("cmake", "-S", EXAMPLE, "-B", folder, f"-DGEMMSMITH_LOCK={lock}", *flags, *options)
    build("cmake", "--build", folder)
    return folder / "example"

"""Runs either launcher, and PyTorch's CPU tensors, on `mock_driver.c`."""

import ctypes
import random
import shutil
import struct
import threading
from contextlib import contextmanager
from typing import get_args

import pytest
from c_api import Library, build_library, kernel_of

from gemmsmith.tuner.manifest.format import Formula, Launch, Path, TensorMap, Word
from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.runtime import arrays, calls, driver

BUFFERS = ("a", "b", "d", "c", "bias", "a_scale", "b_scale", "workspace")
STREAM = 0x5000
SM_90, SM_80, OTHER_SM_90, SM_86, SM_87, SM_89, SM_103, SM_121 = range(8)  # the mock's devices

# The launcher opens the mock in place of libcuda.so.1, which leaves the rest of this process as it is.
REDIRECT = """
#include <string.h>
void *__real_dlopen(const char *, int);
const char *driver_path = "absent";
void *__wrap_dlopen(const char *name, int mode) {
  return strcmp(name, "libcuda.so.1") ? 0 : __real_dlopen(driver_path, mode);
}
"""


def invented(seed, arch="sm_90", buffers=BUFFERS, **fields):
    """A kernel with random launches, which use all that a manifest can say whatever today's schedules do."""
    rng = random.Random(seed)

    def formula():
        terms = tuple((rng.randint(1, 500), rng.choice([1, 3, 64])) for _ in range(rng.randint(0, 3)))
        return Formula(constant=rng.randint(1, 99), terms=terms, cap=rng.choice([None, None, 132]))

    def word():
        addressed = Word(buffer=rng.choice(buffers), value=formula() * (1 << 20))
        return rng.choice(
            [Word(), Word(value=formula()), addressed, Word(scalar=rng.choice(["alpha", "beta", "types"]))]
        )

    def tensor_map():
        return TensorMap(
            element=rng.choice(get_args(TensorMap.model_fields["element"].annotation)),
            swizzle=rng.choice(get_args(TensorMap.model_fields["swizzle"].annotation)),
            address=Word(buffer=rng.choice(buffers), value=formula()),
            **{name: [formula() for _ in range(count)] for name, count in (("dims", 3), ("strides", 2), ("box", 3))},
        )

    def launch():
        return Launch(
            function=rng.choice(["gemm", "repack", "reduce"]),
            blocks=formula(),
            threads=rng.choice([128, 384]),
            cluster=rng.choice([1, 2, 8]),
            shared_bytes=rng.choice([0, 1024, 200_000]),
            tensor_maps=[rng.choice([None, tensor_map(), tensor_map()]) for _ in range(rng.randint(0, 4))],
            words=[word() for _ in range(rng.randint(1, 20))],
        )

    changes = {
        "id": f"{seed:032x}",
        "arch": arch,
        "alignment": dict.fromkeys(BUFFERS, 16) | {"b": 2},
        "workspace_bytes": formula(),
        "paths": tuple(Path(m_multiple=multiple, launches=[launch() for _ in range(3)]) for multiple in (8, 2, 1)),
    }
    return Kernel(kernel_of("fused").manifest.model_copy(update=changes | fields), rng.randbytes(101), "")


def prescribed(kernel, launch, m, inputs, pdl):
    def word(field):
        if field.scalar in ("alpha", "beta"):
            return struct.pack("d", inputs[field.scalar])
        return struct.pack("q", field.value(m) + inputs.get(field.buffer or field.scalar, 0))

    def tensor_map(described):
        numbers = [formula(m) for formula in (*described.dims, *described.strides, *described.box)]
        return struct.pack(
            "8s8s9Q40x", described.element.encode(), word(described.address), *numbers, described.swizzle
        )

    config = [launch.blocks(m), launch.threads, launch.shared_bytes, launch.cluster, pdl, inputs["stream"]]
    maps = [tensor_map(source) if source else bytes(128) for source in launch.tensor_maps]
    return kernel.cubin, launch.function, config, [*maps, b"".join(map(word, launch.words))]


def build_redirected(functions, folder, *sources):
    (folder / "redirect.c").write_text(REDIRECT)
    return build_library(functions, folder, folder / "redirect.c", *sources, "-Wl,--wrap=dlopen")


class MockGpu:
    """A fresh copy of the mock, with a record of each launch."""

    def __init__(self, mock, folder):
        self.file = str(shutil.copy(mock, folder))
        self.mock, self.launches = ctypes.CDLL(self.file), []
        self.prescribed, self.during_launch = threading.local(), lambda words: None
        pointers = ctypes.POINTER(ctypes.c_uint64)
        self._callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p, pointers, pointers)(self._record)
        ctypes.c_void_p.in_dll(self.mock, "on_launch").value = ctypes.cast(self._callback, ctypes.c_void_p).value
        self.mock.use_device(SM_90)

    def variable(self, name):
        return ctypes.c_int.in_dll(self.mock, name)

    def expect(self, kernel, launches):
        """Only the manifest can say how many bytes each parameter has."""
        self.prescribed.kernel, self.prescribed.launches, self.prescribed.seen = kernel, iter(launches), []
        return self.prescribed.seen

    def _record(self, image, name, config, parameters):
        self.launches.append(name)
        if launch := next(getattr(self.prescribed, "launches", iter(())), None):
            sizes = [128] * len(launch.tensor_maps) + [8 * len(launch.words)]
            passed = [ctypes.string_at(parameters[index], size) for index, size in enumerate(sizes)]
            cubin = ctypes.string_at(image, len(self.prescribed.kernel.cubin))
            self.prescribed.seen.append((cubin, name.decode(), config[:6], passed))
            self.during_launch(passed[-1])

    @contextmanager
    def in_python(self):
        """Python's launcher calls the mock meanwhile, and nothing that it learns outlasts that."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(driver, "LIBRARY", self.file)
            patch.setattr(calls, "_launchers", {})
            _forget(driver)
            try:
                yield self
            finally:
                _forget(driver)

    @contextmanager
    def in_pytorch(self):
        """As well, a CPU tensor passes for one on GPU 0, whose current stream is STREAM."""
        import torch

        from gemmsmith.torch.operators import launch_cache, registry

        guards = torch._C._dynamo.guards
        with self.in_python(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(type(arrays.TORCH), "device", lambda *_: SM_90)
            patch.setattr(torch._C, "_cuda_getDevice", int, raising=False)
            patch.setattr(torch._C, "_cuda_getCurrentRawStream", [STREAM].__getitem__, raising=False)
            patch.setattr(guards, "_empty_strided_cuda", guards._empty_strided_cpu)
            patch.setattr(registry, "_registry", {})
            launch_cache.routes.clear()
            _forget(registry)
            try:
                yield self
            finally:
                launch_cache.routes.clear()
                _forget(registry)


class MockedLibrary(MockGpu, Library):
    """With a fresh copy of a C launcher from `build_redirected`."""

    def __init__(self, launcher, mock, folder):
        MockGpu.__init__(self, mock, folder)
        Library.__init__(self, shutil.copy(launcher, folder))
        self.path = ctypes.c_char_p.in_dll(self.c, "driver_path")
        self.path.value = self._file = self.file.encode()


def _forget(module):
    for value in vars(module).values():
        if "cache_clear" in dir(value):
            value.cache_clear()

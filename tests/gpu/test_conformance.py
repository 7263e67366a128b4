import ctypes

import numpy as np
import pytest
from conformance import batches, source
from cuda.bindings import driver as cu

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.codegen.compiler import compile_source
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.runtime.driver import ok

pytestmark = pytest.mark.gpu

BATCHES = batches()
SIZE = 1 << 16  # of each buffer


@pytest.mark.parametrize("name", BATCHES)
def test_each_instruction_does_what_its_record_means(name):
    import cupy

    probes, arch = BATCHES[name], ARCHS[driver.gpu(0).arch]
    if not probes[0].intrinsics[0].exists_on(arch):
        pytest.skip(f"not on {arch.name}")
    wrong, random = [], np.random.default_rng(0)
    with driver.current(0):
        module = ok(cu.cuModuleLoadData(compile_source(source(probes), arch).cubin))
        for index, probe in enumerate(probes):
            *buffers, expected = probe.data(random)
            memory = cupy.asarray(np.frombuffer(b"".join(buffer.ljust(SIZE, b"\0") for buffer in buffers), np.uint8))
            argument = (ctypes.c_uint64 * 4)(*(memory.data.ptr + i * SIZE for i in range(4)))
            parameters = (ctypes.c_void_p * 1)(ctypes.addressof(argument))
            function = ok(cu.cuModuleGetFunction(module, f"probe{index}".encode()))
            ok(cu.cuLaunchKernel(function, 1, 1, 1, probe.threads, 1, 1, 48 << 10, 0, ctypes.addressof(parameters), 0))
            if not memory.get()[3 * SIZE :].tobytes().startswith(expected):
                wrong.append([intrinsic.name for intrinsic in probe.intrinsics])
    assert not wrong

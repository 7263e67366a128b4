"""NVRTC, which needs no GPU and no driver."""

import re
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from cuda.bindings import nvrtc

from gemmsmith.intrins.arch import ARCHS, Arch
from gemmsmith.tuner.errors import GemmsmithError

# --minimal leaves out built-in headers that no kernel uses, and with them much of the time. The two warnings
# are about constants that a kernel does not need, and loops that a constant empties.
FLAGS = ("-std=c++20", "--minimal", "--ptxas-options=-v", "--no-cache", "--diag-suppress=177,186")


class CompileError(GemmsmithError):
    pass


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    log: str

    @property
    def registers(self) -> int:
        """For each thread of the main kernel, at launch."""
        return self._reported(r"Used (\d+) registers")

    @property
    def spilled_bytes(self) -> int:
        return self._reported(r"(\d+) bytes stack frame")

    def _reported(self, pattern: str) -> int:
        return max(map(int, re.findall(rf"entry function 'gemm\w*'.*?{pattern}", self.log, re.DOTALL)), default=0)


def _value(result: tuple[Any, ...]) -> Any:
    if int(result[0]):
        raise CompileError(f"NVRTC failed: {result[0].name}")
    return result[-1]


@cache
def compiler_version() -> str:
    _, major, minor = nvrtc.nvrtcVersion()
    return f"nvrtc {major}.{minor}"


def warm_up() -> None:
    """Part of a process's first compilation replaces its handlers of SIGTERM and SIGINT with one that exits."""
    compile_afresh('extern "C" __global__ void nothing() {}', ARCHS["sm_75"])


@lru_cache(maxsize=2048)  # about 60 KiB each
def compile_source(source: str, arch: Arch) -> Binary:
    return compile_afresh(source, arch)


def compile_afresh(source: str, arch: Arch) -> Binary:
    options = [option.encode() for option in (f"-arch={arch.compiler_target}", *FLAGS)]
    program = _value(nvrtc.nvrtcCreateProgram(source.encode(), b"gemm.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(_value(nvrtc.nvrtcGetProgramLogSize(program)))
        nvrtc.nvrtcGetProgramLog(program, log)
        text = log.decode(errors="replace").rstrip("\0")
        if int(status):
            raise CompileError(text)
        cubin = bytearray(_value(nvrtc.nvrtcGetCUBINSize(program)))
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return Binary(bytes(cubin), text)
    finally:
        nvrtc.nvrtcDestroyProgram(program)

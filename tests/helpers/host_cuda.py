"""Compiles a kernel's own files for the CPU."""

import ctypes
import re
import subprocess
from pathlib import Path

from gemmsmith.tuner.codegen.amalgamation import amalgamate
from gemmsmith.tuner.codegen.source import _generated

FOLDER = Path(__file__).parents[1] / "tuner" / "codegen"


def compiled_for_host(gemm, kernel_file, host_file, folder, replacements):
    """A library of both files. `replacements` give C++ for some assembly, in order, and no other is run."""
    source = amalgamate([kernel_file], _generated(gemm, None))
    for pattern, replacement in (replacements | {r"(?s)asm( volatile)?\(.*?\);": "{}"}).items():
        source = re.sub(pattern, replacement, source)
    source = (FOLDER / "host_cuda.h").read_text() + source + (FOLDER / host_file).read_text()
    command = ["c++", "-std=c++20", "-w", "-shared", "-fPIC", "-fno-gnu-unique", "-xc++", "-"]
    subprocess.run([*command, "-o", folder / "kernel.so"], input=source, text=True, check=True)
    return ctypes.CDLL(folder / "kernel.so")

"""Compiles in half the time, for tests that only ask whether something compiles.

NVRTC keeps some effects of `--Ofast-compile` for every later compilation in its process, which changes their machine
code. So the option is only ever given in a process of its own.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

from gemmsmith.tuner.codegen import compiler


def _skip_optimising():
    compiler.FLAGS += ("--Ofast-compile=max",)


@contextmanager
def quick_compiler():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _skip_optimising) as pool:
        yield lambda source, arch: pool.submit(compiler.compile_afresh, source, arch).result()

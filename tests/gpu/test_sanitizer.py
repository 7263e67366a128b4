"""compute-sanitizer's memcheck on a ragged shape for each family, with every array in an allocation of its own."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

FAMILIES = ["pin=mma", "pin=wmma a_layout=col", "pin=wgmma", "dtype=s8 pin=dp4a", "dtype=f32", "dtype=s4 pin=wmma*s4*"]
FAMILIES += [
    "sparse=b pin=mma_sp",
    "sparse=b pin=wgmma_sp",
    "a_dtype=f16 b_dtype=u4 group_size=32",
    "dtype=s4 b_layout=row",
]
CASES = [*(f"131x203x275 {family}" for family in FAMILIES), "5x1000x2056 pin=wgmma", "200x8x40000", "1000x1048x328"]
CASES += ["35x1029x512 b_layout=row pin=mma"]  # whose B ends in a full step of K


def run_every_case():
    import cupy
    import numpy as np
    from cases import parse

    from gemmsmith.intrins.arch import ARCHS
    from gemmsmith.tuner.runtime import driver
    from gemmsmith.tuner.runtime.launcher import Launcher
    from gemmsmith.tuner.space.draft import draft

    cupy.cuda.set_allocator(None)
    arch = ARCHS[driver.gpu(0).arch]
    with ThreadPoolExecutor() as pool, driver.current(0):
        for kernel in pool.map(lambda parsed: draft(parsed[0], arch, parsed[1]), map(parse, CASES)):
            manifest, w = kernel.manifest, kernel.manifest.workload
            sizes = {name: operand.total_bytes for name, operand in w.operands.items()}
            sizes |= {"workspace": max(1, manifest.workspace_bytes(w.m))}
            if manifest.pack:
                source, scales = w.n * w.k * (1 if w.group_size else 2), -(-w.k // 32) * w.n * 2
                sizes |= {"b": manifest.pack.bytes(w.m), "source": source, "scales": scales}
            arrays = {name: cupy.asarray(np.zeros(size, np.uint8)) for name, size in sizes.items()}
            arguments = {name: array.data.ptr for name, array in arrays.items()} | {"alpha": 1, "beta": 0}
            launcher = Launcher(manifest, kernel.cubin, 0)
            if manifest.pack:
                launcher.pack(w.m, arguments | {"packed": arguments["b"], "row_stride": w.k, "k_stride": 1}, 0)
            launcher.run(w.m, arguments, 0)
            cupy.cuda.Device().synchronize()
            print("ran", manifest.schedule.describe())


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer from the CUDA toolkit")
def test_memcheck_is_clean():
    script = (
        f"import sys, runpy; sys.path.append(sys.argv[1]); runpy.run_path(sys.argv[2])['{run_every_case.__name__}']()"
    )
    tool = ["compute-sanitizer", "--tool", "memcheck", "--report-api-errors", "no"]
    command = [*tool, sys.executable, "-c", script, str(Path(__file__).parents[1] / "helpers"), __file__]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert "ERROR SUMMARY: 0 errors" in result.stdout, result.stdout[:3000]
    assert result.stdout.count("ran ") == len(CASES), result.stderr

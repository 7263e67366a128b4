"""The host time of a call through the C launcher, driver included: python benchmarks/c_call.py

It depends on a kernel's launches and tensor maps and not on its speed, so drafts serve.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.bundle.files import bundle_files
from gemmsmith.tuner.bundle.write import write_folder
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.runtime.driver import attached_gpus
from gemmsmith.tuner.space.draft import draft
from gemmsmith.tuner.workload.fields import Workload

WORKLOADS = (
    {"m": 16, "n": 4096, "k": 4096, "dtype": "bf16"},
    {"m": 1024, "n": 1024, "k": 1024, "dtype": "bf16"},
    {"m": 1024, "n": 1024, "k": 1023, "dtype": "bf16"},  # repacked first
)


def measure(workload, arch):
    kernel, m = draft(workload, arch), workload.m
    launches = kernel.manifest.path(m).launches
    maps = sum(tensor_map is not None for launch in launches for tensor_map in launch.tensor_maps)
    size = max(workload.operand(name).total_bytes for name in "abd")
    with tempfile.TemporaryDirectory() as folder:
        write_folder(bundle_files({"gemm": [Entry(kernel, m)]}), Path(folder))
        sources = Path(__file__).resolve().with_suffix(".c"), "gemmsmith.c"
        subprocess.run(["cc", "-O2", "-I.", *sources, "-ldl", "-lpthread", "-o", "c_call"], cwd=folder, check=True)
        times = subprocess.check_output([f"{folder}/c_call", str(m), str(size)], text=True).strip()
    return f"{m}×{workload.n}×{workload.k}, launches {len(launches)}, tensor maps {maps}: {times}"


if __name__ == "__main__":
    if not (gpus := attached_gpus()):
        sys.exit("this needs an NVIDIA GPU")
    print(f"{gpus[0].name}, host µs a call")
    for fields in WORKLOADS:
        print(measure(Workload.parse(fields), ARCHS[gpus[0].arch]))

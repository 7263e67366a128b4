"""Races each stored kernel of a workload file against the draft for the same workload.

gemmsmith tune benchmarks/llm-bf16.csv && python benchmarks/drafts.py benchmarks/llm-bf16.csv
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.service.cli.options import Connection
from gemmsmith.service.imports.targets import read_targets
from gemmsmith.tuner.runtime.driver import gpu
from gemmsmith.tuner.search.tuning import Tuner
from gemmsmith.tuner.space.draft import draft


def connection():
    folder = os.environ.get("GEMMSMITH_DATA_DIR")
    return Connection(data_dir=folder and Path(folder), server=os.environ.get("GEMMSMITH_SERVER"))


def main(targets):
    workloads, arch = [workload for spec in read_targets(targets, {}) for workload in spec.workloads], gpu(0).arch
    with connection().open(workers=False) as client:
        tuned = [client.kernel(client.best(workload.fields(), arch=arch)) for workload in workloads]
    ratios = []
    with ThreadPoolExecutor() as pool, Tuner(gpu(0)) as tuner:
        for w, kernel, guess in zip(
            workloads, tuned, pool.map(lambda w: draft(w, ARCHS[arch]), workloads), strict=True
        ):
            best, guessed = tuner.race(w, [kernel, guess]).times_us
            ratios.append(guessed / best)
            print(f"{w.m}×{w.n}×{w.k}: the draft takes {ratios[-1]:.3f}× the time", flush=True)
    print(f"{gpu(0).name}: {geometric_mean(ratios):.3f}× in geometric mean, and {max(ratios):.3f}× at worst")


if __name__ == "__main__":
    main(sys.argv[1:])

"""Times every legal schedule of a workload on the GPU, for replay_search.py.

python benchmarks/record_search.py NAME...
"""

import csv
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from itertools import islice
from pathlib import Path

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.codegen.build import build
from gemmsmith.tuner.codegen.target import Target
from gemmsmith.tuner.runtime.driver import gpu
from gemmsmith.tuner.search.tuning import Tuner
from gemmsmith.tuner.space.legal import build_space
from gemmsmith.tuner.workload.fields import Workload

FOLDER = Path(__file__).with_name("recorded")
# None is in a benchmark set, and the cost model's constants are never set from these timings.
WORKLOADS = {
    "uncut": {"m": 8, "n": 5120, "k": 5120, "dtype": "bf16"},
    "small_batch": {"m": 96, "n": 3584, "k": 3584},
    "prefill": {"m": 700, "n": 2816, "k": 2048, "dtype": "bf16"},
    "large": {"m": 3000, "n": 3072, "k": 3072, "b_layout": "row"},
    "fp8": {"m": 200, "n": 4608, "k": 3584, "dtype": "e4m3"},
    "misaligned": {"m": 777, "n": 1531, "k": 1290},
}
BATCH_SIZE, ROUNDS = 64, 5


def timed(tuner, workload):
    """The draft runs in every batch, which puts them all on one scale."""
    arch = ARCHS[tuner.gpu.arch]
    space = build_space(workload, Target(arch, tuner.gpu.multiprocessors))
    space.open_all()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        kernels = pool.map(partial(build, workload, arch), space)
        draft = next(kernels)
        (pace,) = tuner.race(workload, [draft], spacing="alternately").times_us
        yield draft, pace
        while batch := list(islice(kernels, BATCH_SIZE)):
            now, *times = tuner.race(workload, [draft, *batch], ROUNDS, spacing="alternately").times_us
            yield from zip(batch, (time * pace / now for time in times), strict=True)


def main(names):
    with Tuner(gpu(0)) as tuner:
        for name in names:
            times = timed(tuner, Workload.parse(WORKLOADS[name]))
            rows = [asdict(kernel.manifest.schedule) | {"time_us": round(time, 3)} for kernel, time in times]
            with (FOLDER / f"{name}.csv").open("w", newline="") as file:
                writer = csv.DictWriter(file, rows[0], lineterminator="\n")
                writer.writeheader()
                writer.writerows({k: int(v) if isinstance(v, bool) else v for k, v in row.items()} for row in rows)
            print(f"{name}: {len(rows)} schedules, on {tuner.gpu.name}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])

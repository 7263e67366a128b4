"""Times the schedules of a workload on the GPU, for replay_search.py.

python benchmarks/record_search.py NAME...
"""

import csv
import sys
from dataclasses import asdict
from pathlib import Path

from gemmsmith.intrins.arch import ARCHS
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
    "odd_pitch": {"m": 48, "n": 5003, "k": 3072, "b_layout": "row"},
}
BATCH_SIZE, ROUNDS = 64, 5


def timed(tuner, workload, whole):
    """Those that a search starts with, or the `whole` space. The draft runs in each batch, to put all on one scale."""
    arch = ARCHS[tuner.gpu.arch]
    space = build_space(workload, Target(arch, tuner.gpu.multiprocessors))
    if whole:
        space.open_all()
    draft, *others = tuner.compiled(workload, list(space))
    (pace,) = tuner.race(workload, [draft], spacing="alternately").times_us
    yield draft, pace
    for first in range(0, len(others), BATCH_SIZE):
        batch = others[first : first + BATCH_SIZE]
        now, *times = tuner.race(workload, [draft, *batch], ROUNDS, spacing="alternately").times_us
        yield from zip(batch, (time * pace / now for time in times), strict=True)


def main(names):
    with Tuner(gpu(0)) as tuner:
        for name in names:
            times = timed(tuner, Workload.parse(WORKLOADS[name]), whole=name == "uncut")
            rows = [asdict(kernel.manifest.schedule) | {"time_us": round(time, 3)} for kernel, time in times]
            with (FOLDER / f"{name}.csv").open("w", newline="") as file:
                writer = csv.DictWriter(file, rows[0], lineterminator="\n")
                writer.writeheader()
                writer.writerows({k: int(v) if isinstance(v, bool) else v for k, v in row.items()} for row in rows)
            print(f"{name}: {len(rows)} schedules, on {tuner.gpu.name}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])

"""Times every schedule of six workloads on the GPU, for replay_search.py.

python benchmarks/record_search.py [NAME...]
"""

import csv
import sys
import time
from dataclasses import asdict
from pathlib import Path

from gemmsmith.tuner.runtime.driver import gpu
from gemmsmith.tuner.search.tuning import Budget, Task, Tuner
from gemmsmith.tuner.workload.fields import Workload

FOLDER = Path(__file__).with_name("recorded")
# None is in a benchmark set, and the cost model's constants are never set from these timings.
WORKLOADS = {
    "decode": {"m": 8, "n": 5120, "k": 5120, "dtype": "bf16"},
    "small_batch": {"m": 96, "n": 3584, "k": 3584},
    "prefill": {"m": 700, "n": 2816, "k": 2048, "dtype": "bf16"},
    "large": {"m": 3000, "n": 3072, "k": 3072, "b_layout": "row"},
    "fp8": {"m": 200, "n": 4608, "k": 3584, "dtype": "e4m3"},
    "misaligned": {"m": 777, "n": 1531, "k": 1290},
}


def main(names):
    with Tuner(gpu(0)) as tuner:
        for name in names:
            trials = tuner.search(Task(Workload.parse(WORKLOADS[name]), budget=Budget(trials=10**6)), time.monotonic())
            rows = [asdict(trial.schedule) | {"time_us": trial.time_us and round(trial.time_us, 3)} for trial in trials]
            with (FOLDER / f"{name}.csv").open("w", newline="") as file:
                writer = csv.DictWriter(file, rows[0], lineterminator="\n")
                writer.writeheader()
                writer.writerows({k: int(v) if isinstance(v, bool) else v for k, v in row.items()} for row in rows)
            failed = sum(trial.outcome != "ok" for trial in trials)
            print(f"{name}: {len(trials)} schedules, {failed} failed, on {tuner.gpu.name}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or WORKLOADS)

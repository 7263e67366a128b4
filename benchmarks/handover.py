"""How soon a cancel frees a GPU, and how long one idles between two jobs, with the tests' stand-in for it.

PYTHONPATH=tests/helpers python benchmarks/handover.py
"""

import time
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from fleet import Fleet, children
from postgres import Postgres
from support import eventually

PLAIN = {"n": 64, "k": 64, "dtype": "f32"}
TIMES = 10


def cancel_s(fleet, host):
    """Until the process that holds the GPU, stuck in a call, has gone."""
    job_id = fleet.submit(PLAIN | {"m": 1000}, trials=1)
    (pid,) = eventually(lambda: [child for worker in host.workers() for child in children(worker)])
    time.sleep(1)
    began = time.monotonic()
    fleet.request("DELETE", f"/v1/jobs/{job_id}")
    while Path(f"/proc/{pid}").exists():
        time.sleep(0.005)
    return time.monotonic() - began


def gaps_s(fleet):
    jobs = [fleet.ended(job) for job in [fleet.submit(PLAIN | {"m": 2 + m}, trials=2) for m in range(TIMES + 1)]]
    at = datetime.fromisoformat
    return [(at(then["started_at"]) - at(first["finished_at"])).total_seconds() for first, then in pairwise(jobs)]


def main():
    with TemporaryDirectory() as scratch, Postgres() as postgres, Fleet(Path(scratch), postgres.database()) as fleet:
        fleet.add_api()
        host = fleet.add_gpu(hangs_at_m=1000)
        for name, seconds in (("cancel", [cancel_s(fleet, host) for _ in range(TIMES)]), ("gap", gaps_s(fleet))):
            print(f"{name}: median {median(seconds):.2f} s, longest {max(seconds):.2f} s")


if __name__ == "__main__":
    main()

"""Tunes a range of M, and races its function against kernels tuned for values in between.

python benchmarks/ranges.py [TRIALS [N K]]

TRIALS is the budget for each point of the range. The rivals always have the default.
"""

import sys

from drafts import connection

from gemmsmith.service.cli.jobs import follow
from gemmsmith.tuner.runtime.driver import gpu
from gemmsmith.tuner.search.tuning import Tuner

RANGE, PROBES = "1..8192", (3, 24, 100, 700, 3000)


def main(trials=None, n=4096, k=4096):
    fields = {"n": n, "k": k, "dtype": "bf16"}
    with connection().open(workers=True) as client:
        jobs = [client.submit(fields | {"m": RANGE}, budget={"trials": trials})]
        whole, *probes = follow(client, jobs + [client.submit(fields | {"m": m}) for m in PROBES])
        print("worst speedups:", {span.label: span.speedup for span in whole.spans})
        chosen = [next(span.kernel_id for span in whole.spans if m <= span.max_m) for m in PROBES]
        pairs = [
            [client.kernel(client.manifest(each)) for each in (kernel_id, job.kernel_id)]
            for kernel_id, job in zip(chosen, probes, strict=True)
        ]
    with Tuner(gpu(0)) as tuner:
        for served, own in pairs:
            times = tuner.race(own.manifest.workload, [served, own]).times_us
            print(
                f"M = {own.manifest.workload.m}: the kernel for {served.manifest.workload.m} takes "
                f"{times[0]:.1f} µs, {times[0] / times[1]:.3f}× the time of its own, on {gpu(0).name}"
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

"""Races functions that were tuned for a range of M against kernels tuned for values in between.

python benchmarks/models.py llama --workloads llama.json
time gemmsmith tune llama.json
python benchmarks/ranges.py llama.json
"""

import sys
from statistics import geometric_mean

from drafts import connection

from gemmsmith.service.client.progress import follow
from gemmsmith.service.imports.targets import read_targets
from gemmsmith.tuner.runtime.driver import gpu
from gemmsmith.tuner.search.tuning import Tuner

PROBES = (3, 24, 100, 700, 3000)


def main(targets):
    specs, rivals = read_targets(targets, {}), {}
    with connection().open(workers=True) as client:
        wholes = follow(client, [client.submit(spec.fields()) for spec in specs])
        probes = [[client.submit(spec.fields() | {"m": m}) for m in PROBES] for spec in specs]
        for spec, whole, jobs in zip(specs, wholes, probes, strict=True):
            for m, probe in zip(PROBES, follow(client, jobs), strict=True):
                ids = next(span.kernel_id for span in whole.spans if m <= span.max_m), probe.kernel_id
                rivals[spec.name, m] = [client.kernel(client.manifest(kernel_id)) for kernel_id in ids]

    print(f"The range's time over that of a kernel tuned for M = {PROBES}, on {gpu(0).name}")
    ratios = []
    with Tuner(gpu(0)) as tuner:
        for spec in specs:
            for served, own in (rivals[spec.name, m] for m in PROBES):
                times = tuner.race(own.manifest.workload, [served, own], spacing="alternately").times_us
                ratios.append(times[0] / times[1])
            print(spec.name, *(f"{ratio:.3f}" for ratio in ratios[-len(PROBES) :]), flush=True)
    print(f"geometric mean: {geometric_mean(ratios):.4f}")


if __name__ == "__main__":
    main(sys.argv[1:])

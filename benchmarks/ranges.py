"""Races functions that were tuned for a range of M at values of M that they were not tuned for.

python benchmarks/ranges.py [FILE ...] [--against cublaslt|tuned] [--count 40] [--seed 0] [--trials N]

The default file has Llama-3-8B's layers, in bf16 and in block FP8, for M = 1..8192. It tunes what the store lacks.

Against cuBLASLt, each function is raced at random values of M: with a small kernel between launches, as its spans were,
and back to back. A span's excess is how much more it claims than the first of those races gives.
Against `tuned`, each is raced at a few fixed values of M, and the rival is a kernel that was tuned for that M.
"""

import argparse
import random
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from drafts import connection

from gemmsmith.service.client.progress import follow
from gemmsmith.service.imports.targets import read_targets
from gemmsmith.tuner.manifest.span import Span
from gemmsmith.tuner.runtime.driver import gpu
from gemmsmith.tuner.search.tuning import Tuner

PROBES = (3, 24, 100, 700, 3000)
LEAST_SPEEDUP, MOST_EXCESS = 0.97, 0.03  # the summary counts the races beyond these


@dataclass(frozen=True)
class Sample:
    name: str
    m: int
    span: Span
    speedup: float
    back_to_back: float

    @property
    def excess(self):
        return self.span.speedup / self.speedup - 1

    @property
    def place(self):
        return f"{self.name} at M = {self.m}"


def tuned(client, workloads, trials):
    jobs = follow(client, [client.submit(fields, arch=gpu(0).arch, budget={"trials": trials}) for fields in workloads])
    for fields, job in zip(workloads, jobs, strict=True):
        if job.state != "succeeded":
            sys.exit(f"tuning {fields['name']} {job.state}: {job.error}")
    return jobs


def spans_of(client, specs, trials):
    jobs = tuned(client, [spec.fields() for spec in specs], trials)
    if not all(job.spans for job in jobs):
        sys.exit("some stored kernels have no spans, and no worker has a GPU to race them on")
    return {spec: job.spans for spec, job in zip(specs, jobs, strict=True)}


def kernel(client, kernel_id):
    return client.kernel(client.manifest(kernel_id))


def span_at(spans, m):
    return next((span for span in spans if m <= span.max_m), spans[-1])


def against_cublaslt(specs, options):
    with connection().open(workers=True) as client:  # whose workers leave the GPU before the races
        functions = spans_of(client, specs, options.trials)
        kernels = {span.kernel_id: kernel(client, span.kernel_id) for spans in functions.values() for span in spans}

    print(f"Speedups over tuned cuBLASLt on {gpu(0).name}, with seed {options.seed}")
    print(f"{'function':<16}{'M':>7}{'speedup':>9}{'back to back':>14}{'span':>13}{'claims':>8}{'excess':>8}  rival")
    samples = []
    with Tuner(gpu(0)) as tuner:
        for spec, spans in functions.items():
            covered = range(spans[0].min_m, spans[-1].max_m + 1)
            with tuner.working():
                for m in sorted(random.Random(options.seed).sample(covered, min(options.count, len(covered)))):
                    span = span_at(spans, m)
                    samples.append(raced(tuner, spec, m, span, kernels[span.kernel_id]))
    for spec in specs:
        summarise(spec.name, [sample for sample in samples if sample.name == spec.name])
    summarise("all", samples)


def raced(tuner, spec, m, span, served):
    workload = spec.workloads[0].replace(m=m)
    races = [tuner.race(workload, [served], baseline=True, spacing=spacing) for spacing in ("always", "never")]
    if not (span.speedup and races[0].baseline_us):
        sys.exit(f"{spec.name} has no baseline at M = {m}; try --against tuned")
    sample = Sample(spec.name, m, span, *(race.baseline_us / race.times_us[0] for race in races))
    print(
        f"{spec.name:<16}{m:>7}{sample.speedup:>9.3f}{sample.back_to_back:>14.3f}"
        f"{span.label:>13}{span.speedup:>8.3f}{sample.excess:>+8.1%}  {races[0].baseline}"
        + " (another process used the GPU)"
        * any(race.contended for race in races),
        flush=True,
    )
    return sample


def summarise(title, samples):
    slowest = min(samples, key=lambda sample: sample.speedup)
    unspaced = min(samples, key=lambda sample: sample.back_to_back)
    kindest = max(samples, key=lambda sample: sample.excess)
    slow = sum(sample.speedup < LEAST_SPEEDUP for sample in samples)
    excessive = sum(sample.excess > MOST_EXCESS for sample in samples)
    print(f"\n{title}: {geometric_mean(sample.speedup for sample in samples):.3f} in the mean of {len(samples)} races")
    print(f"  worst speedup: {slowest.speedup:.3f}, for {slowest.place}; {slow} below {LEAST_SPEEDUP}")
    print(f"  worst back to back: {unspaced.back_to_back:.3f}, for {unspaced.place}")
    print(f"  greatest excess: {kindest.excess:+.1%}, for {kindest.place}; {excessive} above {MOST_EXCESS:.0%}")


def against_tuned(specs, options):
    rivals = {}
    with connection().open(workers=True) as client:
        for spec, spans in spans_of(client, specs, options.trials).items():
            probes = tuned(client, [spec.fields() | {"m": m} for m in PROBES], options.trials)
            for m, probe in zip(PROBES, probes, strict=True):
                ids = span_at(spans, m).kernel_id, probe.kernel_id
                rivals[spec.name, m] = [kernel(client, kernel_id) for kernel_id in ids]

    print(f"The range's time over that of a kernel tuned for M = {PROBES}, on {gpu(0).name}")
    ratios = []
    with Tuner(gpu(0)) as tuner:
        for spec in specs:
            for served, own in (rivals[spec.name, m] for m in PROBES):
                times = tuner.race(own.manifest.workload, [served, own], spacing="alternately").times_us
                ratios.append(times[0] / times[1])
            print(spec.name, *(f"{ratio:.3f}" for ratio in ratios[-len(PROBES) :]), flush=True)
    print(f"geometric mean: {geometric_mean(ratios):.4f}")


def main(arguments=None):
    comparisons = {"cublaslt": against_cublaslt, "tuned": against_tuned}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", default=[str(Path(__file__).with_suffix(".csv"))], metavar="FILE")
    parser.add_argument("--against", choices=comparisons, default="cublaslt")
    parser.add_argument("--count", type=int, default=40, help="random values of M for each function")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trials", type=int, help="candidates for each M")
    options = parser.parse_args(arguments)
    if options.count < 1:
        parser.error("--count should be at least 1")
    comparisons[options.against](read_targets(options.targets, {}), options)


if __name__ == "__main__":
    main()

"""Times a GEMM with a residual and a row sum beside the plain GEMM, each tuned by itself, in bf16 at N = K = 4096.

python benchmarks/epilogue_cost.py [--m 16,4096] [--trials N]

The two take shuffled turns in one race, as graphs of launches on operands that are not in L2. A time includes every
launch of a call. The second figure has a small ordinary kernel between calls, as a model has.
"""

import argparse
from functools import partial

from gemmsmith.torch.tuning_client import obtain
from gemmsmith.tuner.measure.harness import Buffer, Harness
from gemmsmith.tuner.measure.timing import Rotation, capture, launch_counts, race
from gemmsmith.tuner.runtime.function import calls_of
from gemmsmith.tuner.workload.spec import Spec

ROUNDS = 41
EPILOGUES = {"plain": None, "fused": "d[m, n] = acc + residual[m, n]; squares[m] = row_sum(d * d)"}


def replay_of(harness, function, m, count):
    launcher = calls_of(function).launcher(harness.gpu.index, m)
    rotation = Rotation(harness, launcher.manifest.workload.replace(m=m), count)
    workspace = Buffer(harness, launcher.manifest.workspace_bytes(m))

    def call(arguments):
        launcher.run(m, arguments | {"workspace": workspace.address}, harness.stream)

    return partial(capture, harness, call, rotation.sets, keeps=(rotation, workspace))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--m", default="16,4096")
    parser.add_argument("--trials", type=int, help="candidates for each M")
    options = parser.parse_args()
    sizes = {"m": options.m, "n": 4096, "k": 4096, "dtype": "bf16"}
    specs = [Spec.parse(sizes | {"name": name, "epilogue": text}) for name, text in EPILOGUES.items()]
    functions, harness = obtain(specs, trials=options.trials).functions, Harness(0)
    print(harness.gpu.name)
    for workload in specs[0].workloads:
        count = launch_counts(workload)[1]
        replays = {name: replay_of(harness, functions[name], workload.m, count) for name in EPILOGUES}
        for spacing, note in (("never", "back to back"), ("always", "with a kernel between")):
            times = race(harness, {name: replay(spacing=spacing) for name, replay in replays.items()}, ROUNDS)
            plain, fused = times["plain"], times["fused"]
            cost = f"{fused / plain:.3f}×, {fused - plain:+.2f} µs"
            print(f"M = {workload.m}, {note}: {plain:.2f} and {fused:.2f} µs; {cost}")


if __name__ == "__main__":
    main()

"""The host time of an eager call from Python.

python benchmarks/call_overhead.py [BUNDLE] [--name FUNCTION]
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time

import cupy
import ml_dtypes
import torch

import gemmsmith
import gemmsmith.torch
from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.tuner.manifest.format import Manifest
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.runtime import tensor_maps

# Ours, PyTorch's own, and the most that the one should take of the other's time.
GOALS = (
    ("function, PyTorch, out=", "torch.nn.functional.linear", 0.5),
    ("swapped layer, [m, k]", "torch.nn.Linear, [m, k]", 0.6),
    ("swapped layer, [1, m, k]", "torch.nn.Linear, [1, m, k]", 0.6),
)
SMALL = "16x512x512"
ROUNDS = 25
CALLS = 100  # too few to fill the driver's queue, so that no call waits for the GPU


def tune_small():
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "gemmsmith", "tune", SMALL, "--trials", "2", "--out", folder], check=True)
        return gemmsmith.load(folder)


def untimed(function):
    """The same kernels without their races, so that `swap` takes them even where cuBLASLt won."""
    entries = [Entry(kernel.labelled(speedup=None), max_m) for kernel, max_m in function._entries]
    return gemmsmith.Function(function.name, entries)


def shifted(count, *tensors):
    """Sets of tensors like these, each 128 elements further into memory than the one before."""
    stores = [tensor.new_zeros(tensor.numel() + 128 * count) for tensor in tensors]
    return [
        [
            store.as_strided(tensor.shape, tensor.stride(), 128 * index)
            for tensor, store in zip(tensors, stores, strict=True)
        ]
        for index in range(count)
    ]


def ways_to_call(function, w):
    name = DTYPES[w.a_dtype].array
    if DTYPES[w.a_dtype].bits < 16:
        sys.exit(f"{function.name} is not a linear layer of 16 bits or more; choose another with --name")
    dtype = getattr(torch, name)
    plain, swapped = (torch.nn.Linear(w.k, w.n, bias=False, device="cuda", dtype=dtype) for _ in range(2))
    if not gemmsmith.torch.swap(swapped, {function.name: untimed(function)})[0].swapped:
        sys.exit(f"{function.name} is not a plain linear layer without bias; choose another with --name")
    operator = gemmsmith.torch.Operator(function)

    shapes = (w.m, w.k), (w.n, w.k), (w.m, w.n)
    a, weight, d = (torch.zeros(shape, dtype=dtype, device="cuda") for shape in shapes)
    cupy_a, cupy_weight, cupy_d = (cupy.zeros(shape, getattr(ml_dtypes, name, name)) for shape in shapes)
    b, cupy_b, tokens = weight.T, cupy_weight.T, a[None]
    # As the layers of a model do; then more addresses than the launcher remembers; then two values of M in turn.
    recurring, unseen = (itertools.cycle(shifted(count, a, b, d)) for count in (32, 3 * tensor_maps.SLOTS))
    alternating = itertools.cycle([(a, b, d), (a[1:], b, d[1:])] if w.m > 1 else [(a, b, d)])

    def with_next(operands):
        a, b, d = next(operands)
        function(a, b, out=d)

    return {
        "function, PyTorch, out=": lambda: function(a, b, out=d),
        "  32 sets of addresses": lambda: with_next(recurring),
        "  new addresses every call": lambda: with_next(unseen),
        "  another M every call": lambda: with_next(alternating),
        "function, PyTorch": lambda: function(a, b),
        "function, CuPy, out=": lambda: function(cupy_a, cupy_b, out=cupy_d),
        "function, CuPy": lambda: function(cupy_a, cupy_b),
        "gemmsmith.torch.Operator": lambda: operator(a, b),
        "swapped layer, [m, k]": lambda: swapped(a),
        "swapped layer, [1, m, k]": lambda: swapped(tokens),
        "torch.nn.functional.linear": lambda: torch.nn.functional.linear(a, weight),
        "torch.nn.Linear, [m, k]": lambda: plain(a),
        "torch.nn.Linear, [1, m, k]": lambda: plain(tokens),
    }


def host_microseconds(call):
    call()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


@torch.inference_mode()
def report(function):
    manifest = Manifest.model_validate(function.dispatch[0]["manifest"])
    w, calls = manifest.workload, ways_to_call(function, manifest.workload)
    rounds = [[host_microseconds(call) for call in calls.values()] for _ in range(ROUNDS)]
    launches = manifest.path(w.m).launches
    print(f"{torch.cuda.get_device_name()}, {w.m}×{w.n}×{w.k} {w.a_dtype}, PyTorch {torch.__version__}")
    maps = sum(tensor_map is not None for launch in launches for tensor_map in launch.tensor_maps)
    print(f"launches a call: {len(launches)}; tensor maps: {maps}; workspace: {manifest.workspace_bytes(w.m)} bytes")
    print(f"{'host µs a call':28}{'median':>8}{'least':>8}")
    medians = {}
    for label, times in zip(calls, zip(*rounds, strict=True), strict=True):
        medians[label] = statistics.median(times)
        print(f"{label:28}{medians[label]:8.1f}{min(times):8.1f}")
    for ours, theirs, goal in GOALS:
        print(f"{ours} takes {medians[ours] / medians[theirs]:.2f}× the time of {theirs}; the goal is {goal}×")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", nargs="?", help=f"a bundle folder (default: tune {SMALL} in two trials)")
    parser.add_argument("--name", help="a function of the bundle that is a plain linear layer (default: the first)")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU and a CUDA build of PyTorch")
    bundle = gemmsmith.load(options.bundle) if options.bundle else tune_small()
    name = options.name or next(iter(bundle))
    if name not in bundle:
        parser.error(f"the bundle has no {name}, only {', '.join(bundle)}")
    report(bundle[name])


if __name__ == "__main__":
    main()

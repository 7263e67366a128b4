"""Races a swapped nn.Linear against a stock one in CUDA graphs, at tuned values of M and far from them.

gemmsmith tune 1,16,2048x4096x4096 --dtype bf16 --name o --out kernels
python benchmarks/swapped_layer.py kernels [--name FUNCTION] [--m 1,48] [--unspaced]

Both sides use the same weights, rotated through at least 160 MB so that no call finds its own in L2. A small kernel
runs before each call, as in a model, and its time is counted on both sides; --unspaced leaves it out.
"""

import argparse
import copy
import random
from statistics import median

import torch

import gemmsmith
import gemmsmith.torch
from gemmsmith.torch.operators import registry
from gemmsmith.tuner.runtime.function import calls_of

ROTATION_BYTES = 160 << 20
CALLS = 24  # in a graph at the least, so that its start and end count for little
ROUNDS = 31
TYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}


def layers_for(workload):
    n, k, dtype = workload["n"], workload["k"], TYPES[workload["a_dtype"]]
    count = max(2, -(-ROTATION_BYTES // (n * k * dtype.itemsize)))
    return torch.nn.ModuleList(torch.nn.Linear(k, n, workload["bias"], "cuda", dtype) for _ in range(count))


def capture(layers, x, spaced):
    """The graph, and how many calls it makes."""
    calls, counter = list(layers) * -(-CALLS // len(layers)), torch.zeros(32, device="cuda")
    calls[0](x)  # loads its kernel
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for layer in calls:
            if spaced:
                counter.add_(1)
            layer(x)
    return graph, len(calls), counter


def race(graphs):
    """The median microseconds of a call in each. Clocks drift under load, so the order is shuffled."""
    order, events = list(range(len(graphs))), [[] for _ in graphs]
    for _ in range(ROUNDS):
        random.shuffle(order)
        for index in order:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            graphs[index][0].replay()
            end.record()
            events[index].append((start, end))
    torch.cuda.synchronize()
    return [
        1000 * median(start.elapsed_time(end) for start, end in pairs) / graph[1]
        for pairs, graph in zip(events, graphs, strict=True)
    ]


def server_of(layer, function, m):
    if not (hasattr(layer, "gemmsmith_key") and registry.choose(layer.gemmsmith_key, 0, m).pays):
        return "PyTorch"
    return f"the kernel for M = {calls_of(function).launcher(0, m).manifest.workload.m}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("--name", help="default: the bundle's first function")
    parser.add_argument("--m", default="1,16,48,100,700,2048,5000")
    parser.add_argument("--unspaced", action="store_true")
    options = parser.parse_args()

    bundle = gemmsmith.load(options.bundle)
    function = bundle[options.name or next(iter(bundle))]
    stock = layers_for(function.dispatch[0]["manifest"]["workload"])
    swapped = torch.nn.ModuleList(copy.copy(layer) for layer in stock)
    print(gemmsmith.torch.swap(swapped, {function.name: function})[0].reason)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, medians of {ROUNDS} rounds")
    with torch.inference_mode():
        for m in map(int, options.m.split(",")):
            x = torch.randn(m, stock[0].in_features, device="cuda", dtype=stock[0].weight.dtype)
            torch.testing.assert_close(swapped[0](x), stock[0](x), rtol=0.02, atol=0.02)
            theirs, ours = race([capture(layers, x, not options.unspaced) for layers in (stock, swapped)])
            print(
                f"M = {m:5}: stock {theirs:7.2f} µs, swapped {ours:7.2f} µs, {theirs / ours:.3f}×, "
                f"served by {server_of(swapped[0], function, m)}"
            )


if __name__ == "__main__":
    main()

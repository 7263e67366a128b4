"""Times a layer's function against vLLM's own method, as a step of the engine would meet them.

Each side is a CUDA graph of several calls, with a small kernel between them in the place of a norm. The calls use
copies of the weights, or other routings, so that none finds its weights in L2. The sides take turns, in both orders.
"""

from collections.abc import Callable, Iterable, Sequence
from statistics import median

import torch

from gemmsmith.models.layers import Module
from gemmsmith.tuner.workload.operand import ceil_div
from gemmsmith.vllm.site import Inputs, Method, Site, twin

_COLD_BYTES = 128 << 20  # twice any L2
_FEWEST_CALLS, _MOST_CALLS = 4, 16  # in a graph
_ROUNDS = 12


def speedups(site: Site, our_layer: Module, sizes: Iterable[int]) -> dict[int, float]:
    """vLLM's time over ours, at each M."""
    sides = [(site.stock, _copies(site.layer))]
    sides.append((site.ours, sides[0][1] if our_layer is site.layer else _copies(our_layer)))
    calls, random = max(_FEWEST_CALLS, len(sides[0][1])), torch.Generator(site.device).manual_seed(0)
    evicting = torch.zeros(_COLD_BYTES, dtype=torch.uint8, device=site.device).view(torch.float32)
    found = {}
    for m in sizes:
        x = torch.randn(m, site.workload.k, generator=random, device=site.device, dtype=site.layer.params_dtype)
        inputs = [site.inputs(x, random) for _ in range(calls)]
        stock, ours = _times([_graph(method, layers, inputs) for method, layers in sides], evicting.sum)
        found[m] = stock / ours
    return found


def _copies(layer: Module) -> list[Module]:
    own = dict(layer.named_parameters(recurse=False))
    count = min(_MOST_CALLS, ceil_div(_COLD_BYTES, sum(parameter.nbytes for parameter in own.values())))
    return [layer, *(twin(layer, {name: own[name].data.clone() for name in own}) for _ in range(count - 1))]


def _graph(method: Method, layers: Sequence[Module], inputs: Sequence[Inputs]) -> torch.cuda.CUDAGraph:
    between = inputs[0][0].new_zeros(1024)

    def run() -> None:
        for index, given in enumerate(inputs):
            between.zero_()
            method(layers[index % len(layers)], *given)

    run()  # which compiles and allocates what a capture cannot
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="relaxed"):
        run()
    return graph


def _times(graphs: Sequence[torch.cuda.CUDAGraph], evict: Callable[[], object]) -> list[float]:
    events: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in graphs]
    for turn in range(_ROUNDS):
        for graph, pairs in list(zip(graphs, events, strict=True))[:: 1 if turn % 2 else -1]:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            evict()
            start.record()
            graph.replay()
            end.record()
            pairs.append((start, end))
    torch.cuda.synchronize()
    return [median(start.elapsed_time(end) for start, end in pairs) for pairs in events]

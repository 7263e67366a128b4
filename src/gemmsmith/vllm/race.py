"""Times a layer's function against vLLM's own method. Experts get other routings, as well as other weights."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice

import torch

from gemmsmith.models.layers import Module
from gemmsmith.torch import races
from gemmsmith.vllm.norms import NormSite, native_add_norm
from gemmsmith.vllm.site import Site


def speedups(site: Site, our_layer: Module, sizes: Iterable[int]) -> dict[int, float]:
    """vLLM's time over ours, at each M."""
    sides = [(site.stock, _copies(site.layer))]
    sides.append((site.ours, sides[0][1] if our_layer is site.layer else _copies(our_layer)))
    calls, random = max(races.FEWEST_CALLS, len(sides[0][1])), torch.Generator(site.device).manual_seed(0)
    found = {}
    for m in sizes:
        x = torch.randn(m, site.workload.k, generator=random, device=site.device, dtype=site.layer.params_dtype)
        inputs = [site.inputs(x, random) for _ in range(calls)]
        stock, ours = (
            [partial(method, layer, *given) for layer, given in zip(cycle(layers), inputs)] for method, layers in sides
        )
        found[m] = races.speedup(stock, ours, site.device)
    return found


@contextmanager
def _leaving_cache_folders_open() -> Iterator[None]:
    """Inductor fixes them when it first compiles. A start that races must end up with the same as one that does not."""
    unset = {"TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"} - os.environ.keys()
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)


@_leaving_cache_folders_open()
def norm_speedups(site: NormSite, sizes: Iterable[int]) -> dict[int, float]:
    """The time of the two layers as they were taken, with Inductor's code for the norm between them, over ours.

    The largest M comes first, since vLLM too has Inductor write its code for that.
    """
    device, copies = site.before.device, [_copies(site.before.layer), _copies(site.after.layer)]
    pairs = list(islice(zip(*map(cycle, copies), strict=True), max(races.FEWEST_CALLS, *map(len, copies))))
    sides = partial(site.unfused, torch.compile(native_add_norm, fullgraph=True)), site.fused
    random, found = torch.Generator(device).manual_seed(0), {}
    for m in sorted(sizes, reverse=True):
        x = torch.randn(m, site.before.workload.k, generator=random, device=device, dtype=torch.bfloat16)
        inputs = site.inputs(x, random)
        unfused, fused = ([partial(side, layers, *inputs) for layers in pairs] for side in sides)
        found[m] = races.speedup(unfused, fused, device)
    return found


def _copies(layer: Module) -> list[Module]:
    count = races.copies_needed(sum(parameter.nbytes for parameter in layer.parameters(recurse=False)))
    return [layer, *(races.cloned(layer) for _ in range(count - 1))]

"""Times a layer's function against vLLM's own method. Experts get other routings, as well as other weights."""

from collections.abc import Iterable
from functools import partial
from itertools import cycle

import torch

from gemmsmith.models.layers import Module
from gemmsmith.torch import races
from gemmsmith.vllm.site import Site, twin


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


def _copies(layer: Module) -> list[Module]:
    own = dict(layer.named_parameters(recurse=False))
    count = races.copies_needed(sum(parameter.nbytes for parameter in own.values()))
    return [layer, *(twin(layer, {name: own[name].data.clone() for name in own}) for _ in range(count - 1))]

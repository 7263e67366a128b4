"""Rivals for groups and for layers of experts. All are given the routings that our kernel is timed on."""

from collections.abc import Callable, Iterator
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.tuner.measure.timing import copies_of
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.routing import timed

Peer = tuple[str, Callable[..., Any], list[tuple[Any, ...]]]  # a name, a function, and its operands for each launch


def expert_peers(w: Workload, count: int, rival: Path | None) -> Iterator[Peer]:
    if w.bias or w.b_layout != "col" or w.out_dtype != w.a_dtype:
        return

    def rotated(*shape: int, deviation: float = 1) -> list[Any]:
        first = torch.empty(shape, dtype=getattr(torch, DTYPES[w.a_dtype].array), device="cuda").normal_(0, deviation)
        copies = [first, *(first.clone() for _ in range(copies_of(w, first.nbytes, count) - 1))]
        return [copies[launch % len(copies)] for launch in range(count)]

    indices = [torch.from_numpy(timed(w, launch)).cuda() for launch in range(count)]
    if not w.top_k and w.gate == w.activation == "none":
        sets = zip(rotated(w.m, w.k), rotated(w.groups, w.n, w.k), (each.int() for each in indices), strict=True)
        yield "torch._grouped_mm", lambda a, b, ends: torch._grouped_mm(a, b.mT, offs=ends), list(sets)
    elif w.top_k and (w.gate, w.activation) == ("halves", "silu"):
        up, down = (
            rotated(w.groups, 2 * w.n, w.k, deviation=w.k**-0.5),
            rotated(w.groups, w.k, w.n, deviation=w.n**-0.5),
        )
        operands = rotated(w.m, w.k), up, down, [torch.rand(w.m, w.top_k, device="cuda") for _ in range(count)]
        if find_spec("transformers"):
            yield "transformers", _transformers_layer(w), list(zip(*operands, indices, strict=True))
        if rival:
            narrow = (each.int() for each in indices)
            yield rival.stem, _module(rival).moe, list(zip(*operands, narrow, strict=True))


@cache
def _module(path: Path) -> ModuleType:
    module = ModuleType(path.stem)
    SourceFileLoader(path.stem, str(path)).exec_module(module)
    return module


def _transformers_layer(w: Workload) -> Callable[..., Any]:
    """Qwen3's, with the implementation that a loaded model has by default."""
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    config = Qwen3MoeConfig(hidden_size=w.k, moe_intermediate_size=w.n, num_experts=w.groups)
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        layer = Qwen3MoeExperts(config)

    def forward(x: Any, up: Any, down: Any, weights: Any, ids: Any) -> Any:
        return torch.func.functional_call(layer, {"gate_up_proj": up, "down_proj": down}, (x, ids, weights))

    return forward

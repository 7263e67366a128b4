"""Rivals for groups and for layers of experts. All are given the routings that our kernel is timed on."""

from collections.abc import Callable, Iterator
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from gemmsmith.intrins.dtype import DTYPES, Type
from gemmsmith.tuner.measure.timing import copies_of
from gemmsmith.tuner.workload.fields import SCALE_BLOCK, Workload
from gemmsmith.tuner.workload.routing import timed

Peer = tuple[str, Callable[..., Any], list[tuple[Any, ...]]]  # a name, a function, and its operands for each launch


def expert_peers(w: Workload, count: int, rival: Path | None) -> Iterator[Peer]:
    fp8 = (w.a_dtype, w.b_dtype, w.scale) == ("e4m3", "e4m3", "block") and w.n % SCALE_BLOCK == w.k % SCALE_BLOCK == 0
    plain = w.a_dtype == w.b_dtype == w.out_dtype
    if w.bias or w.b_layout != "col" or not (plain or fp8):
        return

    def rotated(dtype: Type, *shape: int, deviation: float = 1) -> list[Any]:
        first = torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(0, deviation)
        first = first.to(getattr(torch, DTYPES[dtype].array))
        copies = [first, *(first.clone() for _ in range(copies_of(w, first.nbytes, count) - 1))]
        return [copies[launch % len(copies)] for launch in range(count)]

    indices = [torch.from_numpy(timed(w, launch)).cuda() for launch in range(count)]
    x, narrow = rotated(w.given_a_dtype, w.m, w.k), [index.int() for index in indices]
    if plain and not w.top_k and w.gate == "none" and not w.applies_a_function:
        sets = list(zip(x, rotated(w.b_dtype, w.groups, w.n, w.k), narrow, strict=True))
        yield "torch._grouped_mm", lambda a, b, ends: torch._grouped_mm(a, b.mT, offs=ends), sets
    elif w.top_k and (w.gate, w.activation) == ("halves", "silu"):
        shapes = (2 * w.n, w.k), (w.k, w.n)
        up, down = (rotated(w.b_dtype, w.groups, n, k, deviation=1 if fp8 else k**-0.5) for n, k in shapes)
        operands = x, up, down, rotated("f32", w.m, w.top_k)
        if plain and find_spec("transformers"):
            yield "transformers", _transformers_layer(w), list(zip(*operands, indices, strict=True))
        if rival:
            blocks = [(n // SCALE_BLOCK, k // SCALE_BLOCK) for n, k in shapes] if fp8 else []
            scales = (rotated("f32", w.groups, *block, deviation=w.k**-0.5) for block in blocks)
            yield rival.stem, _module(rival).moe, list(zip(*operands, narrow, *scales, strict=True))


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

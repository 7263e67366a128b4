"""Whether kernels may stand in for a module of a quantised checkpoint. It is run as `tune` runs an unquantised one."""

import torch

from gemmsmith.models.layers import Layer, Module
from gemmsmith.models.sources.replica import Path, replica
from gemmsmith.torch.layers.comparison import Comparisons, sample, worst_row
from gemmsmith.torch.layers.discovery import checked
from gemmsmith.torch.layers.experts import ExpertsSite
from gemmsmith.torch.pretrained.stored import refuse


def check_experts(module: Module, layer: Layer, comparisons: Comparisons) -> None:
    if not (site := checked(ExpertsSite.of(module, layer))).obstacle:
        site.compare(comparisons)
    if site.obstacle:
        refuse(layer.path, f"is quantised, but no kernel can stand in for it: {site.obstacle}")


def is_linear(module: Module, layer: Layer, dtype: torch.dtype, comparisons: Comparisons) -> bool:
    """A subclass, such as Falcon's, is judged by what it computes, and by the type that it gives for `dtype`."""
    transposed = layer.b_layout == "row"  # GPT-2's Conv1D
    altered = "forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks
    if altered or module.state_dict().keys() - {"weight", "bias"}:
        return False
    if not (transposed or isinstance(module, torch.nn.Linear)):
        return False

    def trial(reads: set[Path]) -> float:
        with replica(module, reads) as copied:
            x, b = sample(layer.k)[None], copied.weight if transposed else copied.weight.T
            distance = worst_row(x @ b + (copied.bias if layer.bias else 0), copied(x))
            copied.weight, copied.bias = copied.weight.to(dtype), copied.bias.to(dtype) if layer.bias else None
            return distance if copied(x[:, :1].to(dtype)).dtype == dtype else float("inf")

    return type(module) is torch.nn.Linear or not comparisons.verdict(module, (layer.n, layer.k), trial).obstacle

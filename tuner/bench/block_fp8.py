"""Rivals for a block FP8 GEMM. Each races only if its result agrees with our kernel's."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from gemmsmith.tuner.manifest.kernel import Entry, Kernel
from gemmsmith.tuner.runtime.function import Function
from gemmsmith.tuner.workload.fields import SCALE_BLOCK, Workload
from gemmsmith.tuner.workload.operand import ceil_div, round_up

Candidate = tuple[str, Callable[..., Any], tuple[Any, ...]]  # a name, a function, and its operands

_TOLERANCE = 2**-6  # for the worst row, relative to its norm: two steps of bf16
_DEEP_GEMM = {"deep_gemm": "deep_gemm", "vllm": "vllm.third_party.deep_gemm"}  # by the package that has it
_SCALES_IN_TMA_UNIT = 4


def is_block_fp8(w: Workload) -> bool:
    """And no more than that, as the rivals fuse nothing."""
    sizes = {"m": w.m, "n": w.n, "k": w.k, "batch_invariant": w.batch_invariant}
    return w.scale == "block" and w.id == Workload.parse(sizes | {"dtype": "e4m3", "scale": "block"}).id


def block_fp8_peers(kernel: Kernel, device: str = "cuda") -> Iterator[Candidate]:
    w = kernel.manifest.workload
    a, b = (torch.randn(rows, w.k, device=device).to(torch.float8_e4m3fn) for rows in (w.m, w.n))
    a_scale, b_scale = (
        torch.rand(rows, ceil_div(w.k, SCALE_BLOCK), device=device) for rows in (w.m, ceil_div(w.n, SCALE_BLOCK))
    )
    ours = Function(w.default_name, [Entry(kernel, w.max_m)])(a, b.T, a_scale=a_scale, b_scale=b_scale.T).float()

    along_m = a_scale.T.clone(memory_format=torch.contiguous_format)
    candidates: list[Candidate] = [
        ("torch._scaled_mm", partial(torch._scaled_mm, out_dtype=torch.bfloat16), (a, b.T, along_m.T, b_scale.T))
    ]
    module = next((module for package, module in _DEEP_GEMM.items() if find_spec(package)), None)
    if module and kernel.manifest.arch == "sm_90":  # on later GPUs, it takes its scales in another format
        padded = torch.nn.functional.pad(along_m, (0, round_up(w.m, _SCALES_IN_TMA_UNIT) - w.m))
        candidates.append(("DeepGEMM", partial(_deep_gemm, module), (a, b, padded, b_scale)))

    for name, function, operands in candidates:
        try:
            distance = float(((function(*operands).float() - ours).norm(dim=1) / ours.norm(dim=1)).max())
        except Exception as error:  # of any kind, since DeepGEMM is imported and compiled in this call
            warnings.warn(f"{name} cannot run this workload: {error}", stacklevel=1)
            continue
        if distance <= _TOLERANCE:
            yield name, function, operands
        else:
            warnings.warn(f"{name} is not timed, as its result differs from ours by {distance:.2g}", stacklevel=1)


def _deep_gemm(module: str, a: Any, b: Any, padded_scales: Any, b_scale: Any) -> Any:
    """As vLLM calls it. Given A's scales in any other layout, it would first launch a kernel to transpose them."""
    library = import_module(module)
    library.set_pdl(True)
    d = a.new_empty(len(a), len(b), dtype=torch.bfloat16)
    library.fp8_gemm_nt((a, padded_scales[:, : len(a)].T), (b, b_scale), d)
    return d

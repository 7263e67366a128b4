"""The calls of a tuned model that go to PyTorch though a kernel might be faster. None goes in silence."""

import logging
from functools import cache

import torch
from torch.compiler import is_compiling

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.torch.operators.call_counts import counting
from gemmsmith.torch.operators.registry import invariant_keys
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.workload.fields import Workload

GRADIENTS = "gradients are on; call the model under torch.inference_mode() or torch.no_grad()"
AUTOCAST = "autocast has another type than the weights; cast the model to that type, and tune it again"
CAST = "the weights no longer have the type that was tuned; tune the model again"
TF32 = "PyTorch's TF32 setting is not the one that was tuned; tune the model again"
EDITED = "a layer has got a hook, an adapter or another setting since it was tuned; tune the model again"
WATCHED = "a global hook is watching every module"
OFF_GPU = "the model is not on a GPU"
NOT_PLAIN = "a tensor is not a plain one, as under vmap"
UNFIT = "a weight or an input no longer fits the kernel; tune the model again"

_log = logging.getLogger("gemmsmith.torch")


def decline(reason: str, batch_invariant: bool) -> None:
    """Says that PyTorch is about to take a call, or forbids it. torch.compile traces this."""
    if batch_invariant:
        raise GemmsmithError(f"PyTorch would take this call, which batch_invariant forbids, because {reason}")
    if is_compiling():
        from gemmsmith.torch.operators.trace_guards import warn_while_tracing

        warn_while_tracing(reason)
        return
    warn(reason)
    for counts in counting:
        counts.declined(reason)


@cache
def warn(reason: str) -> None:
    """Once, until the next swap."""
    _log.warning("PyTorch is running layers that gemmsmith tuned, because %s", reason)


def is_invariant(key: str) -> bool:
    return key in invariant_keys


def mismatch(w: Workload, weights: torch.dtype, autocast: torch.dtype | None) -> str:
    """Why PyTorch would multiply in another type than the kernel, if it would."""
    if weights != getattr(torch, DTYPES[w.a_dtype].array):
        return CAST
    if autocast not in (None, weights):
        return AUTOCAST
    if w.a_dtype == "tf32" and not allows_tf32():
        return TF32
    # Full precision is within what TF32 allows, but it was raced against a slower baseline.
    return TF32 if w.a_dtype == "f32" and not w.batch_invariant and allows_tf32() else ""


def allows_tf32() -> bool:
    """The older setting cannot be read once the newer one, of PyTorch 2.9, has been used."""
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)
    return bool(matmul.allow_tf32 if precision is None else precision == "tf32")

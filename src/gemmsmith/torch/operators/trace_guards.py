"""Which calls a tracer records as ours. Only tracing imports this, since it loads the compiler."""

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from gemmsmith.torch.operators.dispatch import autocast_type
from gemmsmith.torch.operators.fallbacks import GRADIENTS, UNFIT, decline, is_invariant, mismatch, warn
from gemmsmith.torch.operators.library import wants_gradients
from gemmsmith.torch.operators.policy import archs_of
from gemmsmith.torch.operators.registry import Tensor, loaded, policy_of, workload_of


def kernel_input(key: str, x: Tensor, parameters: list[Tensor], routing: Tensor | None) -> Tensor | None:
    """The input as the kernel takes it, unless the call is PyTorch's. Experts have `routing`, and cast nothing."""
    autocast, dtype, m = autocast_type(x), parameters[0].dtype, x.numel() // x.shape[-1]
    if reason := GRADIENTS if wants_gradients(x, routing, *parameters) else _mismatch(key, dtype, autocast):
        decline(reason, is_invariant(key))
        return None
    if x.dtype != dtype and (routing is not None or not autocast):
        decline(UNFIT, is_invariant(key))
        return None
    known_m = None if torch.jit.is_tracing() or not has_static_value(m) else int(m)
    if not _may_pay(key, known_m):
        return None
    return x if x.dtype == dtype else x.to(dtype)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def warn_while_tracing(reason: str) -> bool:
    warn(reason)
    return True


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _mismatch(key: str, weights: torch.dtype, autocast: torch.dtype | None) -> str:
    return mismatch(workload_of(key), weights, autocast) if loaded(key) else ""


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _may_pay(key: str, m: int | None) -> bool:
    if not (function := loaded(key)):
        return False
    return m is None or any(policy_of(key).pays(function, arch, m) for arch in archs_of(function))

"""Which calls a tracer records as ours. Only tracing imports this, since it loads the compiler."""

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.torch.launching import autocast_type, policy_of
from gemmsmith.torch.operators import Tensor, loaded, wants_gradients, workload_of
from gemmsmith.torch.policy import archs_of


def admitted(key: str, x: Tensor, parameters: list[Tensor]) -> Tensor | None:
    """The input as the kernel takes it, unless the call is PyTorch's."""
    dtype, m = autocast_type(x) or x.dtype, x.numel() // x.shape[-1]
    if dtype != parameters[0].dtype or wants_gradients(x, *parameters):
        return None
    known_m = None if torch.jit.is_tracing() or not has_static_value(m) else int(m)
    if not _may_pay(key, dtype, known_m, 1 + len(parameters)):
        return None
    return x if x.dtype == dtype else x.to(dtype)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _may_pay(key: str, dtype: torch.dtype, m: int | None, tensors: int) -> bool:
    if not (function := loaded(key)):
        return False
    w = workload_of(key)
    if dtype != getattr(torch, DTYPES[w.a_dtype].array):
        return False
    return m is None or any(policy_of(w, tensors).pays(function, arch, m) for arch in archs_of(function))

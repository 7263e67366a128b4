"""What the custom operators share.

Each is a plain function, which an eager call runs directly, and is registered with the dispatcher for tracers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

from gemmsmith.torch.operators.inductor import called_directly
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.runtime.torch_internals import dispatch_modes, is_jit_tracing

# torch.library.custom_op would put several Python wrappers around every call that a compiled graph makes.
_library = torch.library.Library("gemmsmith", "DEF")


def define(
    real: Callable[..., Tensor], fake: Callable[..., Tensor], parameters: str, returns: str = "Tensor", *tags: Any
) -> None:
    _library.define(f"{real.__name__}({parameters}) -> {returns}", tags=tags)
    _library.impl(real.__name__, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemmsmith::{real.__name__}", called_directly(real, fake), lib=_library)


def traced() -> bool:
    """Whether something is recording operators. It would miss a kernel that was launched directly."""
    return is_compiling() or dispatch_modes() > 0 or is_jit_tracing()  # type: ignore[no-any-return]


def listed(outputs: Tensor | tuple[Tensor, ...]) -> list[Tensor]:
    """A function's result, as an operator returns it."""
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def unlisted(outputs: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def wants_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def refuse_gradients(*tensors: Tensor | None) -> None:
    if wants_gradients(*tensors):
        raise GemmsmithError(
            "gemmsmith kernels are for inference and have no gradients, but an input or weight requires one; "
            "call them under torch.inference_mode() or torch.no_grad()"
        )

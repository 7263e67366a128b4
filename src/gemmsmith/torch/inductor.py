"""Has Inductor's code call an operator's function itself. A trip through the dispatcher takes as long as a launch."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch


def call_directly(real: Callable[..., Any]) -> None:
    """The function is reached through its operator, so that code which Inductor has cached needs no import."""
    getattr(torch.ops.gemmsmith, real.__name__).default.direct = real
    with suppress(ImportError):  # before PyTorch 2.11
        from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen

        CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.gemmsmith.{real.__name__}.default"] = CustomCodegen(python=_write)


def _write(node: Any, writeline: object) -> None:
    from torch._inductor.virtualized import V

    node.python_kernel_name += ".direct"
    V.graph.wrapper_code.generate_fallback_kernel(node)

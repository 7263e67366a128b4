"""Every private name of PyTorch's that gemmsmith relies on, but for its compiler's. Importing this imports PyTorch.

Most are what torch.compile's own guards and generated code call, as each public equivalent takes microseconds longer.
They are in PyTorch 2.8 to 2.16. Look for each in a later release before claiming it.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch._C import _is_alias_of as is_alias_of
from torch._C import _is_tracing as is_jit_tracing
from torch._C import _len_torch_dispatch_stack as dispatch_modes
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "dispatch_modes",
    "is_alias_of",
    "is_functorch_wrapped_tensor",
    "is_jit_tracing",
    "tree_leaves",
    "tree_map_only",
]

# These are read or overridden where they are needed, since a call to a function here would add to a layer's host time.
USED_IN_PLACE = {
    "torch.nn.Module": (
        *("_parameters", "_buffers", "_modules", "_apply", "_load_from_state_dict"),
        *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
    ),
    "torch.nn.modules.module": ("_global_forward_hooks", "_global_forward_pre_hooks"),
    "torch.autograd.forward_ad": ("_current_level",),
}

BUILT_IN_FUNCTIONS = torch._C._nn.__name__  # the module of some in torch.nn.functional, such as gelu
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass


def tensor_guard(tensors: Sequence[Any], any_rows: Sequence[Any] = ()) -> Callable[..., bool]:
    """Tests that as many others have these tensors' types, shapes, strides and devices.

    In the places of `any_rows`, the first size may differ.
    """
    sizes = strides = None
    if free := set(map(id, any_rows)):
        sizes = [[None, *tensor.shape[1:]] if id(tensor) in free else [*tensor.shape] for tensor in tensors]
        strides = [[*tensor.stride()] for tensor in tensors]
    guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return guards.check  # type: ignore[no-any-return]


def current_stream(device: int) -> Callable[[], int]:
    """Only a build with CUDA has this function and the next, so they are looked up late."""
    return partial(torch._C._cuda_getCurrentRawStream, device)


def current_device() -> Callable[[], int]:
    return torch._C._cuda_getDevice  # type: ignore[no-any-return]


def empty_strided_cuda() -> Callable[..., Any]:
    """It takes a shape, strides and a type, and allocates on the current device."""
    return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[no-any-return]


def arguments_of(operator: Any) -> Sequence[Any]:
    """Each has a `name`, and says whether it `is_write`."""
    return operator._schema.arguments  # type: ignore[no-any-return]


def redirect_in_inductor(operator: str, attribute: str) -> None:
    """Has Inductor's code call that attribute of an operator in its place. Before PyTorch 2.11 it does nothing."""
    with suppress(ImportError):
        from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
        from torch._inductor.virtualized import V

        def write(node: Any, writeline: object) -> None:
            node.python_kernel_name += f".{attribute}"
            V.graph.wrapper_code.generate_fallback_kernel(node)

        CUSTOM_EXTERN_KERNEL_CODEGEN[operator] = CustomCodegen(python=write)

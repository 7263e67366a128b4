"""Every private name of PyTorch's compiler that the backend of torch.compile relies on. Importing this loads Inductor.

They are in PyTorch 2.11 to 2.13. Look for each in another release before claiming it.
"""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._functorch import config as autograd_config
from torch._guards import TracingContext, tracing
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.inductor_prims import force_stride_order
from torch._inductor.pattern_matcher import stable_topological_sort
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

__all__ = ["force_stride_order", "stable_topological_sort"]

Pass = Callable[[Any, Mapping[Any, Any], bool], None]  # takes a graph, its inputs' values, and if it is for inference


def inductor_settings(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """What torch.compile would make of them. It raises RuntimeError for one that Inductor lacks."""
    return torch._TorchCompileInductorWrapper(mode, dict(options), None).config  # type: ignore[no-any-return]


def is_autotuning() -> bool:
    return bool(config.max_autotune or config.max_autotune_gemm)


def rounds_as_eager() -> bool:
    """Whether the user wants every result rounded to its tensor's type, even within a kernel."""
    return bool(config.emulate_precision_casts)


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


def compile_with_pass(module: Any, inputs: list[Any], rewrite: Pass, settings: Mapping[str, Any]) -> Callable[..., Any]:
    """Compiles Dynamo's graph with Inductor, which gets each functional ATen graph only after the pass.

    AOTAutograd's cache would skip the pass, and so the loading of its functions. Inductor's own cache still serves, and
    its key is the rewritten graph.
    """

    def compile_rewritten(aten_module: Any, fakes: Sequence[Any], **options: Any) -> Any:
        if not options.get("is_backward"):
            with _on_real_tensors():
                rewrite(aten_module.graph, _values_of(aten_module.graph, inputs), options.get("is_inference", False))
            aten_module.recompile()
        return compile_fx_inner(aten_module, fakes, **options)

    with autograd_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
        return compile_fx(module, inputs, compile_rewritten, config_patches=dict(settings))  # type: ignore[no-any-return]


def _values_of(graph: Any, inputs: Sequence[Any]) -> dict[Any, Any]:
    """Of the placeholders that are inputs of Dynamo's graph just as they were given."""
    described = ((node, node.meta.get("desc")) for node in graph.find_nodes(op="placeholder"))
    return {node: inputs[origin.idx] for node, origin in described if type(origin).__name__ == "PlainAOTInput"}


@contextmanager
def _on_real_tensors() -> Iterator[None]:
    with _disable_current_modes(), no_python_dispatcher(), torch.no_grad():
        yield


def compile_apart(graph: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Compiles an ATen graph for these shapes, in the middle of another compilation, and with no CUDA graphs."""
    module = torch.fx.GraphModule(torch.nn.Module(), copy.deepcopy(graph))
    with tracing(TracingContext(FakeTensorMode(shape_env=ShapeEnv()))):
        settings = {"triton.cudagraphs": False, "freezing": False}
        return compile_fx(module, list(inputs), config_patches=settings, ignore_shape_env=True)  # type: ignore[no-any-return]

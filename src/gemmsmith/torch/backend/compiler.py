"""The backend that torch.compile finds under the name "gemmsmith"."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from gemmsmith.torch.backend import race
from gemmsmith.torch.backend.functions import Functions
from gemmsmith.torch.backend.gemms import KINDS
from gemmsmith.torch.backend.judge import reason_of
from gemmsmith.torch.backend.nodes import Graph, Node, kind
from gemmsmith.torch.backend.options import Options
from gemmsmith.torch.backend.report import describe
from gemmsmith.torch.backend.selection import fuse_gemms
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.tuner.runtime.inductor_internals import compile_with_pass, reset_cuda_graphs

_log = logging.getLogger("gemmsmith.torch")


def compile_graph(
    module: Any, inputs: list[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    parsed = Options.parse(options or {}, mode)
    _fix_epsilons(module.graph)
    return compile_with_pass(module, inputs, partial(_rewrite, Functions(parsed)), parsed.inductor)


compile_graph.reset = reset_cuda_graphs  # type: ignore[attr-defined]  # torch.compiler.reset calls it


def _fix_epsilons(graph: Graph) -> None:
    """With `dynamic=True`, every float is an input of Dynamo's graph. An epilogue needs a norm's as a constant."""
    for node in graph.find_nodes(op="call_method", target="item"):
        value, source = node.meta.get("example_value"), node.args[0]
        is_attribute = isinstance(value, torch.SymFloat) and value.node.hint is not None  # and not a tensor's element
        if is_attribute and source.op == "placeholder" and "_eps" in source.name:
            float(value)  # which adds a guard


def _rewrite(functions: Functions, graph: Graph, known: Mapping[Node, Tensor], is_inference: bool) -> None:
    if not any(kind(node) in KINDS for node in graph.nodes):
        return
    if not is_inference:
        _log.warning(
            "gemmsmith leaves a graph to Inductor, because it needs gradients; "
            "for inference, call the model under torch.inference_mode() or torch.no_grad()"
        )
        return
    try:
        decisions = fuse_gemms(graph, functions, race.speedup, known)
    except Exception as error:
        graph.eliminate_dead_code()
        _log.warning("gemmsmith leaves a graph to Inductor, because %s", reason_of(error))
        return
    print(describe(decisions))
    functions.keep([decision.fusion for decision in decisions if decision.fusion])

"""A fusion and the nodes that it replaces, as two small graphs with fixed shapes and the same inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple

import torch

from gemmsmith.torch.backend.builder import Builder
from gemmsmith.torch.backend.fusions import Fusion
from gemmsmith.torch.backend.nodes import (
    Graph,
    Node,
    example,
    is_fusible,
    is_view,
    kind,
    shape_of,
    size_of,
    source_of,
    strides_of,
)
from gemmsmith.torch.backend.quantising import FP8
from gemmsmith.torch.backend.symbols import Values, evaluated
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.tuner.workload.arguments import packed_strides


class Argument(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    role: str  # "weight", "constant" of a quantised layer, "a" or "operand"


@dataclass
class Subgraphs:
    stock: Graph
    ours: Graph
    arguments: dict[Node, Argument]  # by the nodes of the whole graph
    device: torch.device
    k: int

    @property
    def pattern(self) -> str:
        """It is the same for the same layer of every block."""
        return f"{self.stock}\n{list(self.arguments.values())}"

    def inputs(self, known: Mapping[Node, Tensor]) -> list[Tensor]:
        """Seeded ones. Operands stay away from 0, since they may be divisors. Quantised weights are the model's."""
        random, inputs = torch.Generator(self.device).manual_seed(0), []
        for node, (shape, strides, dtype, role) in self.arguments.items():
            if role == "constant":
                inputs.append(known[node].detach())
                continue
            span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            memory = torch.empty(span, dtype=torch.bfloat16 if dtype == FP8 else dtype, device=self.device)
            if role == "operand":
                memory.uniform_(0.5, 1.5, generator=random)
            else:
                memory.normal_(std=1 / sqrt(self.k) if role == "weight" else 1, generator=random)
            inputs.append(memory.to(dtype).as_strided(shape, strides))
        return inputs


def extract(
    fusion: Fusion, replacements: Mapping[Node, Node], builder: Builder, values: Values, *, raced: bool
) -> Subgraphs:
    """To be `raced`, both go on through the neighbours, and ours is given what the GEMM before has quantised."""
    outputs = fusion.results if raced else list(fusion.stored)
    inside = {*fusion.absorbed, *fusion.neighbours, *builder.made}
    quantised = list(map(source_of, fusion.quantised)) if raced and fusion.quantised else []
    inside.difference_update(quantised)
    stock, ours = (_needed(outputs, inside, replaced) for replaced in ({}, replacements))
    given = [node for node in {**stock, **ours} if not _is_computed(node, inside)]

    gemm = fusion.gemm
    roles = {node: "a" for node in _needed([gemm.a], inside, {}) if node in given and shape_of(node)[-1:] != (1,)}
    roles |= dict.fromkeys(quantised[:1], "a") | {source_of(weight): "weight" for weight in gemm.weights}
    if gemm.is_quantised:
        roles |= {source_of(node): "constant" for node in (*gemm.weights, *gemm.scales.values())}
    arguments = {node: _argument(node, roles.get(node, "operand"), values) for node in given}
    sides = (stock, dict[Node, Node]()), (ours, replacements)
    graphs = [_copied(given, list(nodes), outputs, replaced, values) for nodes, replaced in sides]
    return Subgraphs(graphs[0], graphs[1], arguments, example(gemm.a).device, gemm.fields["k"])


def _argument(node: Node, role: str, values: Values) -> Argument:
    """An operand that Inductor computes can be laid out as the kernel reads it, whatever its strides would be."""
    shape, strides = (tuple(evaluated(size, values) for size in sizes) for sizes in (shape_of(node), strides_of(node)))
    is_free = role == "operand" and is_fusible(node)
    return Argument(shape, packed_strides(shape) if is_free else strides, example(node).dtype, role)


def _is_computed(node: Node, inside: set[Node]) -> bool:
    return node in inside or is_view(node) or (kind(node) == "full" and not example(node).ndim)


def _needed(outputs: Sequence[Node], inside: set[Node], replaced: Mapping[Node, Node]) -> dict[Node, None]:
    """In an order that they can be computed in, and that depends only on how they are connected."""
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        node = replaced.get(node, node)
        if node not in found and not isinstance(example(node), torch.SymInt | int):
            for source in node.all_input_nodes if _is_computed(node, inside) else ():
                visit(source)
            found[node] = None

    for output in outputs:
        visit(output)
    return found


def _copied(
    given: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node], replaced: Mapping[Node, Node], values: Values
) -> Graph:
    graph = torch.fx.Graph()
    copies = {node: graph.placeholder(f"x{index}") for index, node in enumerate(given)}

    def copy_of(node: Node) -> Node | int:
        node = replaced.get(node, node)
        return copies[node] if node in copies else evaluated(size_of(example(node)), values)

    for node in (node for node in nodes if node not in copies):
        target = torch.ops.aten.reshape.default if kind(node) in ("view", "_unsafe_view") else node.target
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copy_of)
        copies[node] = graph.create_node("call_function", target, args, kwargs, f"t{len(copies)}")
    for node, copy in copies.items():
        copy.meta["dtype"] = getattr(example(node), "dtype", None)
    graph.output(tuple(map(copy_of, outputs)))
    return graph

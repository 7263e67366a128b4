"""The nodes that take the place of those that a fusion stores: a call of its function, and views of the outputs."""

from collections.abc import Iterable
from operator import getitem

import torch

from gemmsmith.torch.backend.builder import Builder, inverse
from gemmsmith.torch.backend.coordinates import Coordinates
from gemmsmith.torch.backend.fusions import Fusion
from gemmsmith.torch.backend.gemms import KINDS
from gemmsmith.torch.backend.nodes import Graph, Node, is_fusible, is_returned, kind, shape_of, strides_of
from gemmsmith.torch.backend.symbols import evaluated
from gemmsmith.torch.operators.epilogue import keywords_of

_OWN_STRIDES = (*KINDS, "gemmsmith.epilogue", "bmm", "copy_")  # those of their inputs do not matter
# Beside those that it fuses, Inductor gives these whatever strides they need. Others may insist on the graph's own.
_ANY_STRIDES = ("_scaled_dot_product_", "index", "_unsafe_index", "copy", "slice_scatter", "select_scatter")


def replacements_of(fusion: Fusion, key: str, builder: Builder, exposed: set[Node]) -> dict[Node, Node]:
    tensors = [fusion.inputs[keyword] for keyword in keywords_of(fusion.workload)]
    call = builder.call_anew(torch.ops.gemmsmith.epilogue.default, key, tensors)
    replacements, returned = {}, dict[int, Node]()
    for node, (index, value) in fusion.stored.items():
        shape, order = shape_of(node), _memory_order(value.coordinates)
        output = builder.reshape(builder.call(getitem, call, index), [shape[place] for place in order])
        output = builder.permute(output, inverse(order))

        strides = [evaluated(stride, builder.symbols.hints) for stride in strides_of(node)]
        old_order = sorted(range(len(shape)), key=lambda place: -strides[place])
        moved = [place for place in old_order if shape[place] != 1] != [place for place in order if shape[place] != 1]
        aliased = is_returned(node) and returned.setdefault(index, node) is not node
        needs_copy = aliased or (moved and node in exposed)
        replacements[node] = builder.copy(output, old_order) if needs_copy else output
    return replacements


def _memory_order(coordinates: Coordinates) -> list[int]:
    """Of the dimensions, in an output with a row for each m. Those of size 1 stay in their places."""
    ordered = iter(coordinates.along("m") + coordinates.along("n"))
    return [next(ordered) if dim.axis else place for place, dim in enumerate(coordinates.dims)]


def exposed_nodes(graph: Graph, fusions: Iterable[Fusion]) -> set[Node]:
    """Those whose strides may pass on to the caller, or to an operator that relies on them, as view_as_complex does.

    A node that a fusion stores sees to its own.
    """
    stored, exposed = {node for fusion in fusions for node in fusion.stored}, set()
    for node in reversed(graph.nodes):
        name = kind(node)
        if name in _OWN_STRIDES or (name == "clone" and node.kwargs.get("memory_format") == torch.contiguous_format):
            continue
        takes_any = is_fusible(node) or name.startswith(_ANY_STRIDES) or name == "getitem"
        if not takes_any or "." in name or (node in exposed and node not in stored):
            exposed.update(node.all_input_nodes)
    return exposed

"""RMSNorms whose factor can be applied after the GEMMs that read them.

That factor is one number for each row, so it commutes with a GEMM. The GEMM then multiplies the norm's input times its
weight, and the GEMM before can store both that and the factor. No weight is changed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from gemmsmith.torch.backend.builder import Builder
from gemmsmith.torch.backend.gemms import Gemm, input_of
from gemmsmith.torch.backend.nodes import Node, example, is_cast, is_reshape, is_tensor, kind, shape_of, source_of


@dataclass(eq=False)
class Norm:
    nodes: set[Node]  # from the product with the factor to the GEMMs' inputs
    source: Node  # what is normalised
    scaled: Node  # [m, k], which takes the place of those
    factor: Node  # [m]
    gemms: list[Gemm] = field(default_factory=list)


def find_norms(gemms: Sequence[Gemm], builder: Builder) -> list[Norm]:
    """Those whose result nothing else reads."""
    norms: dict[Node, Norm] = {}
    for gemm in filter(_commutes, gemms):
        if chain := _chain(gemm.a, gemm.fields["k"]):
            if chain[-1] not in norms:
                norms[chain[-1]] = _norm(chain, builder)
            norm = norms[chain[-1]]
            if _weights(chain) == _weights(sorted(norm.nodes, reverse=True)):
                norm.gemms.append(gemm)
                norm.nodes.update(*(_chain(input_of(call), gemm.fields["k"]) for call in gemm.calls))
    return [norm for norm in norms.values() if _is_private(norm, builder)]


def _commutes(gemm: Gemm) -> bool:
    """What is not normalised could overflow f16, or the fixed scale of an 8-bit input."""
    fixed_scale = "a_from" in gemm.fields and gemm.fields["scale"] == "tensor"
    if example(gemm.a).dtype != torch.bfloat16 or fixed_scale:
        return False
    # A bias moves into the epilogue, to come after the factor. There it is indexed by n % its length.
    starts = (columns.start % len(columns) for columns, bias in zip(gemm.columns, gemm.biases, strict=False) if bias)
    return not any(gemm.biases) if gemm.is_quantised else not any(starts)


def _chain(node: Node, k: int) -> list[Node]:
    """The nodes from a GEMM's input back to the product of a norm's input and its factor, if there is one."""
    if not is_tensor(node) or shape_of(node)[-1:] != (k,):
        return []
    if is_reshape(node) or is_cast(node):
        rest = _chain(node.args[0], k)
    elif kind(node) != "mul" or not all(map(is_tensor, node.args)):
        return []
    elif _factor_of(node):
        return [node]
    else:
        sides = (node.args, node.args[::-1])
        rest = next(filter(None, (_chain(x, k) for x, weight in sides if shape_of(weight) == (k,))), [])
    return [node, *rest] if rest else []


def _factor_of(product: Node) -> Node | None:
    for x, factor in (product.args, product.args[::-1]):
        if shape_of(x) == shape_of(product) and shape_of(factor) == (*shape_of(x)[:-1], 1):
            root = source_of(factor, is_cast)
            if kind(root) == "rsqrt" and kind(source_of(root.args[0], lambda node: kind(node) == "add")) == "mean":
                return factor
    return None


def _weights(chain: Sequence[Node]) -> list[Node]:
    products = (node for node in chain[:-1] if kind(node) == "mul")
    return [side for product in products for side in product.args if side not in chain]


def _norm(chain: Sequence[Node], builder: Builder) -> Norm:
    factor = _factor_of(chain[-1])
    scaled = source = next(side for side in chain[-1].args if side is not factor)
    for weight in _weights(chain):
        scaled = builder.call(torch.ops.aten.mul.Tensor, scaled, weight)
    scaled = builder.reshape(builder.cast(scaled, torch.bfloat16), (-1, shape_of(scaled)[-1]))
    return Norm(set(chain), source_of(source, is_cast), scaled, builder.reshape(factor, (-1,)))


def _is_private(norm: Norm, builder: Builder) -> bool:
    readers = {user for node in norm.nodes for user in node.users} - norm.nodes - builder.made
    return readers == {call for gemm in norm.gemms for call in gemm.calls}

"""The epilogue of cuBLASLt that computes the same as a graph, if it has one."""

from gemmsmith.tuner.epilogue.functions import gelu_tanh, multiply_add, relu
from gemmsmith.tuner.epilogue.graph import Accumulator, Apply, Epilogue, Function, Load, Node, add, multiply
from gemmsmith.tuner.epilogue.lowering import ALPHA, BETA, BIAS, SCALES, C

_ACTIVATIONS = {relu: "RELU", gelu_tanh: "GELU"}
_FACTORS = {ALPHA, *(Load(tensor) for tensors in SCALES.values() for tensor in tensors)}


def cublaslt_epilogue(epilogue: Epilogue) -> str | None:
    """The name of a cublasLtEpilogue_t. Each follows alpha * scales * A B + beta * C."""
    if epilogue.by_rows:
        return None
    node, steps = epilogue.d.value, []
    if isinstance(node, Apply) and node.function in _ACTIVATIONS:
        steps, node = [_ACTIVATIONS[node.function]], node.operands[0]
    if _applies(node, add) and node.operands[1] == Load(BIAS):
        node, steps = node.operands[0], [*steps, "BIAS"]
    if _applies(node, multiply_add) and node.operands[:2] == (BETA, Load(C)):
        node = node.operands[2]
    factors = [factor for factor in _factors(node) if factor not in _FACTORS]
    return ("_".join(steps) or "DEFAULT") if factors == [Accumulator()] else None


def _factors(node: Node) -> list[Node]:
    if _applies(node, multiply):
        return [factor for operand in node.operands for factor in _factors(operand)]
    return [node]


def _applies(node: Node, function: Function) -> bool:
    return isinstance(node, Apply) and node.function == function

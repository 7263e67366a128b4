"""From a workload's fields to its graph: D = activation(alpha * scales * A B + beta * C + bias)."""

from functools import cache

from gemmsmith.tuner.epilogue.functions import ACTIVATIONS, multiply_add
from gemmsmith.tuner.epilogue.graph import Accumulator, Epilogue, Half, Load, Node, Scalar, Tensor

ALPHA, BETA = Scalar("alpha"), Scalar("beta")
BIAS = Tensor("bias", ("group", "n"), "out")
C = Tensor("c", ("member", "m", "n"), "out", unless_zero=BETA)
# Those of A and of B. Block scales apply inside the main loop.
SCALES = {
    "tensor": (Tensor("a_scale", ()), Tensor("b_scale", ("group",))),
    "row": (Tensor("a_scale", ("member", "m")), Tensor("b_scale", ("member", "group", "n"))),
}


@cache
def lowered(
    *, scale: str, scales_a: bool, add_c: bool, bias: bool, gated: bool, activation: str, integer: bool
) -> Epilogue:
    """An `integer` D has no alpha."""

    def linear(half: Half) -> Node:
        value: Node = Accumulator(half)
        if not integer:
            value *= _gain(scale, scales_a, half)
        if add_c:
            value = multiply_add(BETA, Load(C), value)
        return value + Load(BIAS, half) if bias else value

    halves: tuple[Half, ...] = ("gate", "up") if gated else ("whole",)
    return Epilogue(ACTIVATIONS[activation].of(*map(linear, halves)))


def _gain(scale: str, scales_a: bool, half: Half) -> Node:
    if scale not in SCALES:
        return ALPHA
    of_a, of_b = Load(SCALES[scale][0]), Load(SCALES[scale][1], half if scale == "row" else "whole")
    if not scales_a:
        return ALPHA * of_b
    return ALPHA * of_a * of_b if scale == "row" else ALPHA * (of_a * of_b)

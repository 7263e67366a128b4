"""From a workload's fields to its graph: D = activation(alpha * scales * A B + beta * C + bias), or its `epilogue`."""

from functools import lru_cache

from gemmsmith.tuner.epilogue.functions import ACTIVATIONS, multiply_add
from gemmsmith.tuner.epilogue.graph import Accumulator, Epilogue, Half, Load, Node, Scalar, Tensor
from gemmsmith.tuner.epilogue.parser import Context, parse

ALPHA, BETA = Scalar("alpha"), Scalar("beta")
BIAS = Tensor("bias", ("group", "n"), "out", standard=True)
C = Tensor("c", ("member", "m", "n"), "out", standard=True, unless_zero=BETA)
# Those of A and of B. Block scales apply inside the main loop.
SCALES = {
    "tensor": (Tensor("a_scale", (), standard=True), Tensor("b_scale", ("group",), standard=True)),
    "row": (
        Tensor("a_scale", ("member", "m"), standard=True),
        Tensor("b_scale", ("member", "group", "n"), standard=True),
    ),
}


@lru_cache(maxsize=1024)
def lowered(
    *,
    scale: str,
    scales_a: bool,
    add_c: bool,
    bias: bool,
    gated: bool,
    activation: str,
    integer: bool,
    written: tuple[str, Context] | None,
) -> Epilogue:
    """An `integer` D has no alpha. `written` is the field `epilogue`, which takes the activation's place."""

    def linear(half: Half) -> Node:
        value: Node = Accumulator(half)
        if not integer:
            value *= _gain(scale, scales_a, half)
        if add_c:
            value = multiply_add(BETA, Load(C), value)
        return value + Load(BIAS, half) if bias else value

    sums = {"gate": linear("gate"), "up": linear("up")} if gated else {"acc": linear("whole")}
    return parse(*written, sums) if written else Epilogue.of(ACTIVATIONS[activation].of(*sums.values()))


def _gain(scale: str, scales_a: bool, half: Half) -> Node:
    if scale not in SCALES:
        return ALPHA
    of_a, of_b = Load(SCALES[scale][0]), Load(SCALES[scale][1], half if scale == "row" else "whole")
    if not scales_a:
        return ALPHA * of_b
    return ALPHA * of_a * of_b if scale == "row" else ALPHA * (of_a * of_b)

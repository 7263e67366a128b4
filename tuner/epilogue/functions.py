"""The activations that a workload may name, and the functions that they are made of.

To add an activation, add one function here. It is a primitive, with its own CUDA and reference, or an expression of
other functions. One that takes two operands needs a gate. An expression may also `Load` a tensor, which then becomes an
argument of the call:

    @activation
    def gained_relu(x: Node) -> Node:
        return relu(x) * Load(Tensor("gain", ("member", "m")))
"""

from collections.abc import Callable
from inspect import signature
from typing import Any, NamedTuple, TypeVar

from gemmsmith.tuner.epilogue.graph import Accumulator, Epilogue, Function, Node, Tensor, primitive

Expression = TypeVar("Expression", bound=Callable[..., Node])

# No slope of a smooth activation reaches 1.2. FINE is what the kernel's approximations may cost.
_SMOOTH = "1.2 * dx + fabs(x) * FINE"


class Activation(NamedTuple):
    expression: Callable[..., Node]
    needs_gate: bool  # it takes the gate and the up value, and joins them itself

    def of(self, value: Node, up: Node | None = None) -> Node:
        if up is None:
            return self.expression(value)
        return self.expression(value, up) if self.needs_gate else self.expression(value) * up

    def alone(self, *, gated: bool) -> Epilogue:
        return Epilogue.of(self.of(Accumulator("gate"), Accumulator("up")) if gated else self.of(Accumulator()))

    @property
    def tensors(self) -> list[Tensor]:
        return self.alone(gated=True).inputs

    @property
    def serves_integers(self) -> bool:
        return all(function.integers for function in self.alone(gated=True).functions) and not self.tensors


ACTIVATIONS: dict[str, Activation] = {}


def activation(expression: Expression) -> Expression:
    if isinstance(expression, Function):
        name, arity = expression.name, expression.arity
    else:
        name, arity = expression.__name__, len(signature(expression).parameters)
    ACTIVATIONS[name] = Activation(expression, needs_gate=arity == 2)
    return expression


# Rounded once, so that the compiler has no choice that could differ from one kernel of a function to the next.
@primitive(
    cuda="fused_multiply_add(x, y, z)",
    reference="fma(x, y, z)",
    error="dx * fabs(y) + (fabs(x) + dx) * dy + dz",
    rounds=True,
    integers=True,
)
def multiply_add(torch: Any, x: Any, y: Any, z: Any) -> Any:
    return x * y + z


@primitive(cuda="x > y ? y : x", reference="fmin(x, y)", error="fmax(dx, dy)")
def at_most(torch: Any, x: Any, y: Any) -> Any:
    """It keeps a NaN in x, as `at_least` and `relu` do."""
    return x.clamp(max=y)


@primitive(cuda="x < y ? y : x", reference="fmax(x, y)", error="fmax(dx, dy)")
def at_least(torch: Any, x: Any, y: Any) -> Any:
    return x.clamp(min=y)


@primitive(cuda="times_sigmoid(x, Real(1.702) * x)", reference="x / (1 + exp(-1.702 * x))", error=_SMOOTH)
def quick_gelu(torch: Any, x: Any) -> Any:
    return x * torch.sigmoid(1.702 * x)


@activation
def none(x: Node) -> Node:
    return x


@activation
@primitive(cuda="is_negative(x) ? 0 : x", reference="fmax(x, 0.0)", error="dx", integers=True)
def relu(torch: Any, x: Any) -> Any:
    return torch.relu(x)


@activation
@primitive(
    cuda="sizeof(Out) == 2 ? gelu_for_16_bits(x) : Real(0.5) * x * erfc(x * Real(-0.70710678118654752))",
    reference="x / 2 * (1 + erf(x / sqrt(2.0)))",
    error=_SMOOTH,
)
def gelu(torch: Any, x: Any) -> Any:
    return torch.nn.functional.gelu(x)


@activation
@primitive(
    # (1 + tanh u) / 2 is sigmoid 2u, which does not cancel for negative values.
    cuda="times_sigmoid(x, x * (Real(1.5957691216057308) + Real(1.5957691216057308 * 0.044715) * x * x))",
    reference="x / 2 * (1 + tanh(sqrt(2 / 3.14159265358979323846) * (x + 0.044715 * x * x * x)))",
    error=_SMOOTH,
)
def gelu_tanh(torch: Any, x: Any) -> Any:
    return torch.nn.functional.gelu(x, approximate="tanh")


@activation
@primitive(cuda="times_sigmoid(x, x)", reference="x / (1 + exp(-x))", error=_SMOOTH)
def silu(torch: Any, x: Any) -> Any:
    return torch.nn.functional.silu(x)


@activation
def swiglu_oai(gate: Node, up: Node) -> Node:
    """gpt-oss's."""
    return (at_least(at_most(up, 7), -7) + 1) * quick_gelu(at_most(gate, 7))

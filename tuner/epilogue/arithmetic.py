"""The operators and the plain functions of the field `epilogue`. Those that are also activations are in `functions`.

An error of UNDEFINED says that a right kernel may give anything, as it may near a pole.
"""

from typing import Any

from gemmsmith.tuner.epilogue.graph import primitive

_TOO_CLOSE_TO_TELL = "dx + dy > 0 && fabs(x - y) <= dx + dy ? 1.0 : 0.0"


@primitive(cuda="sum_of(x, -y)", reference="x - y", error="dx + dy", rounds=True)
def subtract(torch: Any, x: Any, y: Any) -> Any:
    return x - y


@primitive(
    cuda="quotient(x, y)",
    reference="x / y",
    error="fabs(y) > dy ? (dx + fabs(x / y) * dy + (fabs(x) + dx) * FINE) / (fabs(y) - dy) : UNDEFINED",
    rounds=True,
    positive="y",
)
def divide(torch: Any, x: Any, y: Any) -> Any:
    return x / y


@primitive(cuda="-x", reference="-x", error="dx")
def negate(torch: Any, x: Any) -> Any:
    return -x


@primitive(cuda="x < y", reference="x < y ? 1.0 : 0.0", error=_TOO_CLOSE_TO_TELL)
def less(torch: Any, x: Any, y: Any) -> Any:
    return (x < y).to(x.dtype)


@primitive(cuda="x <= y", reference="x <= y ? 1.0 : 0.0", error=_TOO_CLOSE_TO_TELL)
def less_or_equal(torch: Any, x: Any, y: Any) -> Any:
    return (x <= y).to(x.dtype)


@primitive(cuda="x > y", reference="x > y ? 1.0 : 0.0", error=_TOO_CLOSE_TO_TELL)
def greater(torch: Any, x: Any, y: Any) -> Any:
    return (x > y).to(x.dtype)


@primitive(cuda="x >= y", reference="x >= y ? 1.0 : 0.0", error=_TOO_CLOSE_TO_TELL)
def greater_or_equal(torch: Any, x: Any, y: Any) -> Any:
    return (x >= y).to(x.dtype)


@primitive(cuda="x == y", reference="x == y ? 1.0 : 0.0", error=_TOO_CLOSE_TO_TELL)
def equal(torch: Any, x: Any, y: Any) -> Any:
    return (x == y).to(x.dtype)


@primitive(cuda="x != y", reference="x != y ? 1.0 : 0.0", error=_TOO_CLOSE_TO_TELL)
def unequal(torch: Any, x: Any, y: Any) -> Any:
    return (x != y).to(x.dtype)


@primitive(
    cuda="x != 0 ? y : z",
    reference="x != 0 ? y : z",
    error="dx > 0 && dx >= fabs(x) ? fabs(y - z) + dy + dz : x != 0 ? dy : dz",
    selects=True,
)
def where(torch: Any, x: Any, y: Any, z: Any) -> Any:
    return torch.where(x != 0, y, z)


@primitive(cuda="smaller(x, y)", reference="fmin(x, y)", error="x + dx < y - dy ? dx : y + dy < x - dx ? dy : dx + dy")
def minimum(torch: Any, x: Any, y: Any) -> Any:
    return torch.minimum(x, y)


@primitive(cuda="larger(x, y)", reference="fmax(x, y)", error="x - dx > y + dy ? dx : y - dy > x + dx ? dy : dx + dy")
def maximum(torch: Any, x: Any, y: Any) -> Any:
    return torch.maximum(x, y)


@primitive(cuda="smaller(larger(x, y), z)", reference="fmin(fmax(x, y), z)", error="fmax(dx, fmax(dy, dz))")
def clamp(torch: Any, x: Any, y: Any, z: Any) -> Any:
    return torch.minimum(torch.maximum(x, y), z)


@primitive(cuda="fabs(x)", reference="x < 0 ? -x : x", error="dx")
def absolute(torch: Any, x: Any) -> Any:
    return x.abs()


@primitive(cuda="exp(x)", reference="exp(x)", error="exp(x + dx) * (1 + FINE) - exp(x)", rounds=True)
def exp(torch: Any, x: Any) -> Any:
    return x.exp()


@primitive(
    cuda="log(x)",
    reference="log(x)",
    error="x > dx ? dx / (x - dx) * (1 + FINE) + fabs(log(x)) * FINE : UNDEFINED",
    positive="x",
)
def log(torch: Any, x: Any) -> Any:
    return x.log()


@primitive(
    cuda="sqrt(x)",
    reference="sqrt(x)",
    error="x >= dx ? sqrt(x) - sqrt(x - dx) + sqrt(x) * FINE : UNDEFINED",
    positive="x",
)
def sqrt(torch: Any, x: Any) -> Any:
    return x.sqrt()


@primitive(
    cuda="rsqrt(x)",
    reference="1 / sqrt(x)",
    error="x > dx ? (1 + FINE) / sqrt(x - dx) - 1 / sqrt(x) : UNDEFINED",
    positive="x",
)
def rsqrt(torch: Any, x: Any) -> Any:
    return x.rsqrt()


@primitive(cuda="tanh(x)", reference="tanh(x)", error="dx + (fabs(tanh(x)) + dx) * FINE")
def tanh(torch: Any, x: Any) -> Any:
    return x.tanh()


@primitive(cuda="erf(x)", reference="erf(x)", error="1.2 * dx + fabs(erf(x)) * FINE")
def erf(torch: Any, x: Any) -> Any:
    return x.erf()


@primitive(cuda="times_sigmoid(Real(1), x)", reference="1 / (1 + exp(-x))", error="dx / 4 + FINE")
def sigmoid(torch: Any, x: Any) -> Any:
    return x.sigmoid()

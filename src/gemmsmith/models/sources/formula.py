"""Writes an elementwise function of PyTorch as an `epilogue`, by recording what it does. It imports PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gemmsmith.models.layers import Tensor
from gemmsmith.tuner.epilogue.pytorch import sums_of

_WORDS = {"whole": "acc", "gate": "gate", "up": "up"}
_LARGEST_POWER = 4


def formula_of(function: Callable[[Tensor], Tensor], x: Tensor, gate: str) -> str | None:
    """What the function did to this product, if the language can say that. It may do otherwise to another one."""
    recorder = _Recorder(x, gate)
    with recorder:
        result = function(recorder.input)
    name = recorder.names.get(id(result))
    return name and "; ".join([*recorder.statements, f"d[m, n] = {name}"])


class _Recorder(TorchFunctionMode):  # type: ignore[misc]
    """A tensor has a name if it is one of the sums, or follows from those and from numbers by the `_STEPS`."""

    def __init__(self, x: Tensor, gate: str) -> None:
        super().__init__()
        self.input, self._sums = x.clone(), {_WORDS[half]: value for half, value in sums_of(x, gate).items()}
        self.statements: list[str] = []
        self.names: dict[int, str | None] = {}  # by a tensor's id
        self._tensors: list[Tensor] = []  # kept, so that no id is used twice
        self._name(self.input, self._sum_in(self.input))

    def __torch_function__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result, step = function(*args, **(kwargs or {})), function.__name__.strip("_")
        if step in _COPIES and id(args[0]) in self.names:
            self._name(result, self.names[id(args[0])])
        elif step in _STEPS:
            self._name(result, self._recorded(step, args, kwargs or {}))
        else:  # perhaps it takes the gate or the up out of the product, by any means
            for part in result if isinstance(result, tuple | list) else [result]:
                if torch.is_tensor(part):
                    self._name(part, self._sum_in(part))
        return result

    def _name(self, tensor: Tensor, name: str | None) -> None:
        self.names[id(tensor)] = name
        self._tensors.append(tensor)

    def _sum_in(self, tensor: Tensor) -> str | None:
        return next((word for word, value in self._sums.items() if torch.equal(tensor, value)), None)

    def _recorded(self, step: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
        def operand(value: Any) -> Any:
            if torch.is_tensor(value) and not self.names.get(id(value)):
                raise TypeError("a weight, or the result of a step that the language lacks")
            return self.names[id(value)] if torch.is_tensor(value) else value

        try:
            options = {key: operand(value) for key, value in kwargs.items() if key != "inplace"}
            expression = _STEPS[step](*map(operand, args), **options)
        except TypeError:  # or an option that changes the step, such as `alpha`
            return None
        self.statements.append(f"t{len(self.statements)} = {expression}")
        return f"t{len(self.statements) - 1}"


def _clamp(x: str, min: object = None, max: object = None) -> str:
    if min in (None, -inf):
        return x if max in (None, inf) else f"min({x}, {max})"
    return f"max({x}, {min})" if max in (None, inf) else f"clamp({x}, {min}, {max})"


def _power(x: str, exponent: object) -> str:
    if exponent not in range(1, _LARGEST_POWER + 1):
        raise TypeError("the language has no **")
    return " * ".join([x] * int(exponent))  # type: ignore[call-overload]


def _softplus(x: str) -> str:
    """In a form that cannot overflow."""
    return f"max({x}, 0) + log(1 + exp(-abs({x})))"


def _exactly(template: str) -> Callable[..., str]:
    """A step with one operand, or with two if the template has a `y`, and no options."""
    return (lambda x, y: template.format(x=x, y=y)) if "{y}" in template else (lambda x: template.format(x=x))


_COPIES = ("clone", "contiguous", "float", "to", "type_as")
_NAMESAKES = ("abs", "erf", "exp", "log", "relu", "rsqrt", "sigmoid", "silu", "sqrt", "tanh")
_TEMPLATES = {
    **{name: f"{name}({{x}})" for name in _NAMESAKES},
    **dict.fromkeys(("add", "iadd"), "{x} + {y}"),
    **dict.fromkeys(("sub", "isub"), "{x} - {y}"),
    **dict.fromkeys(("mul", "imul"), "{x} * {y}"),
    **dict.fromkeys(("div", "truediv", "itruediv"), "{x} / {y}"),
    **{"radd": "{y} + {x}", "rsub": "{y} - {x}", "rmul": "{y} * {x}", "rdiv": "{y} / {x}", "rtruediv": "{y} / {x}"},
    **{"lt": "{x} < {y}", "le": "{x} <= {y}", "gt": "{x} > {y}", "ge": "{x} >= {y}"},
    **dict.fromkeys(("minimum", "clamp_max"), "min({x}, {y})"),
    **dict.fromkeys(("maximum", "clamp_min"), "max({x}, {y})"),
    **{"neg": "-{x}", "square": "{x} * {x}", "reciprocal": "1 / {x}"},
    **{"relu6": "clamp({x}, 0, 6)", "hardswish": "{x} * clamp({x} + 3, 0, 6) / 6"},
}
# By PyTorch's name, without underscores at its ends. Each takes that function's arguments, with names for tensors.
_STEPS: dict[str, Callable[..., str]] = {
    **{name: _exactly(template) for name, template in _TEMPLATES.items()},
    "clamp": _clamp,
    "clip": _clamp,
    "pow": _power,
    "softplus": _softplus,
    "mish": lambda x: f"{x} * tanh({_softplus(x)})",
    "gelu": lambda x, approximate="none": f"{'gelu_tanh' if approximate == 'tanh' else 'gelu'}({x})",
    "hardtanh": lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val),
    "leaky_relu": lambda x, negative_slope=0.01: f"where({x} > 0, {x}, {x} * {negative_slope})",
    "where": lambda condition, x, y: f"where({condition}, {x}, {y})",
}

"""`Operator`, and the custom operator `gemmsmith::gemm` behind it."""

from typing import Any

import torch

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.torch.operators.library import define, listed, refuse_gradients, traced, unlisted
from gemmsmith.torch.operators.registry import Tensor, choose, function_of, register, workload_of
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.runtime.arrays import TORCH
from gemmsmith.tuner.runtime.function import Function, calls_of
from gemmsmith.tuner.runtime.packing import Packed
from gemmsmith.tuner.runtime.signature import with_extras
from gemmsmith.tuner.workload.arguments import output_arguments
from gemmsmith.tuner.workload.fields import Workload


class Operator:
    """A function of a bundle that torch.compile can trace. Make it outside the compiled code."""

    def __init__(self, function: Function) -> None:
        self._key, self._keywords = register(function), calls_of(function).keywords

    def __call__(
        self,
        a: Tensor | Packed,
        b: Tensor | Packed,
        *,
        alpha: float = 1,
        beta: float | None = None,
        **extras: Tensor | Packed | float | None,
    ) -> Tensor:
        """Returns a new D, or a tuple of the function's outputs, computed on the current stream."""
        self._keywords.check(extras)
        numbers = self._keywords.take_numbers(extras)
        pack_format, shape = None, []
        if isinstance(a, Packed):
            a, pack_format, shape = a.data, a.pack_format, list(a.shape)
        elif isinstance(b, Packed):
            b, pack_format, shape = b.data, b.pack_format, list(b.shape)
        if isinstance(down := extras.get("down"), Packed):
            extras["down"], pack_format = down.data, pack_format and f"{pack_format} {down.pack_format}"
        given = {"a": a, "b": b} | {name: tensor for name, tensor in extras.items() if tensor is not None}
        operator = torch.ops.gemmsmith.gemm.default if traced() else gemm
        names, tensors = " ".join(given), list(given.values())
        return unlisted(operator(self._key, names, tensors, alpha, beta, numbers, pack_format, shape))

    with_extras(__call__)


def gemm(
    key: str,
    names: str,
    tensors: list[Tensor],
    alpha: float,
    beta: float | None,
    numbers: list[float],
    pack_format: str | None,
    packed_shape: list[int],
) -> list[Tensor]:
    """`names` has each tensor's, with spaces between. A packed `down` adds its format to `pack_format` likewise."""
    w, given = workload_of(key), _checked_inputs(key, names, tensors)
    function, _, size = choose(key, TORCH.device("a", given["a"]), _rows(w, given["a"], packed_shape))
    workspace = given["a"].new_empty(size, dtype=torch.uint8) if size else None
    for name, packed_as in zip((w.packed_operand or "b", "down"), (pack_format or "").split(), strict=False):
        given[name] = Packed(given[name], packed_as, () if name == "down" else tuple(packed_shape))
    given |= zip(w.epilogue_graph.number_slots, numbers, strict=True)
    return listed(function(**given, alpha=alpha, beta=beta, workspace=workspace))


def _fake_gemm(key: str, names: str, tensors: list[Tensor], *options: Any) -> list[Tensor]:
    w, a = workload_of(key), _checked_inputs(key, names, tensors)["a"]
    at_m = w.replace(m=_rows(w, a, options[-1]))
    outputs = (argument.array(at_m) for argument in output_arguments(w))
    return [
        a.new_empty_strided(array.shape, array.strides, dtype=getattr(torch, DTYPES[array.dtype].array))
        for array in outputs
    ]


def _checked_inputs(key: str, names: str, tensors: list[Tensor]) -> dict[str, Tensor]:
    refuse_gradients(*tensors)
    given = dict(zip(names.split(), tensors, strict=True))
    for name in given.keys() & calls_of(function_of(key)).outputs:
        raise InvalidInput(name, "is an output, which an Operator makes itself; call the function to give it")
    return given


def _rows(w: Workload, a: Tensor, packed_shape: list[int]) -> Any:
    """M, which is symbolic under compilation."""
    if w.packed_operand == "a":
        if not packed_shape:
            raise InvalidInput("a", "should be the result of pack")
        return packed_shape[0]
    if a.ndim < 2:
        raise InvalidInput("a", f"has shape {tuple(a.shape)}, but should be a matrix [m, k]")
    return a.shape[-2] * (w.operand("a").per_byte if w.a_layout == "col" else 1)


define(
    gemm,
    _fake_gemm,
    "str key, str names, Tensor[] tensors, float alpha, float? beta, float[] numbers, "
    "str? pack_format, SymInt[] packed_shape",
    "Tensor[]",
    torch.Tag.needs_exact_strides,
)

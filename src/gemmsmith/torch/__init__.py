"""Tuned kernels in PyTorch models, for inference: eagerly, in CUDA graphs and under torch.compile."""

import csv
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from gemmsmith.torch import operators
from gemmsmith.torch.layer import autocasts, linear
from gemmsmith.torch.operators import Tensor, lines_of, traced
from gemmsmith.tuner.runtime.function import Function, spans_of
from gemmsmith.tuner.runtime.packing import Packed
from gemmsmith.tuner.runtime.signature import check_keywords, with_extras
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.layers import layers_of
from gemmsmith.tuner.workload.spec import Spec

__all__ = ["Operator", "Outcome", "swap", "workloads"]

_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32", torch.float64: "f64"}
_COLUMNS = ("name", "m", "n", "k", "dtype", "bias")
_log = logging.getLogger(__name__)


class Operator:
    """A function of a bundle that torch.compile can trace. Make it outside the compiled code."""

    def __init__(self, function: Function) -> None:
        self._key = operators.register(function)

    def __call__(
        self,
        a: Tensor | Packed,
        b: Tensor | Packed,
        *,
        alpha: float = 1,
        beta: float | None = None,
        **extras: Tensor | Packed | None,
    ) -> Tensor:
        """Returns a new D, computed on the current stream."""
        check_keywords(extras)
        pack_format, shape = None, []
        if isinstance(a, Packed):
            a, pack_format, shape = a.data, a.pack_format, list(a.shape)
        elif isinstance(b, Packed):
            b, pack_format, shape = b.data, b.pack_format, list(b.shape)
        if isinstance(down := extras.get("down"), Packed):
            extras["down"], pack_format = down.data, pack_format and f"{pack_format} {down.pack_format}"
        if not traced():
            return operators.multiply(self._key, a, b, shape, pack_format, alpha=alpha, beta=beta, **extras)
        given = extras | {"alpha": alpha, "beta": beta, "pack_format": pack_format, "packed_shape": shape}
        return torch.ops.gemmsmith.gemm.default(self._key, a, b, *[given.get(name) for name in operators.GEMM_OPTIONS])

    with_extras(__call__)


@dataclass(frozen=True)
class Outcome:
    """What `swap` did with one layer."""

    layer: str
    swapped: bool
    reason: str

    def __str__(self) -> str:
        return f"{self.layer or 'the model'}: {'swapped' if self.swapped else 'left alone'}: {self.reason}"


def workloads(
    model: torch.nn.Module, m: int | str | Sequence[int], *, out: str | PathLike[str] | None = None
) -> list[dict[str, Any]]:
    """One workload for each kind of linear layer, as `Client.submit` takes it. `out` is a CSV for `gemmsmith tune`."""
    rows = {}
    for _, layer in _linear_layers(model):
        if not _obstacle(layer):
            spec = Spec.parse(_fields(layer) | {"m": list(m) if isinstance(m, range) else m})
            values_of_m = ",".join(str(workload.m) for workload in spec.workloads)
            rows[spec.name] = {"name": spec.name, "m": values_of_m} | _fields(layer)
    if out is not None:
        with Path(out).open("w", newline="") as file:
            writer = csv.DictWriter(file, _COLUMNS)
            writer.writeheader()
            writer.writerows(rows.values())
    return list(rows.values())


def swap(model: torch.nn.Module, bundle: Mapping[str, Function]) -> list[Outcome]:
    """Makes each linear layer call its function of `bundle`, in place. Logs a warning for those that it leaves alone.

    A layer hands PyTorch every M that its function lost, or never raced. It stays the same object,
    so its parameters, hooks and tied weights are untouched.
    """
    by_workload = {lines_of(function)[0].manifest.workload.function_id: function for function in bundle.values()}
    outcomes, unsurveyed = [], set()
    for name, layer in _linear_layers(model):
        function, reason = _match(layer, by_workload)
        if function:
            layer.__class__, layer.gemmsmith_key = _TunedLinear, operators.register(function)
            unsurveyed |= {function.name} if _unsurveyed(function) else set()
        elif type(layer) is _TunedLinear:
            layer.__class__ = torch.nn.Linear
            del layer.gemmsmith_key
        outcomes.append(Outcome(name, function is not None, reason))
    for reason, count in Counter(outcome.reason for outcome in outcomes if not outcome.swapped).items():
        _log.warning("gemmsmith left %d of %d linear layers alone: %s", count, len(outcomes), reason)
    if unsurveyed:
        _log.warning(
            "gemmsmith has no spans for %s, which may be slower than PyTorch away from the tuned values of M; "
            "`gemmsmith tune --out` or `gemmsmith lock --update` on a GPU adds them",
            ", ".join(sorted(unsurveyed)),
        )
    return outcomes


class _TunedLinear(torch.nn.Linear):  # type: ignore[misc]
    gemmsmith_key: str

    def forward(self, input: Tensor) -> Tensor:
        if traced():
            if autocasts(input, self.weight):
                return super().forward(input)
            return torch.ops.gemmsmith.linear.default(self.gemmsmith_key, input, self.weight, self.bias)
        try:  # Module.__getattr__ takes about a microsecond for each
            weight, bias = self._parameters["weight"], self._parameters["bias"]
        except KeyError:  # pruning and sharding put plain attributes in their place
            weight, bias = self.weight, self.bias
        return linear(self.gemmsmith_key, input, weight, bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, gemmsmith={self.gemmsmith_key}"


def _linear_layers(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Linear]]:
    return ((layer.path, module) for module, layer in layers_of(model, torch.nn.Linear))


def _obstacle(layer: torch.nn.Linear) -> str | None:
    """Why no kernel can stand in for the layer."""
    if type(layer) not in (torch.nn.Linear, _TunedLinear):
        return f"{type(layer).__name__} is a subclass of Linear, and may compute something else"
    if "forward" in vars(layer):
        return "its forward method has been replaced"
    weight = layer.weight
    if type(weight) not in (torch.nn.Parameter, torch.Tensor):
        return f"its weight is a {type(weight).__name__}, not a plain tensor"
    if weight.dtype not in _TYPES:
        return f"its weight is {weight.dtype}, not one of {', '.join(_TYPES.values())}"
    if weight.layout != torch.strided or not weight.is_contiguous() or weight.data_ptr() % 16 or not weight.numel():
        return "its weight is empty, not contiguous, or not aligned to 16 bytes"
    return None


def _fields(layer: torch.nn.Linear) -> dict[str, Any]:
    n, k = layer.weight.shape
    return {"n": n, "k": k, "dtype": _TYPES[layer.weight.dtype], "bias": layer.bias is not None}


def _match(layer: torch.nn.Linear, by_workload: Mapping[str, Function]) -> tuple[Function | None, str]:
    """The function that the layer should call, if any, and why."""
    if obstacle := _obstacle(layer):
        return None, obstacle
    workload = Workload.parse(_fields(layer) | {"m": 1})
    function = by_workload.get(workload.function_id)
    if function is None:
        return None, f"the bundle has no kernel for {workload.default_name}"
    if not _unsurveyed(function):
        spans = spans_of(function)
        races = f"{function.name} is {', '.join(_race(span.speedup, span.label) for span in spans)}"
        if all(span.lost for span in spans):
            return None, f"cuBLASLt was faster: {races}"
        return function, f"{races}; PyTorch keeps the values of M that lost or were never raced"
    lines = lines_of(function)
    races = f"{function.name} is {', '.join(_race(line.manifest.speedup, line.manifest.workload.m) for line in lines)}"
    if all(line.slower for line in lines):
        return None, f"cuBLASLt was faster: {races}"
    if any(line.slower for line in lines):
        return function, f"{races}; PyTorch keeps the values of M where cuBLASLt was faster"
    return function, races


def _unsurveyed(function: Function) -> bool:
    """Whether it lacks spans on any architecture, as a draft does."""
    return bool({line.manifest.arch for line in lines_of(function)} - {span.arch for span in spans_of(function)})


def _race(speedup: float | None, m: int | str) -> str:
    return f"{'untimed' if speedup is None else f'{speedup:.2f}× cuBLASLt'} at M = {m}"

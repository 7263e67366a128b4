"""The custom operators behind `gemmsmith.torch`.

Each is a plain function, which an eager call runs directly, and is registered with the dispatcher for tracers.
An operator's arguments cannot hold a Function, so they name one by its key.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.tuner.errors import GemmsmithError, InvalidInput
from gemmsmith.tuner.manifest.format import Manifest
from gemmsmith.tuner.manifest.span import Span
from gemmsmith.tuner.manifest.versions import FIRST_EXTRAS, LATER_EXTRAS
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.runtime.function import Function, Packed
from gemmsmith.tuner.runtime.signature import EXTRA_NAMES
from gemmsmith.tuner.workload.arguments import matrix
from gemmsmith.tuner.workload.fields import Workload, digest

Tensor = Any  # PyTorch is optional, so types are checked without it

# The schema of `gemm` after its operands. Exported programs give these by position.
GEMM_OPTIONS = {
    **{each.name: "Tensor? {}" for each in FIRST_EXTRAS},
    "alpha": "float {}",
    "beta": "float? {}",
    "pack_format": "str? {}",
    "packed_shape": "SymInt[] {}",
    **{each.name: "Tensor? {}=None" for each in LATER_EXTRAS},
}


class Line(NamedTuple):
    manifest: Manifest
    max_m: int

    @property
    def slower(self) -> bool:
        """Whether cuBLASLt won at the tuned M, which is all that a function with no spans knows."""
        return self.manifest.speedup is not None and self.manifest.speedup < 1


class Choice(NamedTuple):
    function: Function
    pays: bool  # as far as is known
    workspace_bytes: int


_registry: dict[str, tuple[Function, list[Line]]] = {}


def lines_of(function: Function) -> list[Line]:
    return [Line(Manifest.model_validate(line["manifest"]), line["max_m"]) for line in function.dispatch]


def spans_of(function: Function) -> list[Span]:
    return [Span.model_validate(span) for span in function.spans]


def register(function: Function) -> str:
    """Returns the function's key. It is the same in every process, as PyTorch keeps compiled graphs on disk."""
    lines = lines_of(function)
    choices = [(line.manifest.id, line.max_m, line.slower) for line in lines]
    key = f"{function.name}:{digest([*choices, *function.spans])[:16]}"
    _registry.setdefault(key, (function, lines))
    return key


def traced() -> bool:
    """Whether something is recording operators. It would miss a kernel that was launched directly."""
    return bool(torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())


def gemm(key: str, a: Tensor, b: Tensor, *values: Any) -> Tensor:
    options, pack_format, packed_shape = _options(a, b, values)
    w = _workload(key)
    function, _, size = choose(key, a.get_device(), _rows(w, a, packed_shape))
    workspace = a.new_empty(size, dtype=torch.uint8) if size else None
    if pack_format:
        shape = packed_shape[0], packed_shape[1]
        a, b = (Packed(a, pack_format, shape), b) if w.packed_operand == "a" else (a, Packed(b, pack_format, shape))
    return function(a, b, workspace=workspace, **options)


def linear(key: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """What depends on M or on an address is decided in here, where it cannot split a compiled graph."""
    _refuse_gradients(x, weight, bias)
    shape = x.shape
    a = (x if len(shape) == 2 else x.reshape(-1, shape[-1])).contiguous()
    if a.data_ptr() % 16:
        a = a.clone()
    function, pays, size = choose(key, a.get_device(), a.shape[0])
    if pays:
        d = function(a, weight.t(), bias=bias, workspace=a.new_empty(size, dtype=torch.uint8) if size else None)
    else:
        d = torch.nn.functional.linear(a, weight, bias)
    return d if len(shape) == 2 else d.view(*shape[:-1], d.shape[1])


def _fake_gemm(key: str, a: Tensor, b: Tensor, *values: Any) -> Tensor:
    w, (_, _, packed_shape) = _workload(key), _options(a, b, values)
    d = matrix(w.operand("d").at(_rows(w, a, packed_shape)))
    return a.new_empty_strided(d.shape, d.strides, dtype=getattr(torch, DTYPES[d.dtype].array))


def _options(a: Tensor, b: Tensor, values: tuple[Any, ...]) -> tuple[dict[str, Any], str | None, list[int]]:
    """The function's keywords, and the packed operand's format and shape. The dispatcher drops trailing defaults."""
    options = {name: value for name, value in zip(GEMM_OPTIONS, values, strict=False) if value is not None}
    _refuse_gradients(a, b, *map(options.get, EXTRA_NAMES))
    return options, options.pop("pack_format", None), options.pop("packed_shape")


def _fake_linear(key: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    _refuse_gradients(x, weight, bias)
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _refuse_gradients(*tensors: Tensor | None) -> None:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                raise GemmsmithError(
                    "gemmsmith kernels are for inference and have no gradients, but an input or weight requires one; "
                    "call them under torch.inference_mode() or torch.no_grad()"
                )


def _rows(w: Workload, a: Tensor, packed_shape: list[int]) -> Any:
    """M, which is symbolic under compilation."""
    if w.packed_operand == "a":
        if not packed_shape:
            raise InvalidInput("a", "should be the result of pack")
        return packed_shape[0]
    if a.ndim < 2:
        raise InvalidInput("a", f"has shape {tuple(a.shape)}, but should be a matrix [m, k]")
    return a.shape[-2] * (w.operand("a").per_byte if w.a_layout == "col" else 1)


def _registered(key: str) -> tuple[Function, list[Line]]:
    if key not in _registry:
        raise GemmsmithError(f"{key} is not loaded in this process; call swap or Operator with its bundle first")
    return _registry[key]


def _workload(key: str) -> Workload:
    return _registered(key)[1][0].manifest.workload


@lru_cache(maxsize=16384)
def choose(key: str, device: int, m: int) -> Choice:
    if device < 0:
        raise InvalidInput("a", "is not on a CUDA device")
    function, lines = _registered(key)
    arch = driver.gpu(device).arch
    line = next((line for line in lines if line.manifest.arch == arch and m <= line.max_m), None)
    if spans := [span for span in spans_of(function) if span.arch == arch]:
        pays = any(span.min_m <= m <= span.max_m and not span.lost for span in spans)
    else:
        pays = not (line and line.slower)  # with no line, the call itself says what is missing
    return Choice(function, pays, line.manifest.workspace_bytes(m) if line else 0)


# torch.library.custom_op would put several Python wrappers around every call that a compiled graph makes.
_library = torch.library.Library("gemmsmith", "DEF")
_library.define("linear(str key, Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_declared = ", ".join(form.format(name) for name, form in GEMM_OPTIONS.items())
_library.define(f"gemm(str key, Tensor a, Tensor b, {_declared}) -> Tensor", tags=(torch.Tag.needs_exact_strides,))
for _real, _fake in ((linear, _fake_linear), (gemm, _fake_gemm)):
    _library.impl(_real.__name__, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemmsmith::{_real.__name__}", _fake, lib=_library)

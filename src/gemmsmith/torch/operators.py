"""The custom operator `gemmsmith::gemm`, and what it shares with `gemmsmith::linear`.

Each is a plain function, which an eager call runs directly, and is registered with the dispatcher for tracers.
An operator's arguments cannot hold a Function, so they name one by its key.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_compiling

from gemmsmith.intrins.arch import compatible_archs
from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.tuner.errors import GemmsmithError, InvalidInput
from gemmsmith.tuner.manifest import kernel
from gemmsmith.tuner.manifest.format import Manifest
from gemmsmith.tuner.manifest.versions import FIRST_EXTRAS, LATER_EXTRAS
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.runtime.arrays import TORCH
from gemmsmith.tuner.runtime.function import Function, calls_of, spans_of
from gemmsmith.tuner.runtime.packing import Packed
from gemmsmith.tuner.runtime.signature import EXTRA_NAMES
from gemmsmith.tuner.workload.arguments import matrix
from gemmsmith.tuner.workload.fields import Workload, digest

Tensor = Any  # PyTorch is optional, so types are checked without it

# The schema of `gemm` after its operands. Exported programs give these by position.
GEMM_OPTIONS = {
    **{each.name: "Tensor? {}" for each in FIRST_EXTRAS},
    "alpha": "float {}",
    "beta": "float? {}",
    "pack_format": "str? {}",  # a packed `down` adds its own, after a space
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


_registry: dict[str, Function] = {}


def lines_of(function: Function) -> list[Line]:
    return [Line(entry.kernel.manifest, entry.max_m) for entry in calls_of(function).entries]


def register(function: Function) -> str:
    """Returns the function's key. It is the same in every process, as PyTorch keeps compiled graphs on disk."""
    lines = lines_of(function)
    choices = [(line.manifest.id, line.max_m, line.slower) for line in lines]
    key = f"{function.name}:{digest([*choices, *function.spans])[:16]}"
    _registry.setdefault(key, function)
    return key


def traced() -> bool:
    """Whether something is recording operators. It would miss a kernel that was launched directly."""
    return is_compiling() or _len_torch_dispatch_stack() > 0 or _is_tracing()  # type: ignore[no-any-return]


def gemm(key: str, a: Tensor, b: Tensor, *values: Any) -> Tensor:
    return multiply(key, a, b, **_options(values))


def multiply(
    key: str, a: Tensor, b: Tensor, packed_shape: list[int], pack_format: str | None = None, **options: Any
) -> Tensor:
    """`gemm`, by keyword."""
    if torch.is_grad_enabled():
        refuse_gradients(a, b, *map(options.get, EXTRA_NAMES))
    w = _workload(key)
    function, _, size = choose(key, TORCH.device("a", a), _rows(w, a, packed_shape))
    workspace = a.new_empty(size, dtype=torch.uint8) if size else None
    if pack_format:
        shape, (first, _, second) = tuple(packed_shape), pack_format.partition(" ")
        a, b = (Packed(a, first, shape), b) if w.packed_operand == "a" else (a, Packed(b, first, shape))
        if second:
            options["down"] = Packed(options["down"], second, ())
    return function(a, b, workspace=workspace, **options)


def _fake_gemm(key: str, a: Tensor, b: Tensor, *values: Any) -> Tensor:
    w, options = _workload(key), _options(values)
    refuse_gradients(a, b, *map(options.get, EXTRA_NAMES))
    d = matrix(w.operand("d").at(_rows(w, a, options["packed_shape"])))
    return a.new_empty_strided(d.shape, d.strides, dtype=getattr(torch, DTYPES[d.dtype].array))


def _options(values: tuple[Any, ...]) -> dict[str, Any]:
    """The dispatcher drops trailing defaults."""
    return {name: value for name, value in zip(GEMM_OPTIONS, values, strict=False) if value is not None}


def refuse_gradients(*tensors: Tensor | None) -> None:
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


def _registered(key: str) -> Function:
    if key not in _registry:
        raise GemmsmithError(f"{key} is not loaded in this process; call swap or Operator with its bundle first")
    return _registry[key]


def _workload(key: str) -> Workload:
    return calls_of(_registered(key)).workload


@lru_cache(maxsize=16384)
def choose(key: str, device: int, m: int) -> Choice:
    function, gpu = _registered(key), driver.gpu(device)
    entry = kernel.choose(calls_of(function).entries, m, gpu.arch, gpu.shared_bytes)
    spans = spans_of(function)
    if not entry:  # PyTorch keeps what was never raced. With no spans, the call itself says what is missing.
        return Choice(function, not any(span.arch in compatible_archs(gpu.arch) for span in spans), 0)
    manifest = entry.kernel.manifest
    if spans := [span for span in spans if span.arch == manifest.arch]:
        pays = any(span.min_m <= m <= span.max_m and not span.lost for span in spans)
    else:
        pays = not Line(manifest, entry.max_m).slower
    return Choice(function, pays, manifest.workspace_bytes(m))


# torch.library.custom_op would put several Python wrappers around every call that a compiled graph makes.
_library = torch.library.Library("gemmsmith", "DEF")


def define(real: Callable[..., Tensor], fake: Callable[..., Tensor], parameters: str, *tags: Any) -> None:
    _library.define(f"{real.__name__}({parameters}) -> Tensor", tags=tags)
    _library.impl(real.__name__, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemmsmith::{real.__name__}", fake, lib=_library)


_declared = ", ".join(form.format(name) for name, form in GEMM_OPTIONS.items())
define(gemm, _fake_gemm, f"str key, Tensor a, Tensor b, {_declared}", torch.Tag.needs_exact_strides)

"""The custom operator `gemmsmith::gemm`, and what it shares with those behind swapped layers.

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
from gemmsmith.torch.inductor import called_directly
from gemmsmith.torch.policy import PLAIN, Policy
from gemmsmith.tuner.errors import GemmsmithError, InvalidInput
from gemmsmith.tuner.manifest import kernel
from gemmsmith.tuner.manifest.versions import FIRST_EXTRAS, LATER_EXTRAS
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.runtime.arrays import TORCH
from gemmsmith.tuner.runtime.function import Function, calls_of, spans_of
from gemmsmith.tuner.runtime.packing import Packed
from gemmsmith.tuner.runtime.signature import EXTRA_NAMES, check_keywords, with_extras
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


class Choice(NamedTuple):
    function: Function
    pays: bool  # as far as is known
    workspace_bytes: int


_registry: dict[str, Function] = {}
invariant_keys: set[str] = set()  # of the functions that are batch-invariant


class Operator:
    """A function of a bundle that torch.compile can trace. Make it outside the compiled code."""

    def __init__(self, function: Function) -> None:
        self._key = register(function)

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
            return multiply(self._key, a, b, shape, pack_format, alpha=alpha, beta=beta, **extras)
        given = extras | {"alpha": alpha, "beta": beta, "pack_format": pack_format, "packed_shape": shape}
        return torch.ops.gemmsmith.gemm.default(self._key, a, b, *[given.get(name) for name in GEMM_OPTIONS])

    with_extras(__call__)


def register(function: Function) -> str:
    """Returns the function's key. It is the same in every process, as PyTorch keeps compiled graphs on disk."""
    manifests = [(entry.kernel.manifest, entry.max_m) for entry in calls_of(function).entries]
    choices = [(each.id, max_m, each.speedup is not None and each.speedup < 1) for each, max_m in manifests]
    key = f"{function.name}:{digest([*choices, *function.spans])[:16]}"
    _registry.setdefault(key, function)
    if calls_of(function).workload.batch_invariant:
        invariant_keys.add(key)
    return key


def loaded(key: str) -> Function | None:
    return _registry.get(key)


def traced() -> bool:
    """Whether something is recording operators. It would miss a kernel that was launched directly."""
    return is_compiling() or _len_torch_dispatch_stack() > 0 or _is_tracing()  # type: ignore[no-any-return]


def gemm(key: str, a: Tensor, b: Tensor, *values: Any, **named: Any) -> Tensor:
    """Inductor names the options that have defaults."""
    return multiply(key, a, b, **_options(values) | named)


def multiply(
    key: str, a: Tensor, b: Tensor, packed_shape: list[int], pack_format: str | None = None, **options: Any
) -> Tensor:
    """`gemm`, by keyword."""
    if torch.is_grad_enabled():
        refuse_gradients(a, b, *map(options.get, EXTRA_NAMES))
    w = workload_of(key)
    function, _, size = choose(key, TORCH.device("a", a), _rows(w, a, packed_shape))
    workspace = a.new_empty(size, dtype=torch.uint8) if size else None
    if pack_format:
        shape, (first, _, second) = tuple(packed_shape), pack_format.partition(" ")
        a, b = (Packed(a, first, shape), b) if w.packed_operand == "a" else (a, Packed(b, first, shape))
        if second:
            options["down"] = Packed(options["down"], second, ())
    return function(a, b, workspace=workspace, **options)


def _fake_gemm(key: str, a: Tensor, b: Tensor, *values: Any) -> Tensor:
    w, options = workload_of(key), _options(values)
    refuse_gradients(a, b, *map(options.get, EXTRA_NAMES))
    d = matrix(w.operand("d").at(_rows(w, a, options["packed_shape"])))
    return a.new_empty_strided(d.shape, d.strides, dtype=getattr(torch, DTYPES[d.dtype].array))


def _options(values: tuple[Any, ...]) -> dict[str, Any]:
    """The dispatcher drops trailing defaults."""
    return {name: value for name, value in zip(GEMM_OPTIONS, values, strict=False) if value is not None}


def wants_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def refuse_gradients(*tensors: Tensor | None) -> None:
    if wants_gradients(*tensors):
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


def function_of(key: str) -> Function:
    if key not in _registry:
        raise GemmsmithError(f"{key} is not loaded in this process; call swap or Operator with its bundle first")
    return _registry[key]


def workload_of(key: str) -> Workload:
    return calls_of(function_of(key)).workload


@lru_cache(maxsize=16384)
def choose(key: str, device: int, m: int, policy: Policy = PLAIN) -> Choice:
    function, gpu = function_of(key), driver.gpu(device)
    entry = kernel.choose(calls_of(function).entries, m, gpu.arch, gpu.shared_bytes)
    spans = spans_of(function)
    if not entry:  # PyTorch keeps what was never raced. With no spans, the call itself says what is missing.
        return Choice(function, not any(span.arch in compatible_archs(gpu.arch) for span in spans), 0)
    manifest = entry.kernel.manifest
    return Choice(function, policy.pays(function, manifest.arch, m), manifest.workspace_bytes(m))


# torch.library.custom_op would put several Python wrappers around every call that a compiled graph makes.
_library = torch.library.Library("gemmsmith", "DEF")


def define(real: Callable[..., Tensor], fake: Callable[..., Tensor], parameters: str, *tags: Any) -> None:
    _library.define(f"{real.__name__}({parameters}) -> Tensor", tags=tags)
    _library.impl(real.__name__, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemmsmith::{real.__name__}", called_directly(real, fake), lib=_library)


_declared = ", ".join(form.format(name) for name, form in GEMM_OPTIONS.items())
define(gemm, _fake_gemm, f"str key, Tensor a, Tensor b, {_declared}", torch.Tag.needs_exact_strides)

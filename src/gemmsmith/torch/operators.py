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
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.runtime.arrays import TORCH
from gemmsmith.tuner.runtime.function import Function, calls_of, spans_of
from gemmsmith.tuner.runtime.packing import Packed
from gemmsmith.tuner.runtime.signature import check_keywords, with_extras
from gemmsmith.tuner.workload.arguments import matrix
from gemmsmith.tuner.workload.fields import Workload, digest

Tensor = Any  # PyTorch is optional, so types are checked without it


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
        """Returns a new D, or a tuple of the function's outputs, computed on the current stream."""
        check_keywords(extras)
        pack_format, shape = None, []
        if isinstance(a, Packed):
            a, pack_format, shape = a.data, a.pack_format, list(a.shape)
        elif isinstance(b, Packed):
            b, pack_format, shape = b.data, b.pack_format, list(b.shape)
        if isinstance(down := extras.get("down"), Packed):
            extras["down"], pack_format = down.data, pack_format and f"{pack_format} {down.pack_format}"
        given = {"a": a, "b": b} | {name: tensor for name, tensor in extras.items() if tensor is not None}
        operator = torch.ops.gemmsmith.gemm.default if traced() else gemm
        return unlisted(operator(self._key, " ".join(given), list(given.values()), alpha, beta, pack_format, shape))

    with_extras(__call__)


def register(function: Function) -> str:
    """Returns the function's key. It is the same in every process, as PyTorch keeps compiled graphs on disk."""
    manifests = [(entry.kernel.manifest, entry.max_m) for entry in calls_of(function).entries]
    choices = [
        (manifest.id, max_m, manifest.speedup is not None and manifest.speedup < 1) for manifest, max_m in manifests
    ]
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


def gemm(
    key: str,
    names: str,
    tensors: list[Tensor],
    alpha: float,
    beta: float | None,
    pack_format: str | None,
    packed_shape: list[int],
) -> list[Tensor]:
    """`names` has each tensor's, with spaces between. A packed `down` adds its format to `pack_format` likewise."""
    w, given = workload_of(key), _checked_inputs(key, names, tensors)
    function, _, size = choose(key, TORCH.device("a", given["a"]), _rows(w, given["a"], packed_shape))
    workspace = given["a"].new_empty(size, dtype=torch.uint8) if size else None
    for name, packed_as in zip((w.packed_operand or "b", "down"), (pack_format or "").split(), strict=False):
        given[name] = Packed(given[name], packed_as, () if name == "down" else tuple(packed_shape))
    return listed(function(**given, alpha=alpha, beta=beta, workspace=workspace))


def _fake_gemm(key: str, names: str, tensors: list[Tensor], *options: Any) -> list[Tensor]:
    w, a = workload_of(key), _checked_inputs(key, names, tensors)["a"]
    m, dtype = _rows(w, a, options[-1]), getattr(torch, DTYPES[w.out_dtype].array)
    if w.outputs_apart:
        return [a.new_empty((m, len(columns)), dtype=dtype) for columns in w.projections]
    d = matrix(w.operand("d").at(m))
    return [a.new_empty_strided(d.shape, d.strides, dtype=dtype)]


def _checked_inputs(key: str, names: str, tensors: list[Tensor]) -> dict[str, Tensor]:
    refuse_gradients(*tensors)
    given = dict(zip(names.split(), tensors, strict=True))
    for name in given.keys() & calls_of(function_of(key)).outputs:
        raise InvalidInput(name, "is an output, which an Operator makes itself; call the function to give it")
    return given


def listed(outputs: Tensor | tuple[Tensor, ...]) -> list[Tensor]:
    """A function's result, as an operator returns it."""
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def unlisted(outputs: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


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


def define(
    real: Callable[..., Tensor], fake: Callable[..., Tensor], parameters: str, returns: str = "Tensor", *tags: Any
) -> None:
    _library.define(f"{real.__name__}({parameters}) -> {returns}", tags=tags)
    _library.impl(real.__name__, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemmsmith::{real.__name__}", called_directly(real, fake), lib=_library)


define(
    gemm,
    _fake_gemm,
    "str key, str names, Tensor[] tensors, float alpha, float? beta, str? pack_format, SymInt[] packed_shape",
    "Tensor[]",
    torch.Tag.needs_exact_strides,
)

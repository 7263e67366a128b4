"""The functions that are loaded. An operator's arguments cannot hold a Function, so they name one by its key."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any, NamedTuple

from gemmsmith.intrins.arch import compatible_archs
from gemmsmith.torch.operators.policy import FUSED, PLAIN, Policy, Race, races_of
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.manifest import kernel
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.runtime.function import Function, calls_of, spans_of
from gemmsmith.tuner.workload.fields import Workload, digest

Tensor = Any  # PyTorch is optional, so types are checked without it


class Choice(NamedTuple):
    function: Function
    pays: bool  # as far as is known
    workspace_bytes: int


_registry: dict[str, Function] = {}
invariant_keys: set[str] = set()  # of the functions that are batch-invariant


def register(function: Function, overruled: Collection[Race] = ()) -> str:
    """Returns the function's key. It is the same in every process, as PyTorch keeps compiled graphs on disk.

    It ends with the index of each overruled span, as in `up:0123456789abcdef+3+7`. So two models can differ in those,
    and an exported graph keeps them.
    """
    manifests = [(entry.kernel.manifest, entry.max_m) for entry in calls_of(function).entries]
    choices = [
        (manifest.id, max_m, manifest.speedup is not None and manifest.speedup < 1) for manifest, max_m in manifests
    ]
    key = f"{function.name}:{digest([*choices, *function.spans])[:16]}"
    _registry.setdefault(key, function)
    if calls_of(function).workload.batch_invariant:
        invariant_keys.add(key)
    return key + "".join(f"+{index}" for index, race in enumerate(races_of(function)) if race in overruled)


def _split(key: str) -> tuple[str, list[str]]:
    """The key of the function alone, and the indices after it."""
    name, colon, end = key.rpartition(":")
    digits, *indices = end.split("+")
    return name + colon + digits, indices


def loaded(key: str) -> Function | None:
    return _registry.get(key) or _registry.get(_split(key)[0])


def function_of(key: str) -> Function:
    if not (function := loaded(key)):
        raise GemmsmithError(f"{key} is not loaded in this process; call swap or Operator with its bundle first")
    return function


def workload_of(key: str) -> Workload:
    return calls_of(function_of(key)).workload


def policy_of(key: str) -> Policy:
    function, w = function_of(key), workload_of(key)
    policy = FUSED if w.top_k or w.widths or w.activation != "none" else PLAIN
    if not (indices := _split(key)[1]):
        return policy.over(function)
    races = races_of(function)
    return policy.over(function, (races[int(index)] for index in indices))


@lru_cache(maxsize=16384)
def choose(key: str, device: int, m: int) -> Choice:
    function, gpu = function_of(key), driver.gpu(device)
    entry = kernel.choose(calls_of(function).entries, m, gpu.arch, gpu.shared_bytes)
    spans = spans_of(function)
    if not entry:  # PyTorch keeps what was never raced. With no spans, the call itself says what is missing.
        return Choice(function, not any(span.arch in compatible_archs(gpu.arch) for span in spans), 0)
    manifest = entry.kernel.manifest
    return Choice(function, policy_of(key).pays(function, manifest.arch, m), manifest.workspace_bytes(m))

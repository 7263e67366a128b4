"""Tuned GEMM kernels. These names are the Python interface; every submodule but `torch` is private.

Each is imported on first use, so that `import gemmsmith` loads neither CUDA nor the server's libraries.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gemmsmith.service.client.rest import Client
    from gemmsmith.tuner.bundle.load import load
    from gemmsmith.tuner.errors import GemmsmithError, InvalidInput
    from gemmsmith.tuner.runtime.function import Function
    from gemmsmith.tuner.runtime.packing import Packed
    from gemmsmith.tuner.runtime.weights import Quantised, prune, quantise, unpack_awq, unpack_gptq

__all__ = [
    "Client",
    "Function",
    "GemmsmithError",
    "InvalidInput",
    "Packed",
    "Quantised",
    "load",
    "prune",
    "quantise",
    "unpack_awq",
    "unpack_gptq",
]

_HOMES = {
    "Client": "service.client.rest",
    "Function": "tuner.runtime.function",
    "GemmsmithError": "tuner.errors",
    "InvalidInput": "tuner.errors",
    "Packed": "tuner.runtime.packing",
    "Quantised": "tuner.runtime.weights",
    "load": "tuner.bundle.load",
    "prune": "tuner.runtime.weights",
    "quantise": "tuner.runtime.weights",
    "unpack_awq": "tuner.runtime.weights",
    "unpack_gptq": "tuner.runtime.weights",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gemmsmith' has no attribute {name!r}")
    return getattr(import_module(f"gemmsmith.{_HOMES[name]}"), name)

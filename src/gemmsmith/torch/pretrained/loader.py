"""`from_pretrained`: loads a model, and then tunes it. transformers is imported only by a call."""

import os
import re
from collections.abc import Mapping
from os import PathLike
from typing import Any

import torch

from gemmsmith.models.layers import Module
from gemmsmith.models.rows import DEFAULT_M
from gemmsmith.torch.placement import swap
from gemmsmith.torch.pretrained.adapters import check_later_adapters
from gemmsmith.torch.pretrained.layers import QuantisedExperts, QuantisedLinear
from gemmsmith.torch.pretrained.parameter_count import count_quantised_parameters
from gemmsmith.torch.tuning import Rows, specs_of, tune
from gemmsmith.tuner.errors import GemmsmithError, InvalidInput
from gemmsmith.tuner.runtime.function import Function

_EVERY_GPU = ("auto", "balanced", "balanced_low_0", "sequential")  # as a device_map


def from_pretrained(
    name_or_folder: str | PathLike[str],
    m: Rows = DEFAULT_M,
    *,
    dtype: torch.dtype | str = "auto",
    device: torch.device | str | int = "cuda",
    model_class: Any = None,
    bundle: Mapping[str, Function] | None = None,
    out: str | PathLike[str] | None = None,
    server: str | None = None,
    trials: int | None = None,
    seconds: float | None = None,
    **options: Any,
) -> Module:
    """A transformers model on one GPU, with tuned kernels. Quantised layers stay quantised.

    `m`, `out`, `server`, `trials` and `seconds` are as in `tune`. With a `bundle` that `out` kept, nothing is tuned.
    `model_class` is by default the one that the config names, and `options` go to its `from_pretrained`.
    """
    try:
        from gemmsmith.torch.pretrained.stock_model import load_model
    except ModuleNotFoundError as error:
        raise GemmsmithError(f"from_pretrained needs {error.name}; install gemmsmith[models]") from None

    specs_of([{"n": 1, "k": 1}], m)  # a wrong `m` should not wait for a download
    if bundle is not None and (out, server, trials, seconds) != (None,) * 4:
        raise InvalidInput("bundle", "leaves nothing to tune, so out, server, trials and seconds do not apply")
    if (device_map := options.pop("device_map", None)) is not None:
        if device != "cuda":
            raise InvalidInput("device_map", "does not go with device; name the GPU with one of them")
        device = _only_gpu_of(device_map)
    model = load_model(str(name_or_folder), dtype, _gpu(device), model_class, options)
    if bundle is None:
        outcomes = tune(model, m, out=out, server=server, trials=trials, seconds=seconds).outcomes
    else:
        outcomes = swap(model, bundle)
    quantised = {
        path: module for path, module in model.named_modules() if isinstance(module, QuantisedLinear | QuantisedExperts)
    }
    for outcome in outcomes:
        if outcome.layer in quantised and not outcome.swapped:
            raise GemmsmithError(f"{outcome.layer} is quantised, and has no kernel: {outcome.reason}")
    if quantised:
        count_quantised_parameters(model)
        check_later_adapters(model, quantised)
    return model


def _only_gpu_of(device_map: object) -> str:
    """As transformers reads it, where a bare "cuda" is the GPU of this rank."""
    if device_map == "cuda":
        return f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
    if device_map in _EVERY_GPU and torch.cuda.device_count() == 1:
        return "cuda:0"
    places = device_map.values() if isinstance(device_map, Mapping) else [device_map]
    names = {f"cuda:{place}" if isinstance(place, int) else str(place) for place in places}
    if len(names) != 1 or not re.fullmatch(r"cuda(:\d+)?", name := names.pop()):
        raise InvalidInput("device_map", f"should name one GPU, such as 'cuda:0', not {device_map!r:.100}")
    return name


def _gpu(device: torch.device | str | int) -> torch.device:
    if not torch.cuda.is_available():
        raise GemmsmithError("from_pretrained needs an NVIDIA GPU, and PyTorch sees none")
    found, count = torch.device(device), torch.cuda.device_count()
    if found.type != "cuda" or (found.index or 0) >= count:
        raise InvalidInput("device", f"should be one of the {count} GPUs, such as 'cuda:0', not {device!r}")
    return torch.device("cuda", torch.cuda.current_device() if found.index is None else found.index)

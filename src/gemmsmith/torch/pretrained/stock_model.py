"""From a checkpoint's name to its model, through transformers. Quantised layers are in place, but not yet read."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import ADAPTER_CONFIG_NAME, cached_file

from gemmsmith.models.layers import Module
from gemmsmith.models.sources import quantisation
from gemmsmith.models.sources.config import Config
from gemmsmith.service.imports.folders import CONFIG, QUANTISERS_FILES, quantiser_beside
from gemmsmith.torch.pretrained.checkpoint import check_config
from gemmsmith.torch.pretrained.fp8_quantiser import Fp8Settings
from gemmsmith.torch.pretrained.quantiser import Settings
from gemmsmith.torch.pretrained.stored import refuse
from gemmsmith.torch.pretrained.unused import check_unused
from gemmsmith.tuner.errors import InvalidInput

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_SIXTEEN_BITS = ("auto", "float16", "half", "bfloat16", torch.float16, torch.bfloat16)


def load_model(name: str, dtype: Any, device: torch.device, model_class: Any, options: Mapping[str, Any]) -> Module:
    options = {"dtype": dtype} | dict(options)
    to_fp8 = None if (asked := options.pop("quantization_config", None)) is None else Fp8Settings(asked, device)
    dtype = options.pop("torch_dtype", options.pop("dtype"))
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    has_adapter = _file(name, ADAPTER_CONFIG_NAME, hub)
    if has_adapter and not _file(name, CONFIG, hub):
        refuse(name, "is an adapter; load its base model, and then call load_adapter")
    config, rest = transformers.AutoConfig.from_pretrained(name, return_unused_kwargs=True, **options)
    rest = {key: value for key, value in rest.items() if key in options} | hub
    rest |= {key: options[key] for key in options.keys() & {"trust_remote_code"}}

    settings, beside = Config(config.to_dict()), _beside(name, hub)
    found = quantisation.read(settings, beside)
    if (found or to_fp8) and dtype not in _SIXTEEN_BITS:
        raise InvalidInput("dtype", f"should be float16 or bfloat16 for a quantised model, not {dtype}")
    if found and to_fp8:
        raise InvalidInput("quantization_config", "does not apply, as the checkpoint's own says how it is quantised")
    if (found or to_fp8) and has_adapter:  # transformers would then report on the adapter's tensors alone
        refuse(name, "has an adapter beside its weights; move that to a folder of its own, and call load_adapter")
    if to_fp8:
        rest["quantization_config"] = to_fp8
    if found:
        check_config(name, found)
        rest["quantization_config"] = Settings(replace(found, backtracking=True), device)
        _name_lone_file(config, Path(name, hub.get("subfolder", "")))
    for part in _parts(config):  # or transformers would call the format's own library
        for key in ("quantization_config", "compression_config"):
            vars(part).pop(key, None)

    rest.setdefault("use_kernels", False)  # the Hub's would replace forward methods, and multiply in place of ours
    loader = model_class or _class_of(config)
    model, report = loader.from_pretrained(name, config=config, dtype=dtype, output_loading_info=True, **rest)
    # transformers only warns of a tensor that it passed over, or of a weight that it made up.
    declared = bool(beside or settings.find("quantization_config", "compression_config"))
    shortened = "num_hidden_layers" in options
    check_unused(model, report["unexpected_keys"], settings, quantised=declared, shortened=shortened)
    if found and (missing := sorted(report["missing_keys"])):
        refuse(missing[0], f"is missing, or stored in a way that cannot be read into a {type(model).__name__}")
    # With gradients on, as they are by default, trainable embeddings would send every layer down the slow path.
    return (model.requires_grad_(False) if found or to_fp8 else model).to(device)


def _file(name: str, file: str, hub: Mapping[str, Any]) -> str | None:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)  # type: ignore[no-any-return]


def _beside(name: str, hub: Mapping[str, Any]) -> dict[str, Any] | None:
    path = next(filter(None, (_file(name, file, hub) for file in QUANTISERS_FILES)), None)
    return quantiser_beside(Path(path).with_name(CONFIG)) if path else None


def _name_lone_file(config: Any, folder: Path) -> None:
    """AutoGPTQ calls its file gptq_model-4bit-128g.safetensors, or the like."""
    if len(files := list(folder.glob("*.safetensors"))) == 1 and not list(folder.glob("*.safetensors.index.json")):
        config.transformers_weights = files[0].name


def _parts(config: Any) -> Iterator[Any]:
    yield config
    for value in list(vars(config).values()):
        if isinstance(value, transformers.PreTrainedConfig):
            yield from _parts(value)


def _class_of(config: Any) -> Any:
    """The class that saved the checkpoint or, for one that is not in transformers, the likeliest."""
    named = getattr(transformers, Config(vars(config)).architecture, None)
    if named and isinstance(config, named.config_class):
        return named
    remote = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
    causal = remote or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if causal else transformers.AutoModel

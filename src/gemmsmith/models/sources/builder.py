"""The process that `builder_process` starts: builds a config's model on the meta device, and prints its layers."""

import json
import re
import resource
import sys
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
import transformers
from pydantic import TypeAdapter
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.models.auto import modeling_auto

from gemmsmith.models.layers import Layer, Model, Module
from gemmsmith.models.sources.builder_process import ANSWER, MAX_MEMORY, MAX_SECONDS, Answer
from gemmsmith.models.sources.config import Config
from gemmsmith.models.sources.modules import layers_of
from gemmsmith.models.sources.quantisation import Modules
from gemmsmith.tuner.errors import InvalidInput

_INSTEAD = "give the checkpoint's folder without --for, so that it is read from its headers"
# For a config that names no architecture: one that predicts tokens, or else the bare model.
_TASKS = ("IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM")
# Kimi K2, for one, has a model_type of its own and DeepSeek's architecture.
_BY_ARCHITECTURE = {name: model_type for model_type, name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()}


def describe(values: Mapping[str, Any]) -> Model:
    return built(values)[1]


def built(values: Mapping[str, Any], **options: Any) -> tuple[Module, Model]:
    """The model on the meta device, and its layers. `options` are those of transformers' `from_config`."""
    config, version = Config(values), f"transformers {transformers.__version__}"
    notes = []
    if config.model_type not in transformers.CONFIG_MAPPING:
        problem = f"model_type {config.model_type!r} is unknown to {version}, and a repository's own code is never run"
        if not (known_type := _BY_ARCHITECTURE.get(config.architecture)):
            raise InvalidInput("file", f"{problem}; upgrade transformers, or {_INSTEAD}")
        notes.append(f"{problem}, so it is assumed to have the layers of transformers' {config.architecture}")
        config = Config({**values, "model_type": known_type})
    try:
        settings = transformers.CONFIG_MAPPING[config.model_type].from_dict(
            deepcopy({**config.values, "model_type": config.model_type})
        )
        with torch.device("meta"):
            model = _architecture(config, type(settings))._from_config(settings, **options)
        found = {module: _block_diagonal(module, layer) for module, layer in layers_of(model)}
        layers = list(found.values())
        heads = getattr(settings.get_text_config(), "num_attention_heads", None)
        aliases, parts = _checkpoints_names(model, layers)
    except (InvalidInput, MemoryError):
        raise
    except Exception as error:  # a model's constructor may raise anything
        problem = f"{version} cannot build this {config.model_type} config ({_cause(error)})"
        raise InvalidInput("file", f"{problem}; {_INSTEAD}") from None
    if unread := ", ".join(sorted(set(_unread(model, set(found))))):
        notes.append(f"the GEMMs of {unread} are stored in a way that is not read, and are missing")
    in_f32 = Modules(model._keep_in_fp32_modules or ())
    precise = [layer.path for layer in layers if in_f32.holds(layer.path, backtracking=False)]
    return model, Model(layers, heads if type(heads) is int else None, aliases, parts, precise, notes=notes)


def _block_diagonal(module: Module, layer: Layer) -> Layer:
    """A linear layer with `n_groups` is that many GEMMs, whose weights lie one below another."""
    count = getattr(module, "n_groups", 1) if isinstance(module, torch.nn.Linear) else 1
    return replace(layer, n=layer.n // count, side_by_side=count)


def _architecture(config: Config, config_class: type) -> Any:
    """Always a class of transformers itself."""
    source = import_module(config_class.__module__.rpartition(".")[0])
    tables = [*(f"MODEL_FOR_{task}_MAPPING_NAMES" for task in _TASKS if config.has_head), "MODEL_MAPPING_NAMES"]
    usual = [getattr(modeling_auto, table).get(config.model_type, "") for table in tables]
    for name in (config.architecture, *(name if isinstance(name, str) else name[0] for name in usual)):
        found = getattr(source, name, None) or (getattr(transformers, name, None) if name in usual else None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    # What is left is a part of a model, or a model with no usual task.
    for name in sorted(source.__all__, key=lambda name: (len(name), name)):
        found = getattr(source, name) if re.search(r"(?<!Trained)Model$|For|coder$", name) else None
        if getattr(found, "config_class", None) is config_class:
            return found
    raise InvalidInput("file", f"{config.model_type} is only a part of a model; give the whole model's config.json")


def _checkpoints_names(model: Module, layers: list[Layer]) -> tuple[dict[str, list[str]], dict[str, list[list[str]]]]:
    """A `Model`'s aliases and parts. transformers renames and joins modules as it loads them."""
    undo = [transform.reverse_transform() for transform in get_model_conversion_mapping(model, add_legacy=False)[::-1]]
    aliases, parts = {}, {}
    for layer in layers if undo else ():
        key = f"{layer.path}.{'down_proj' if layer.groups > 1 else 'weight'}"
        first, *others = (sorted(set(map(_path_of, keys)) - {layer.path}) for keys in _undone(key, undo))
        if others:
            parts[layer.path] = [first, *others]
        elif first:
            aliases[layer.path] = first
    return aliases, parts


def _undone(key: str, undo: list[Any]) -> list[set[str]]:
    """For each tensor that this one is made of, the keys that it may have had.

    A renaming may or may not have applied: MiniMax's `block_sparse_moe` becomes `mlp`, which its dense blocks have.
    """
    parts = [{key}]
    for transform in undo:
        splits = len(transform.source_patterns) == 1 and len(targets := transform.target_patterns) > 1
        renamed = [{transform.rename_source_key(name)[0] for name in keys} - keys for keys in parts]
        if splits and len(parts) == 1 and renamed[0]:  # which gave the first of the targets
            parts = [{name.replace(targets[0], target, 1) for name in renamed[0]} for target in targets]
        else:
            parts = [keys | more for keys, more in zip(parts, renamed, strict=True)]
    return parts


def _path_of(key: str) -> str:
    return key.removesuffix(".weight").replace("*", "0")


def _unread(model: Module, read: set[Module]) -> Iterator[str]:
    """The classes of modules that look as if they multiply by weights of their own."""
    for module in model.modules():
        kind, own = type(module).__name__, module.named_parameters(recurse=False)
        weights = [
            name
            for name, parameter in own
            if parameter.squeeze().ndim > 1 and not re.search("bias|token|pos|emb", name)
        ]
        if weights and module not in read and re.search(r"Expert|Linear$|GLU|LSTM|GRU|Attention$", kind):
            yield kind


def _cause(error: Exception) -> str:
    text = " ".join(str(error).split())
    if library := re.search(r"requires the (\S+) library", text):
        return f"it needs the package {library[1]}"
    if isinstance(error, OSError) or "offline" in text.lower():
        return "it refers to another model, and nothing is downloaded"
    return f"{type(error).__name__}: {text[:200]}"


def serve(answer_to: Callable[[Any], Answer], answers: TypeAdapter[Answer | str]) -> None:
    """Reads one question as JSON, and prints the answer, or why there is none."""
    for kind, limit in ((resource.RLIMIT_DATA, MAX_MEMORY), (resource.RLIMIT_CPU, MAX_SECONDS)):
        soft, hard = resource.getrlimit(kind)
        resource.setrlimit(kind, (limit if soft == resource.RLIM_INFINITY else min(soft, limit), hard))
    try:
        answer: Answer | str = answer_to(json.load(sys.stdin))
    except InvalidInput as error:
        answer = error.problem
    except MemoryError:
        answer = f"building the model took more than the limit of {MAX_MEMORY >> 30} GiB"
    print(answers.dump_json(answer).decode())


if __name__ == "__main__":
    serve(describe, ANSWER)

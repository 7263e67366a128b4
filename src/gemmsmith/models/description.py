"""From a config or a checkpoint's headers to the model's layers, each with its role and how it is stored."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from gemmsmith.models.formats import Format
from gemmsmith.models.layers import UNKNOWN_ACTIVATION, Layer, Model
from gemmsmith.models.names import EXPERT, Named, named, role_of, some_of
from gemmsmith.models.sources import builder_process, quantisation, safetensors
from gemmsmith.models.sources.config import Config
from gemmsmith.models.sources.families import FAMILIES
from gemmsmith.models.sources.quantisation import Quantisation
from gemmsmith.models.sources.safetensors import Tensors
from gemmsmith.models.types import spelt
from gemmsmith.tuner.errors import InvalidInput

# What lists of exemptions name beside the layers: modules that are no GEMM, are spared anyway, or are not built.
_NEVER_QUANTISED = re.compile(r"(?i)norm|\bln_|emb|wte|wpe|conv|bias|A_log|lm_head|router|gate\W*$|mtp|nextn")


@dataclass(frozen=True)
class Checkpoint:
    """As much of one as there is."""

    config: dict[str, Any] = field(default_factory=dict)
    quantiser: Any = None  # the content of hf_quant_config.json or quantize_config.json
    tensors: Tensors | None = None


@dataclass(frozen=True)
class Description:
    layers: list[Named]  # of every block. All of a block's experts are one
    heads: int | None  # of attention, in the language model
    stated_dtype: str | None  # of activations
    notes: list[str]

    @property
    def formats(self) -> set[Format]:
        """Those of its quantised layers."""
        return {layer.format for layer in self.layers if layer.format and layer.format.quantised}

    @property
    def dtype(self) -> str:
        """The stated type, or the likeliest."""
        return self.stated_dtype or ("bf16" if any(one.b_dtype in ("e4m3", "e2m1") for one in self.formats) else "f16")


def describe(checkpoint: Checkpoint, model: Model | None = None) -> Description:
    """`model` is for a caller that has read the layers already."""
    config = Config(checkpoint.config)
    declared = quantisation.read(config, checkpoint.quantiser)
    model = model or _read(checkpoint, config, declared)
    layers = [_with_format(named(layer), model, declared) for layer in _stack_experts(model, config)]
    if not layers:
        missing = "".join(f"; {note}" for note in model.notes)
        raise InvalidInput("file", f"the model has no linear layers, and convolutions are not imported{missing}")
    notes = list(model.notes)
    if declared and not model.stored:
        notes += (f"{doubt}; the checkpoint's folder tells for certain" for doubt in _doubts(layers, model, declared))
    return Description(layers, model.heads, spelt(config.find("dtype", "torch_dtype")) or model.dtype, notes)


def with_activations(model: Description, config: Config) -> Description:
    """Finds the experts' activations that a config does not name, if transformers can build the model."""
    if all(layer.activation != UNKNOWN_ACTIVATION for layer in model.layers):
        return model
    try:
        built = {_block_of(layer): layer for layer in builder_process.build(config).layers if layer.groups > 1}
    except InvalidInput as error:
        return replace(model, notes=[*model.notes, f"the experts' activation was not looked for, as {error.problem}"])
    layers = [
        replace(layer, gate=twin.gate, activation=twin.activation, epilogue=twin.epilogue)
        if layer.activation == UNKNOWN_ACTIVATION and (twin := built.get(_block_of(layer)))
        else layer
        for layer in model.layers
    ]
    return replace(model, layers=layers)


def _block_of(experts: Layer) -> tuple[object, ...]:
    """The same in a checkpoint and in its model, whose paths may have other words."""
    return experts.n, experts.k, experts.gate == "none", *re.findall(r"\.(\d+)\.", experts.path)


def _read(checkpoint: Checkpoint, config: Config, declared: Quantisation | None) -> Model:
    if checkpoint.tensors is not None:
        return safetensors.read(checkpoint.tensors, config, declared)
    if family := FAMILIES.get(config.model_type):
        return Model(list(family(config)), config.heads)
    if config.model_type:
        return builder_process.build(config)
    raise InvalidInput("file", "has no model_type; give the checkpoint's folder, or list the layers in a CSV")


def _stack_experts(model: Model, config: Config) -> Iterator[Layer]:
    """Checkpoints, and older models, have a module for each expert."""
    experts: dict[str, dict[str | None, list[Layer]]] = {}
    for layer in model.layers:
        if found := EXPERT.fullmatch(layer.path):
            experts.setdefault(found[1], {}).setdefault(role_of(f"experts.{found[2]}"), []).append(layer)
        else:
            yield layer
    for path, roles in experts.items():
        shapes = {
            (down_layer.n, down_layer.k, down_layer.bias, model.stored.get(down_layer.path))
            for down_layer in roles.get("down", ())
        }
        stored = {model.stored.get(layer.path) for layers in roles.values() for layer in layers}
        if len(shapes) == len(stored) == 1 and set(roles) - {"gate"} in ({"up", "down"}, {"gate_up", "down"}):
            down, gate = roles["down"][0], "none" if set(roles) == {"up", "down"} else "halves"
            model.aliases[path] = [down.path]
            routing = len(roles["down"]), config.top_k, gate, config.activation
            yield Layer(path, down.k, down.n, down.bias, down.b_layout, *routing)
        else:  # they differ, so each stays a layer of its own
            yield from (layer for layers in roles.values() for layer in layers)


def _with_format(layer: Named, model: Model, declared: Quantisation | None) -> Named:
    if model.stored:
        paths = [layer.path, *model.aliases.get(layer.path, ())]
        return replace(layer, format=next(model.stored[path] for path in paths if path in model.stored))
    if not declared:
        return layer
    spared = layer.is_head_or_router or (declared.is_indiscriminate and layer.path in model.precise)
    parts = (declared.format_of(paths, spared=spared, tower=bool(layer.tower)) for paths in _names(layer, model))
    first, *others = formats = dict.fromkeys(parts)
    titles = " and ".join(found.title if found else "unquantised" for found in formats)
    return replace(layer, format=Format(f"joined from parts that are {titles}") if others else first)


def _names(layer: Named, model: Model) -> list[list[str]]:
    """For each part that a checkpoint stores it in, what a quantiser's lists may call that."""
    paths = [layer.path, *model.aliases.get(layer.path, ())]
    if layer.role == "experts":  # a list may name the experts one by one
        paths += [f"{layer.path}.0.{name}" for name in ("down_proj", "w2")]
    return [paths + part for part in model.parts.get(layer.path, [[]])]


def _doubts(layers: list[Named], model: Model, declared: Quantisation) -> Iterator[str]:
    """Where a config alone may have given a layer the wrong format."""
    unusual = dict.fromkeys(layer.name for layer in layers if layer.format and not layer.is_usual)
    if unusual and declared.is_indiscriminate:
        yield f"the config exempts no modules, so it is assumed that these are quantised: {', '.join(unusual)}"
    paths = [path for layer in layers for part in _names(layer, model) for path in part]
    unmatched = {entry for entry in declared.exemptions_beside(paths) if not _NEVER_QUANTISED.search(entry)}
    if unmatched and any(layer.format for layer in layers):
        problem = f"the config exempts {some_of(unmatched)}, but no layer has such a name"
        yield f"{problem}, so one that is listed as quantised may not be"

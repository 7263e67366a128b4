"""The process behind `--for torch`: builds a model with no weights, and says what `tune` would ask for."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from transformers.core_model_loading import build_glob_alternation

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.models.description import Description, describe
from gemmsmith.models.for_torch import ANSWER, QUESTION, Answer, Question
from gemmsmith.models.formats import NVFP4, Format
from gemmsmith.models.layers import Layer, Module
from gemmsmith.models.names import EXPERT, Named, named
from gemmsmith.models.needs import Need
from gemmsmith.models.sources import builder, quantisation
from gemmsmith.models.sources.builder_process import harmless
from gemmsmith.models.sources.config import Config
from gemmsmith.models.sources.modules import layers_of
from gemmsmith.torch.layers.comparison import Comparisons
from gemmsmith.torch.layers.discovery import sites_of
from gemmsmith.torch.layers.site import Site
from gemmsmith.torch.placement import wanted
from gemmsmith.torch.pretrained.checkpoint import STACKS, check_config
from gemmsmith.torch.pretrained.comparison import check_experts, is_linear
from gemmsmith.torch.pretrained.keys import Keys
from gemmsmith.torch.pretrained.layers import QuantisedExperts, QuantisedLinear, Source
from gemmsmith.torch.pretrained.matrix import QuantisedMatrix
from gemmsmith.torch.pretrained.sources import fields_of

_EITHER_WAY = (
    "only the weights show whether some quantised layers can be fused, so the functions for both cases are listed"
)


class _NoWeights(Source):
    def matrix(self, operand: str = "b", group: int = 0) -> QuantisedMatrix:
        raise LookupError("the model was built without its weights")


def answer(question: Question) -> Answer:
    """It raises InvalidInput where `from_pretrained` would refuse the config."""
    checkpoint, dtype = question.checkpoint, getattr(torch, DTYPES[question.dtype].array)  # type: ignore[index]
    if declared := quantisation.read(Config(checkpoint.config), checkpoint.quantiser):
        check_config("the checkpoint", declared)
    model, read = builder.built(harmless(checkpoint.config), dtype=dtype)
    _keep_in_f32(model.eval(), dtype)
    if question.stored is None:
        description = describe(checkpoint, read)
        formats, notes = dict(_by_layers_paths(description, read.layers)), description.notes
    else:
        formats, notes = dict(_by_models_paths(model, question.stored)), read.notes
    layers = {layer.path: replace(named(layer), format=formats.get(layer.path)) for _, layer in layers_of(model)}
    _quantise(model, layers, dtype)

    sites = sites_of(model)
    found = wanted(model, sites)
    if unfused := _perhaps_unfused(model, sites, found, formats, awq=bool(declared and declared.layout == "awq")):
        found, notes = found + unfused, [*notes, _EITHER_WAY]
    return Answer([_need(site, layers) for site in found], list(_left_alone(sites, layers)), notes)


def _keep_in_f32(model: Module, dtype: torch.dtype) -> None:
    """As transformers does with some parameters while it loads a checkpoint, such as T5's `wo`."""
    if plan := model._get_dtype_plan(dtype):
        pattern = build_glob_alternation(list(plan))[0]
        for name, parameter in model.named_parameters():
            if pattern.search(name):
                parameter.data = parameter.data.float()


def _by_layers_paths(description: Description, layers: list[Layer]) -> Iterator[tuple[str, Format]]:
    """A description has one layer for all of a block's experts, where a model may have modules for each."""
    formats = {layer.path: layer.format for layer in description.layers}
    for layer in layers:
        expert = EXPERT.fullmatch(layer.path)
        if found := formats.get(layer.path) or (formats.get(expert[1]) if expert else None):
            yield layer.path, found


def _by_models_paths(model: Module, stored: Mapping[str, Format]) -> Iterator[tuple[str, Format]]:
    keys = Keys(model)
    for path, found in stored.items():
        for name in ("weight", STACKS[0]):
            if (key := keys.renamed(f"{path}.{name}")[0]) in keys:
                yield key.rpartition(".")[0], found


def _quantise(model: Module, layers: Mapping[str, Named], dtype: torch.dtype) -> None:
    """Puts in the modules that `from_pretrained` would. Any other quantised layer is dequantised there."""
    comparisons = Comparisons()
    for module, layer in list(layers_of(model)):
        if not (stored := layers[layer.path].format):
            continue
        if layer.groups > 1:
            check_experts(module, layer, comparisons)
            fields = fields_of(layer, stored, dtype)
            model.set_submodule(layer.path, QuantisedExperts(_NoWeights(), fields, dtype, module))
        elif is_linear(module, layer, dtype, comparisons):
            model.set_submodule(layer.path, QuantisedLinear(_NoWeights(), fields_of(layer, stored, dtype), dtype, None))


def _perhaps_unfused(
    model: Module, sites: list[Site], found: list[Site], formats: Mapping[str, Format], *, awq: bool
) -> list[Site]:
    """What is wanted in the place of some fusions if the checkpoint's tensors turn out to forbid them."""
    for site in sites:
        if isinstance(site.module, QuantisedLinear) and (formats[site.path].act_order or formats[site.path] == NVFP4):
            site.module.common = object()
    others = wanted(model, sites)
    if awq:  # which may divide the result of an activation
        others += (site.members[0] for site in found if len(site.members) == 1 and site.members[0].path in formats)
    known = set(map(_identity, found))
    return list({_identity(site): site for site in others if _identity(site) not in known}.values())


def _identity(site: Site) -> tuple[str, str]:
    return site.members[0].path, site.workload.function_id


def _need(site: Site, layers: Mapping[str, Named]) -> Need:
    members, w = [layers[member.path] for member in site.members], site.workload
    roles = [member.role for member in members]
    role = "".join(roles) if set(roles) <= set("qkv") else "_".join(roles)
    kind = "spare_" if site.is_spare else members[0].kind
    return Need(replace(members[0], kind=kind, role=role, n=w.n), site.fields)


def _left_alone(sites: list[Site], layers: Mapping[str, Named]) -> Iterator[str]:
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for site in sites:
        if site.obstacle:
            names[site.obstacle][layers[site.path].name] = None
    return (f"{', '.join(left)}: {obstacle}" for obstacle, left in names.items())


if __name__ == "__main__":
    builder.serve(lambda question: answer(QUESTION.validate_python(question)), ANSWER)

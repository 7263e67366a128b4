"""Finds a model's sites."""

from collections.abc import Iterator

import torch

from gemmsmith.models.layers import Layer, Module
from gemmsmith.models.sources.modules import layer_of
from gemmsmith.torch.layers.adapters import modules_of_adapter
from gemmsmith.torch.layers.comparison import Comparisons
from gemmsmith.torch.layers.linear import LinearSite
from gemmsmith.torch.layers.site import Site
from gemmsmith.tuner.errors import InvalidInput

_BYPASSED = (
    "the fast path of nn.TransformerEncoderLayer multiplies its weight without calling it; "
    "torch.backends.mha.set_fastpath_enabled(False) turns that off"
)


def sites_of(model: Module) -> list[Site]:
    """One for each layer, whether or not a kernel can serve it."""
    sites, comparisons = [], Comparisons()
    for path, module in model.named_modules():
        if hasattr(type(module), "gemmsmith_site"):
            sites.append(checked(module.gemmsmith_site(path)))
        elif layer := layer_of(model, path, module):
            sites.append(checked(_site(model, module, layer)))
    bypassed = {child for module in model.modules() if _has_fast_path(module) for child in module.children()}
    adapters = {layer for module in model.modules() for layer in modules_of_adapter(module)}
    for site in sites:
        site.in_adapter = site.module in adapters
        if not site.obstacle and site.module in bypassed:
            site.obstacle = _BYPASSED
        if not site.obstacle:
            site.compare(comparisons)
    return sites


def checked(site: Site) -> Site:
    try:
        if not site.obstacle:
            _ = site.workload
    except InvalidInput as error:
        site.obstacle = f"no kernel takes it: {error}"
    return site


def unknown_modules(model: Module, sites: list[Site]) -> Iterator[Site]:
    """The other modules that hold matrices, so that a report accounts for all. An embedding multiplies nothing."""
    known = {module for site in sites for module in site.module.modules()}
    for path, module in model.named_modules():
        if module not in known and not isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag):
            own = (
                parameter for parameter in module.parameters(recurse=False) if not torch.nn.parameter.is_lazy(parameter)
            )
            if weights := sum(parameter.numel() for parameter in own if parameter.squeeze().ndim > 1):
                yield Site(path, module, weights, obstacle=f"gemmsmith has no kernels for a {type(module).__name__}")


def _has_fast_path(module: Module) -> bool:
    if type(module).forward is not torch.nn.TransformerEncoderLayer.forward:
        return False
    attention = module.self_attn
    suits = attention.batch_first and attention.in_proj_bias is not None and attention.num_heads % 2 == 0
    return bool(suits and module.activation_relu_or_gelu and torch.backends.mha.get_fastpath_enabled())


def _site(model: Module, module: Module, layer: Layer) -> Site:
    packages = {(base.__module__.partition(".")[0], base.__name__) for base in type(module).__mro__}
    if isinstance(module, torch.nn.Linear):
        return LinearSite.of(module, layer)
    if ("transformers", "Conv1D") in packages:
        from gemmsmith.torch.layers.conv1d import Conv1DSite

        return Conv1DSite.of(module, layer)
    if layer.groups > 1 and hasattr(module, "is_transposed"):
        from gemmsmith.torch.layers.experts import ExpertsSite

        return ExpertsSite.of(module, layer)
    if layer.groups > 1 and layer.gate != "none":
        block = model.get_submodule(layer.path.rpartition(".")[0])
        if block._modules.keys() == {"router", "experts", "shared_expert"} and block.experts is module:
            from gemmsmith.torch.fusion.weighted_inputs import WeightedInputsSite

            return WeightedInputsSite.of(block, layer)
    return Site(layer.path, module, layer.weights, obstacle=f"{type(module).__name__} multiplies in its own code")

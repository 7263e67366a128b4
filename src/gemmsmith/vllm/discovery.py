"""Finds the sites of a model whose weights are loaded, and not yet processed."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vllm import envs
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase, ReplicatedLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from gemmsmith.models.for_vllm import fields_of
from gemmsmith.models.layers import Layer, Module
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.vllm.expert_formats import expert_weights_of
from gemmsmith.vllm.experts import ExpertsSite, MonolithicSite, experts_of
from gemmsmith.vllm.formats import ACTIVATION_TYPES, Unsupported, Weights, weights_of
from gemmsmith.vllm.gate import GateSite, activation_after
from gemmsmith.vllm.linear import LinearSite
from gemmsmith.vllm.site import Left, Site

_FORWARDS = (ColumnParallelLinear.forward, RowParallelLinear.forward, ReplicatedLinear.forward)


def sites_of(model: Module, config: Any) -> Iterator[Site | Left]:
    """`config` is vLLM's."""
    ranks = config.parallel_config.tensor_parallel_size
    layers = {module: path for path, module in model.named_modules(remove_duplicate=False) if _multiplies(path, module)}
    users = Counter(id(getattr(module, "quant_method", None)) for module in model.modules())
    for layer, path in layers.items():
        try:
            if layer.params_dtype not in ACTIVATION_TYPES:
                raise Unsupported(f"its type is {layer.params_dtype}")
            if users[id(layer.quant_method)] > 1:
                raise Unsupported("it shares its method with another layer")
            parent = model.get_submodule(path.rpartition(".")[0])
            if isinstance(layer, RoutedExperts):
                yield _experts_site(path, layer, parent, config)
            else:
                yield _linear_site(path, layer, parent, ranks)
        except Unsupported as error:
            yield Left(path, str(error))
        except InvalidInput as error:
            yield Left(path, f"no kernel takes it: {str(error).replace(getattr(layer, 'prefix', path), 'it')}")


def _multiplies(path: str, module: Module) -> bool:
    """A model with tied weights may use its embedding as its head."""
    if isinstance(module, VocabParallelEmbedding):
        return isinstance(module, ParallelLMHead) or path.endswith("lm_head")
    return isinstance(module, LinearBase | RoutedExperts)


def _experts_site(path: str, layer: Module, runner: Module, config: Any) -> ExpertsSite:
    if config.load_config.load_format == "dummy":  # after which real weights may be loaded in place
        raise Unsupported("dummy weights are too small to show which rows are the gate's")
    shape = experts_of(path, layer)
    weights = expert_weights_of(layer, shape)
    if not layer.quant_method.is_monolithic:
        return ExpertsSite(path, layer, weights, _workload(layer, shape, weights))
    if getattr(config, "aux_output_config", config.model_config).enable_return_routed_experts:
        raise Unsupported("vLLM's kernel records which experts it chooses")
    return MonolithicSite(path, layer, weights, _workload(layer, shape, weights), runner.router)


def _linear_site(path: str, layer: Module, parent: Module, ranks: int) -> LinearSite:
    shape = _shape(path, layer, ranks)
    weights = weights_of(layer, shape.n, shape.k)
    if found := activation_after(layer, parent):
        activation, name = found
        try:
            gated = _workload(layer, replace(shape, n=shape.n // 2, gate="halves", activation=name), weights)
        except InvalidInput:  # such as block FP8 whose halves meet inside a block
            pass
        else:
            return GateSite(path, layer, weights, gated, parent, activation)
    return LinearSite(path, layer, weights, _workload(layer, shape, weights))


def _shape(path: str, layer: Module, ranks: int) -> Layer:
    """This rank's share. The kernel adds only a bias that every call on every rank has."""
    if isinstance(layer, VocabParallelEmbedding):
        n, k, bias = layer.num_embeddings_per_partition, layer.embedding_dim, False
    elif type(layer).forward not in _FORWARDS or "forward" in vars(layer):
        raise Unsupported(f"{type(layer).__name__} multiplies in its own code")
    else:
        n, k = sum(layer.output_partition_sizes), getattr(layer, "input_size_per_partition", layer.input_size)
        bias = layer.bias is not None and not layer.skip_bias_add and k == layer.input_size
    if ranks > 1 and (isinstance(layer, ReplicatedLinear) or layer.tp_size == 1):
        raise Unsupported("every rank must get the same bits from it, and ranks on two hosts may have other kernels")
    return Layer(path, n, k, bias)


def _workload(layer: Module, shape: Layer, weights: Weights) -> Workload:
    fields = fields_of(shape, ACTIVATION_TYPES[layer.params_dtype], weights.format)
    return Workload.parse(fields | {"m": 1, "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT)})

"""A layer of experts as a site. vLLM routes the tokens, and runs this inside an operator of its own."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from gemmsmith.models.layers import Layer, Module
from gemmsmith.torch.operators.quantised import multiply
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.torch.races import routing_scores
from gemmsmith.vllm.formats import Unsupported
from gemmsmith.vllm.site import Inputs, Site
from gemmsmith.vllm.verdicts import Verdict

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")  # which vLLM calls the same
_UNGATED = "_no_mul"
_FORWARDS = ("forward_modular", "forward_monolithic")
_ROUTINGS = ("Renormalize", "RenormalizeNaive")  # a softmax over the best logits, which has no setting to miss
_COMMON_METHODS = "vllm.model_executor.layers."
# No kernel has these, and the comparison could miss a clamp that its input does not reach.
_SETTINGS = ("apply_router_weight_on_input", "swiglu_limit", "swiglu_alpha", "swiglu_beta", "activation_clamp_value")


@dataclass(eq=False)
class ExpertsSite(Site):
    def stock(self, layer: Module, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return type(layer).forward_modular(layer, x=x, topk_weights=weights, topk_ids=ids)

    def ours(self, layer: Module, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Another rank's expert has the id -1, and so adds nothing."""
        expert_map = layer.expert_map
        return multiply(self.key, self.tensors(layer, x, ids if expert_map is None else expert_map[ids], weights))

    def inputs(self, x: Tensor, random: torch.Generator) -> Inputs:
        best, ids = self._scores(x, random).topk(self.layer.top_k)
        return x, ids.to(self.layer.quant_method.topk_indices_dtype or torch.int32), best.softmax(-1)

    def _scores(self, x: Tensor, random: torch.Generator) -> Tensor:
        return routing_scores(len(x), self.layer.global_num_experts, random)

    def rival(self) -> list[Any]:
        method = self.layer.quant_method
        return [method, getattr(method.moe_kernel, "fused_experts", None)]

    def install(self, verdict: Verdict) -> None:
        self.verdict, self.layer.forward_modular = verdict, self.forward_modular

    def forward_modular(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *shared: Any, **named: Any) -> Tensor:
        """Shared experts are run by vLLM, before this or beside it."""
        layer = self.layer
        if self.verdict.takes(x.shape[0]):
            return self.ours(layer, x, topk_ids, topk_weights)
        return type(layer).forward_modular(layer, x, topk_weights, topk_ids, *shared, **named)


@dataclass(eq=False)
class MonolithicSite(ExpertsSite):
    """vLLM's kernel does the routing too, as gpt-oss's does on Hopper. Ours follows the router that others have."""

    router: Any

    def stock(self, layer: Module, x: Tensor, logits: Tensor) -> Tensor:  # type: ignore[override]
        return type(layer).forward_monolithic(layer, x=x, router_logits=logits)

    def ours(self, layer: Module, x: Tensor, logits: Tensor) -> Tensor:  # type: ignore[override]
        weights, ids = self.router.select_experts(x, logits)
        return super().ours(layer, x, ids, weights)

    def inputs(self, x: Tensor, random: torch.Generator) -> Inputs:
        """The best logits have no ties, which the two sides could break differently."""
        ranks = self._scores(x, random).argsort(descending=True).argsort()
        return x, (ranks / -2).to(x.dtype)

    def install(self, verdict: Verdict) -> None:
        self.verdict, self.layer.forward_monolithic = verdict, self.forward_monolithic

    def forward_monolithic(self, x: Tensor, router_logits: Tensor, *others: Any, **named: Any) -> Tensor:
        layer = self.layer
        if self.verdict.takes(x.shape[0]):
            return self.ours(layer, x, router_logits)
        return type(layer).forward_monolithic(layer, x, router_logits, *others, **named)


def experts_of(path: str, layer: Module) -> Layer:
    """This rank's share."""
    parallel, name = layer.moe_config.moe_parallel_config, layer.activation.value
    if any(getattr(type(layer), key) is not getattr(RoutedExperts, key) or key in vars(layer) for key in _FORWARDS):
        raise Unsupported(f"{type(layer).__name__} has code of its own around its experts")
    if not type(layer.quant_method).__module__.startswith(_COMMON_METHODS):
        raise Unsupported(f"{type(layer.quant_method).__name__} is a model's own method, and may have other settings")
    if layer.quant_method.is_monolithic and (routing := layer.moe_config.routing_method.name) not in _ROUTINGS:
        raise Unsupported(f"vLLM's kernel does its {routing} routing too")
    if parallel.dp_size > 1 or parallel.use_all2all_kernels or getattr(parallel, "pcp_size", 1) > 1:
        raise Unsupported("its tokens are exchanged between ranks")
    if parallel.enable_eplb:
        raise Unsupported("vLLM moves its experts between ranks")
    if setting := next(
        (key for key in _SETTINGS for owner in (layer, layer.moe_config) if getattr(owner, key, None)), None
    ):
        raise Unsupported(f"no kernel has its {setting}")
    if name == "swigluoai":
        gate, activation = "interleaved", "swiglu_oai"
    elif name.removesuffix(_UNGATED) in _ACTIVATIONS:
        gate, activation = "none" if name.endswith(_UNGATED) else "halves", name.removesuffix(_UNGATED)
    else:
        raise Unsupported(f"no kernel has its activation, {name}")
    n, k, bias = layer.intermediate_size_per_partition, layer.hidden_size, layer.moe_config.has_bias
    return Layer(path, n, k, bias, "col", layer.local_num_experts, layer.top_k, gate, activation)

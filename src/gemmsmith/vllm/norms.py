"""A residual and an RMSNorm, with the layers on both sides, as one site.

The layer before adds the residual, and stores each row's factor and the sum times the norm's weight. The layer after
multiplies that product, and applies the factor. Paths only say what is worth tuning: `norm_pass` follows the graph.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm import envs, ir
from vllm.config import CompilationMode
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.platforms import current_platform

from gemmsmith.models.for_vllm import FUSED_NORM_MODELS, fields_around_norm
from gemmsmith.models.layers import Module
from gemmsmith.torch.operators.epilogue import epilogue
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.vllm.linear import LinearSite
from gemmsmith.vllm.norm_pass import NormPass, Pattern, in_order
from gemmsmith.vllm.site import Left, Site

AddNorm = Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]

native_add_norm: AddNorm = ir.ops.fused_add_rms_norm.impls["native"].impl_fn  # which Inductor compiles for vLLM

_NORM = re.compile(r"(?P<blocks>.*)\.(?P<block>\d+)\.(?P<name>input_layernorm|post_attention_layernorm)")


@dataclass(eq=False)
class NormSite:
    path: str
    norm: Module
    before: LinearSite
    after: LinearSite
    workloads: tuple[Workload, ...]  # of those two, with the norm in them
    keys: tuple[str, str] = field(init=False)  # of their functions

    @property
    def pattern(self) -> Pattern:
        return Pattern(self.before.function_id, self.after.function_id, self.norm.variance_epsilon)

    def inputs(self, x: Tensor, random: torch.Generator) -> tuple[Tensor, Tensor]:
        """x, and a residual whose rows are as large as its own."""
        noise = torch.randn(len(x), self.before.width, generator=random, device=x.device, dtype=x.dtype)
        return x, noise * x.std(1, keepdim=True)

    def unfused(self, add_norm: AddNorm, layers: Sequence[Module], x: Tensor, residual: Tensor) -> tuple[Tensor, ...]:
        """The second layer's result and the next residual. The `layers` are the two, or twins of them."""
        first, second = layers
        h = self.before.apply(first, x, first.bias)
        h, residual = add_norm(h, residual, self.norm.weight, self.norm.variance_epsilon)
        return self.after.apply(second, h, second.bias), residual

    def fused(self, layers: Sequence[Module], x: Tensor, residual: Tensor) -> tuple[Tensor, ...]:
        first, second = layers
        inputs = {"a": x, "b": first.weight, "bias": first.bias, "residual": residual, "gamma": self.norm.weight}
        residual, scaled, factor = epilogue(self.keys[0], in_order(self.keys[0], inputs))
        inputs = {"a": scaled, "b": second.weight, "factor": factor, "shift": second.bias}
        return *epilogue(self.keys[1], in_order(self.keys[1], inputs)), residual


def add_pass(config: Any) -> None:
    """`config` is vLLM's, here and below. A pass of the user's own keeps its place."""
    if not _obstacle_to_pass(config):
        config.compilation_config.inductor_compile_config.setdefault(current_platform.pass_key, NormPass())


def pass_of(config: Any) -> Any:
    return config.compilation_config.inductor_compile_config.get(current_platform.pass_key)


def obstacle_to_norms(config: Any) -> str | None:
    has_pass = isinstance(pass_of(config), NormPass)
    return _obstacle_to_pass(config) or (None if has_pass else "vLLM takes one custom pass, and has another")


def _obstacle_to_pass(config: Any) -> str | None:
    compilation = config.compilation_config
    if compilation.mode != CompilationMode.VLLM_COMPILE or compilation.backend != "inductor":
        return "the model is not compiled by Inductor"
    if config.model_config.hf_config.model_type not in FUSED_NORM_MODELS:
        return f"they are fused only in {', '.join(FUSED_NORM_MODELS)}"
    if config.parallel_config.tensor_parallel_size > 1:
        return "an all-reduce lies between each and the layer before"
    if envs.VLLM_BATCH_INVARIANT:
        return "batch invariance is on"
    if config.kernel_config.ir_op_priority.fused_add_rms_norm[:1] != ["native"] or not compilation.ir_enable_torch_wrap:
        return "vLLM's settings for its own kernels have been changed"
    return None


def norm_sites_of(model: Module, sites: Sequence[Site]) -> Iterator[NormSite | Left]:
    """Of each norm that lies between two of the sites."""
    layers = {site.path: site for site in sites if isinstance(site, LinearSite)}
    for path, norm in model.named_modules():
        if not isinstance(norm, RMSNorm) or not (match := _NORM.fullmatch(path)):
            continue
        before, after = map(layers.get, _neighbours(match["blocks"], int(match["block"]), match["name"]))
        if not (before and after):
            continue
        if any(w.a_dtype != "bf16" or w.b_dtype != "bf16" for w in (before.workload, after.workload)):
            yield Left(path, "the layers around it are not in bf16")
        elif fields := fields_around_norm(before.workload.fields(), after.workload.fields(), norm.variance_epsilon):
            yield NormSite(path, norm, before, after, tuple(map(Workload.parse, fields)))
        else:
            yield Left(path, "no kernel applies it together with a gate's bias or this activation")


def _neighbours(blocks: str, block: int, norm: str) -> tuple[str, str]:
    if norm == "input_layernorm":
        return f"{blocks}.{block - 1}.mlp.down_proj", f"{blocks}.{block}.self_attn.qkv_proj"
    return f"{blocks}.{block}.self_attn.o_proj", f"{blocks}.{block}.mlp.gate_up_proj"

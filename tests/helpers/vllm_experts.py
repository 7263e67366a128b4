"""Plain PyTorch in the place of vLLM's kernels for experts. Its own methods still load and process the weights."""

import sys
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import torch
from quantised_checkpoints import E2M1
from torch.nn.functional import linear, silu
from vllm.model_executor.layers.fused_moe.oracle import fp8, int_wna16, mxfp4
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.utils import replace_parameter

QUANTISATION = "vllm.model_executor.layers.quantization"
COMPRESSED = f"{QUANTISATION}.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"


def computed(layer, x, weights, ids, matrices, rounded=lambda values: values):
    ids, d = ids if layer.expert_map is None else layer.expert_map[ids], torch.zeros(x.shape, dtype=torch.float32)
    biases = (layer.w13_bias, layer.w2_bias) if layer.moe_config.has_bias else (0, 0)
    h = torch.stack([linear(rounded(x.float()), first.float()) for first in matrices[0]], 1) + biases[0]
    if layer.activation.value == "swigluoai":
        gate, up = h[..., 0::2].clamp(max=7), h[..., 1::2].clamp(-7, 7)
        h = (up + 1) * gate * torch.sigmoid(1.702 * gate)
    else:
        h = silu(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1]
    results = torch.einsum("men,ekn->mek", rounded(h), matrices[1].float()) + biases[1]
    for expert, result in enumerate(results.unbind(1)):
        d += result * (weights * (ids == expert)).sum(1, keepdim=True)
    return d.to(x.dtype)


def apply_16_bits(method, layer, x, topk_weights, topk_ids, **shared):
    """Where the method `reorders`, as FlashInfer's does, up comes before gate."""
    first = swapped(layer.w13_weight) if method.reorders else layer.w13_weight
    return computed(layer, x, topk_weights, topk_ids, (first, layer.w2_weight))


def process_16_bits(method, layer):
    if method.reorders:
        replace_parameter(layer, "w13_weight", swapped(layer.w13_weight))


def swapped(first):
    return torch.cat(first.chunk(2, 1)[::-1], 1)


def apply_fp8(method, layer, x, topk_weights, topk_ids, **shared):
    """Only with scales by tensor does it round its inputs, all rows with one scale, as vLLM does."""
    config = method.moe_quant_config

    def widened(values, scales):
        scales = scales.view(len(scales), 1, 1) if scales.ndim == 1 else scales
        for axis in (1, 2):
            scales = scales.repeat_interleave(values.shape[axis] // scales.shape[axis], axis)
        return values.float() * scales

    def rounded(values):
        step = values.abs().max() / 448
        return (values / step).to(torch.float8_e4m3fn).float() * step if config.w2_scale.ndim == 1 else values

    matrices = widened(layer.w13_weight, config.w1_scale), widened(layer.w2_weight, config.w2_scale)
    return computed(layer, x, topk_weights, topk_ids, matrices, rounded)


def convert_integers(*, backend, layer, w13, w2, w13_scale, w2_scale, **others):
    """Like Marlin's, it gives the values another order. vLLM's emulation says what they mean."""
    given = {"layer": layer, "w13": w13, "w2": w2, "w13_scale": w13_scale, "w2_scale": w2_scale} | others
    if "GPTQ" in type(layer.quant_method).__name__:
        given |= {"w13_qzeros": None, "w2_qzeros": None}
    emulated = int_wna16.convert_to_wna16_moe_kernel_format(backend=int_wna16.WNA16MoEBackend.EMULATION, **given)
    layer.dequantised, zeros = emulated[:2], [others.get("w13_qzeros"), others.get("w2_qzeros")]
    if len(emulated) > 8:  # in 0.26
        zeros = [*torch.empty(4, 0, dtype=torch.int32), *zeros, None, None]
    return w13.flip(1), w2.flip(1), w13_scale.flip(1), w2_scale.flip(1), *zeros, None, None


def apply_integers(method, layer, x, topk_weights, topk_ids, **shared):
    return computed(layer, x, topk_weights, topk_ids, layer.dequantised)


def from_mxfp4(data, scales):
    values = E2M1[torch.stack([data % 16, data // 16], -1).flatten(2).long()]
    return values * (2.0 ** (scales - 127.0)).repeat_interleave(32, 2)


def apply_mxfp4(method, layer, x, topk_weights, topk_ids, **shared):
    matrices = from_mxfp4(layer.w13_weight, layer.w13_weight_scale), from_mxfp4(layer.w2_weight, layer.w2_weight_scale)
    return computed(layer, x, topk_weights, topk_ids, matrices)


def swizzle(values, scales, **settings):
    """Triton's tensors are not PyTorch's, and vLLM keeps them beside the layer's parameters or in their place."""
    values, scales = (SimpleNamespace(storage=SimpleNamespace(data=tensor.flip(1))) for tensor in (values, scales))
    return values, None, scales


def apply_gpt_oss(method, layer, x, router_logits, **others):
    matrices = []
    for name in ("w13", "w2"):
        values = getattr(layer, f"{name}_weight_triton", getattr(layer, f"{name}_weight"))
        config = getattr(method, f"{name}_precision_config")
        (scales,) = (value for value in vars(config).values() if hasattr(value, "storage"))
        matrices.append(from_mxfp4(values.storage.data, scales.storage.data).flip(1))
    best, ids = router_logits.float().topk(layer.top_k)
    return computed(layer, x, best.softmax(-1), ids, matrices)


def topk_softmax(weights, ids, sources, logits, renormalize, **others):
    assert renormalize
    best, ids[:] = logits.float().topk(ids.shape[1])
    weights[:] = best.softmax(-1)


class Experts:
    """The class of a kernel's experts, and the kernel."""

    consumes_expert_mask = False
    is_monolithic = classmethod(lambda cls: cls is Monolithic)

    def __init__(self, **settings):
        self.is_monolithic = settings["experts_cls"] is Monolithic
        self.fused_experts = self.prepare_finalize = self

    def nothing(self, *arguments):
        pass

    process_weights_after_loading = keep_constants = topk_indices_dtype = nothing


class Monolithic(Experts):
    pass


def select_mxfp4(config, *others, **named):
    if config.activation.value == "swigluoai":
        return mxfp4.Mxfp4MoeBackend.TRITON, Monolithic
    return mxfp4.Mxfp4MoeBackend.MARLIN, Experts


STAND_INS = {
    "select_fp8_moe_backend": lambda *_, **__: (fp8.Fp8MoeBackend.TRITON, Experts),
    "select_wna16_moe_backend": lambda *_, **__: (int_wna16.WNA16MoEBackend.MARLIN, Experts),
    "select_mxfp4_moe_backend": select_mxfp4,
    "convert_to_wna16_moe_kernel_format": convert_integers,
    "convert_weight_to_mxfp4_moe_kernel_format": lambda **given: [
        given[f"{name}_{part}"] for part in ("weight", "weight_scale", "bias") for name in ("w13", "w2")
    ],
    "prepare_moe_fp4_layer_for_marlin": lambda layer: None,
    "marlin_make_workspace_new": lambda *_: None,
    **dict.fromkeys(("make_fp8_moe_kernel", "make_wna16_moe_kernel", "make_mxfp4_moe_kernel"), Experts),
}
APPLIES = {  # by the module of the methods. A release has only some of them
    **dict.fromkeys((f"{QUANTISATION}.fp8", f"{COMPRESSED}_w8a8_fp8"), apply_fp8),
    **dict.fromkeys((f"{QUANTISATION}.auto_gptq", f"{QUANTISATION}.auto_awq"), apply_integers),
    **dict.fromkeys((f"{COMPRESSED}_wna16", f"{COMPRESSED}_wna16_marlin"), apply_integers),
    **dict.fromkeys((f"{QUANTISATION}.mxfp4", f"{COMPRESSED}_w4a4_mxfp4"), apply_mxfp4),
}


def stand_in_experts(patch):
    patch.setattr(UnquantizedFusedMoEMethod, "apply", apply_16_bits)
    patch.setattr(UnquantizedFusedMoEMethod, "process_weights_after_loading", process_16_bits)
    patch.setattr(UnquantizedFusedMoEMethod, "is_monolithic", False)
    patch.setattr(UnquantizedFusedMoEMethod, "reorders", False, raising=False)
    for path in filter(find_spec, APPLIES):
        module = import_module(path)
        for name, value in list(vars(module).items()):
            if name in STAND_INS:
                patch.setattr(module, name, STAND_INS[name])
            elif name.endswith("MoEMethod") and value.__module__ == path:
                patch.setattr(value, "apply", APPLIES[path])
                patch.setattr(value, "apply_monolithic", apply_gpt_oss)
    patch.setattr(mxfp4, "_swizzle_mxfp4", swizzle)
    patch.setattr("vllm._custom_ops.topk_softmax", topk_softmax)
    configs = SimpleNamespace(FlexCtx=SimpleNamespace, PrecisionConfig=SimpleNamespace)
    patch.setitem(sys.modules, "triton_kernels.matmul_ogs", configs)
    for name, value in vars(configs).items():  # which 0.36 imports at once, if it can
        patch.setattr(mxfp4, name, value, raising=False)

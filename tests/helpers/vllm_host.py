"""The real vLLM's models, layers and loader on a CPU, with plain PyTorch in the place of its GPU kernels."""

import gc
import logging
import os
from contextlib import contextmanager
from importlib import import_module

os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1", VLLM_PLUGINS="")

import pytest
import torch
import vllm.platforms
from quantised_checkpoints import E2M1
from safetensors.torch import load_file
from torch.nn.functional import linear, scaled_dot_product_attention
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum


class Host(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key, dist_backend = "CPU", "gloo"

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(9, 0)

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        return "vllm.v1.attention.backends.cpu_attn.CPUAttentionBackend"

    @classmethod
    def opaque_attention_op(cls):
        return True

    @classmethod
    def import_kernels(cls):
        pass


vllm.platforms.current_platform = Host()

from vllm import config as configs  # noqa: E402
from vllm import distributed  # noqa: E402
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.model_executor.layers import rotary_embedding  # noqa: E402
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts  # noqa: E402, F401
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod  # noqa: E402, F401
from vllm.model_executor.layers.quantization.utils.quant_utils import unpack_quantized_values_into_int32  # noqa: E402
from vllm.model_executor.model_loader import base_loader, get_model, reload, utils  # noqa: E402, F401
from vllm.model_executor.models import ModelRegistry  # noqa: E402
from vllm.model_executor.utils import replace_parameter  # noqa: E402
from vllm.v1.worker.worker_base import WorkerBase  # noqa: E402
from vllm_experts import stand_in_experts  # noqa: E402

QUANTISATION = "vllm.model_executor.layers.quantization"
SCHEMES = f"{QUANTISATION}.compressed_tensors.schemes.compressed_tensors"
PASSES = "vllm.compilation.passes.pass_manager"
INDUCTOR = {"fallback_by_default": True, "cpp.vec_isa_ok": False}  # so that it compiles no C++
IS_OLDEST = vllm.__version__.startswith("0.26")

for name in (
    "GptOssForCausalLM",
    "LlamaForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
):  # or else each is inspected in a subprocess
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
gc.freeze()  # vLLM collects garbage whenever it loads a model


def engine_config(folder, options=None, compiled=False, **parallel):
    """`options` are the plug-in's, or None to leave it off."""
    model = configs.ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=not compiled, max_model_len=64)
    limits = {"max_model_len": 64, "max_num_seqs": 16, "max_num_batched_tokens": 64}
    return configs.VllmConfig(
        model_config=model,
        parallel_config=configs.ParallelConfig(distributed_executor_backend="mp", **parallel),
        scheduler_config=configs.SchedulerConfig(is_encoder_decoder=False, **limits),
        compilation_config=configs.CompilationConfig(compile_sizes=[], inductor_compile_config=dict(INDUCTOR)),
        additional_config={} if options is None else {"gemmsmith": options},
    )


@contextmanager
def loaded(config, rendezvous, rank=0):
    """The model of one rank. Ranks meet through the file `rendezvous`."""
    ranks = config.parallel_config.tensor_parallel_size
    rotary_embedding._ROPE_DICT.clear()  # as in a new process: the compile key counts the operators that are built
    WorkerBase(config, rank, rank, f"file://{rendezvous}")
    with configs.set_current_vllm_config(config), torch.no_grad():
        distributed.init_distributed_environment(ranks, rank, f"file://{rendezvous}", rank, "gloo")
        try:
            distributed.initialize_model_parallel(ranks)
            yield get_model(vllm_config=config)
        finally:
            torch.set_default_dtype(torch.float32)  # which vLLM leaves changed if loading fails
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def logits(model, config, ids):
    """Of one sequence, through the model as the engine calls it, and so through its compiler if that is on."""

    def attend(impl, layer, query, key, value, *_, output, **__):
        q, k, v = (heads.transpose(0, 1).float() for heads in (query, key, value))
        output.copy_(scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(0, 1))

    with pytest.MonkeyPatch.context() as patch, set_forward_context(None, config), torch.inference_mode():
        patch.setattr("vllm.v1.attention.backends.cpu_attn.CPUAttentionBackendImpl.forward", attend)
        patch.setattr(f"{PASSES}.FixFunctionalizationPass.__call__", lambda *_: None)  # of vLLM's GPU operators
        patch.setattr(logging.getLogger("torch.__trace"), "handlers", [])  # pytest's would have each graph printed
        return model.compute_logits(model(input_ids=ids, positions=torch.arange(len(ids))))


def compile_key(config):
    return config.compute_hash() if IS_OLDEST else repr(config.compile_factors())


def reload_weights(model, config, folder):
    """As a worker's `reload_weights` does."""
    (reload.initialize_layerwise_reload if IS_OLDEST else reload.start_reload)(model)
    model.load_weights(load_file(folder / "model.safetensors").items())
    if IS_OLDEST:
        reload.finalize_layerwise_reload(model, config.model_config)
    else:
        reload.finish_reload(model, config.model_config, torch.device("cpu"))


class Kernel:
    def input_quant_key(self):
        return None

    def process_weights_after_loading(self, layer):
        pass


class Fp8Kernel(Kernel):
    """It does not quantise its input, which the plug-in's test input must make no matter."""

    def __init__(self, **settings):
        pass

    def apply_weights(self, layer, x, bias=None):
        scales = getattr(layer, "weight_scale_inv", None)
        if scales is None:
            weight = layer.weight if layer.weight.is_contiguous() else layer.weight.T
            weight = weight.float() * layer.weight_scale.reshape(-1, 1)
        else:
            weight = layer.weight.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return linear(x.float(), weight, None if bias is None else bias.float()).to(x.dtype)


class IntegerKernel(Kernel):
    """Like Machete, it gives the weights a layout of its own: here, the words' order is reversed."""

    def __init__(self, config, w_q_param_name, w_s_param_name, w_zp_param_name=None, w_gidx_param_name=None):
        self.config, self.w_zp_name = config, w_zp_param_name
        self.values, self.scales, self.g_idx = w_q_param_name, w_s_param_name, w_gidx_param_name

    def process_weights_after_loading(self, layer):
        turned = self.values == "weight_packed"
        for name in (self.values, self.scales):
            data = getattr(layer, name).data
            replace_parameter(layer, name, (data.T if turned else data).flip(0).contiguous())

    def apply_weights(self, layer, x, bias=None):
        config, scales = self.config, getattr(layer, self.scales).flip(0).float()
        values = unpack_quantized_values_into_int32(getattr(layer, self.values).flip(0), config.weight_type, 0)
        in_order = torch.arange(len(values)) // config.group_size
        groups = getattr(layer, self.g_idx).long() if getattr(config, "has_g_idx", False) else in_order
        zeros = config.weight_type.bias
        if config.zero_points:
            zeros = unpack_quantized_values_into_int32(getattr(layer, self.w_zp_name), config.weight_type, 0).T[groups]
        return (x.float() @ ((values - zeros) * scales[groups]) + (0 if bias is None else bias)).to(x.dtype)


class Mxfp4Kernel(Kernel):
    def __init__(self, *settings, **named):
        pass

    def apply_weights(self, layer, x, bias=None):
        data = layer.weight.long()
        values = E2M1[torch.stack([data % 16, data // 16], -1).flatten(1)]
        return linear(x.float(), values * (2.0 ** (layer.weight_scale - 127.0)).repeat_interleave(32, 1)).to(x.dtype)


@contextmanager
def stand_in_kernels():
    with pytest.MonkeyPatch.context() as patch:
        for module in (f"{QUANTISATION}.fp8", f"{SCHEMES}_w8a8_fp8"):
            patch.setattr(f"{module}.init_fp8_linear_kernel", Fp8Kernel)
        for module in (f"{QUANTISATION}.auto_gptq", f"{QUANTISATION}.auto_awq", f"{SCHEMES}_wNa16"):
            patch.setattr(f"{module}.choose_mp_linear_kernel", lambda *_, **__: IntegerKernel)
        patch.setattr(f"{SCHEMES}_w4a4_mxfp4.init_mxfp4_linear_kernel", Mxfp4Kernel)
        patch.setattr(f"{QUANTISATION}.fp8.cutlass_fp8_supported", lambda: True)
        patch.setattr(
            "vllm._custom_ops.scaled_fp8_quant", lambda x, scale: ((x / scale).to(torch.float8_e4m3fn), scale)
        )
        awq = import_module(f"{QUANTISATION}.auto_awq")
        patch.setattr(awq, "AutoAWQLinearMethod", awq.AutoAWQMarlinLinearMethod)
        patch.setattr(torch.accelerator, "empty_cache", lambda: None)
        stand_in_experts(patch)
        yield

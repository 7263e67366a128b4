"""Tiny checkpoints in each format that the plug-in takes, as vLLM accepts them."""

from dataclasses import replace
from functools import partial

import torch
from quantised_checkpoints import (
    A8,
    CASES,
    F16,
    FP8,
    GPTQ,
    W4,
    Case,
    awq,
    compressed,
    edit_tensors,
    eight_bits,
    integers,
    mxfp4,
    packed,
    scattered,
    words,
)
from quantised_checkpoints import write as write_checkpoint


def symmetric_gptq(n, k, act_order=False):
    q, scales, zeros, g_idx, weight = integers(
        n, k, 4, 128, symmetric=True, g_idx=scattered(k, 128) if act_order else None
    )
    return {
        "qweight": words(q, 4).T,
        "qzeros": words(zeros.T - 1, 4),
        "scales": scales.T.half(),
        "g_idx": g_idx,
    }, weight


def stored_as(format, config):
    return config | {"format": format}


def but_routers(format, config):
    return stored_as(format, config) | {"ignore": ["lm_head", "re:.*mlp.gate$"]}


ROUTER = "model.layers.0.mlp.gate"
ROUTED = {"family": "qwen3_moe", "sizes": {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 256}}
SYMMETRIC = GPTQ | {"sym": True, "desc_act": False}
BY_ROW = but_routers("float-quantized", compressed(FP8, num_bits=8, type="float", strategy="channel"))
BY_TENSOR = {"quant_method": "fp8", "activation_scheme": "dynamic"}
AWQ = CASES["awq"].config | {"zero_point": True}
CHECKPOINTS = {
    "bf16": Case(None, None, layers="", sizes={"attention_bias": True, "mlp_bias": True}),
    "f16_tied": Case(None, None, "qwen2", layers="", sizes={"tie_word_embeddings": True}, **F16),
    "fp8_block": Case(CASES["fp8_block"].write, CASES["fp8_block"].config, "qwen3", **A8),
    "fp8_row": Case(eight_bits, BY_ROW, **A8),
    "fp8_tensor": Case(partial(eight_bits, per="tensor"), BY_TENSOR, **A8),
    "fp8_static": CASES["fp8_tensor"],
    "gptq": Case(symmetric_gptq, SYMMETRIC, "qwen2", **F16),
    "gptq_act_order": Case(partial(symmetric_gptq, act_order=True), SYMMETRIC | {"desc_act": True}, **F16),
    "awq": Case(awq, AWQ, **F16),
    "w4a16": Case(packed, stored_as("pack-quantized", compressed(**W4))),
    "w4a16_zeros": Case(
        partial(packed, symmetric=False), stored_as("pack-quantized", compressed(**W4, symmetric=False))
    ),
    "mxfp4": Case(mxfp4, stored_as("mxfp4-pack-quantized", CASES["mxfp4"].config)),
    "experts": Case(None, None, layers="", **ROUTED),
    "experts_fp8_block": Case(
        CASES["fp8_block"].write,
        CASES["fp8_block"].config | {"modules_to_not_convert": [ROUTER]},
        **A8,
        **ROUTED,
    ),
    "experts_fp8_row": Case(eight_bits, BY_ROW, **A8, **ROUTED),
    "experts_fp8_tensor": Case(
        partial(eight_bits, per="tensor"), BY_TENSOR | {"ignored_layers": [ROUTER]}, **A8, **ROUTED
    ),
    "experts_gptq": Case(symmetric_gptq, SYMMETRIC, layers=".*experts.*", **ROUTED),
    "experts_awq": Case(awq, AWQ | {"modules_to_not_convert": [ROUTER]}, **ROUTED),
    "experts_w4a16": Case(
        partial(packed, size=32), but_routers("pack-quantized", compressed(**W4 | {"group_size": 32})), **ROUTED
    ),
    "experts_w4a16_zeros": Case(
        partial(packed, symmetric=False), but_routers("pack-quantized", compressed(**W4, symmetric=False)), **ROUTED
    ),
    "experts_w4a16_channel": Case(
        partial(packed, size=-1),
        but_routers("pack-quantized", compressed(num_bits=4, type="int", strategy="channel")),
        **ROUTED,
    ),
    "experts_mxfp4": Case(mxfp4, but_routers("mxfp4-pack-quantized", CASES["mxfp4"].config), **ROUTED),
    "experts_gpt_oss": replace(
        CASES["experts_gpt_oss"], sizes={"num_local_experts": 4, "num_experts_per_tok": 4, "intermediate_size": 192}
    ),
}


def write(name, folder):
    """Returns the transformers model that it stands for, in f32."""
    return write_checkpoint(CHECKPOINTS[name], folder)


def write_blocks(folder, family="llama", **sizes):
    """Three blocks in bf16, whose norms have weights and an epsilon that matter. Returns the same."""
    sizes = {"num_hidden_layers": 3, "intermediate_size": 384, "rms_norm_eps": 0.01} | sizes
    stock = write_checkpoint(Case(None, None, family, layers="", sizes=sizes), folder)
    norms = {name: weight for name, weight in stock.named_parameters() if name.endswith("layernorm.weight")}
    for weight in norms.values():
        weight.copy_((0.25 + torch.rand_like(weight) / 2).bfloat16())
    edit_tensors(folder, lambda tensors: tensors.update({name: weight.bfloat16() for name, weight in norms.items()}))
    return stock

"""Models from configs, small enough for any test."""

import torch
import transformers

SIZES = {
    **{"vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None},
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
ROUTED = GROUPED | {"num_experts_per_tok": 2, "num_hidden_layers": 1}
CONFIGS = {
    "llama": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "gemma2": GROUPED,
    "olmo2": GROUPED,
    "phi3": {},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 64},
    "bert": {},
    "modernbert": {"cls_token_id": 1, "sep_token_id": 2},
    "t5": {"d_kv": 16, "d_ff": 128, "num_decoder_layers": 2, "feed_forward_proj": "gated-gelu"},
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 128, "decoder_ffn_dim": 128},
    "qwen3_moe": ROUTED | {"num_experts": 4, "moe_intermediate_size": 32},
    "mixtral": ROUTED | {"num_local_experts": 4},
    "deepseek_v4": ROUTED
    | {"n_routed_experts": 4, "moe_intermediate_size": 32, "swiglu_limit": 0.5, "mlp_layer_types": ["moe"]}
    | {"num_key_value_heads": 1, "head_dim": 32, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16},
    "nemotron_h": GROUPED
    | {"layers_block_type": ["full_attention", "moe"], "n_routed_experts": 4, "moe_latent_size": 48}
    | {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32},
    "llama4_text": ROUTED | {"num_local_experts": 4, "num_experts_per_tok": 1},
    "gpt_oss": ROUTED | {"num_local_experts": 4, "intermediate_size": 64},
}


def tiny(family, dtype=torch.float32, device="cpu", **changes):
    """Every parameter is random and of a size that matters, so that a lost bias or a swapped gate shows."""
    config = transformers.AutoConfig.for_model(family, **SIZES | CONFIGS[family] | changes)
    head = "Seq2SeqLM" if config.is_encoder_decoder else "MaskedLM" if "bert" in family else "CausalLM"
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1 or "bias" in name:
                parameter.normal_(std=0.1)
    return model.to(device, dtype)


def logits(model, batch=2, length=5):
    ids = (3 + torch.arange(batch * length, device=model.device) * 7 % 90).view(batch, length)
    return model(ids, **{"decoder_input_ids": ids[:, 1:]} if model.config.is_encoder_decoder else {}).logits


def distance(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def with_lora(model, targets="all-linear", **options):
    """The same adapter on any model of one shape, and large enough to matter."""
    from peft import LoraConfig, get_peft_model

    adapted = get_peft_model(model, LoraConfig(r=8, target_modules=targets, **options)).eval()
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.12)
    return adapted


def gradients(model):
    """Of all that it trains, side by side."""
    logits(model).float().square().mean().backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])


@torch.no_grad()
def with_random_norms(model):
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.add_(torch.randn_like(parameter) / 4)
    return model

"""Shrinks every causal model of transformers, swaps its layers, and compares its logits with the stock model's.

python benchmarks/stock_models.py [MODEL_TYPE ...] [--gpu]

Without --gpu, the kernels are those of the tests' mock GPU. It exits with 1 if any model differs.
"""

import argparse
import logging
import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"  # before transformers reads it
sys.path.append(str(Path(__file__).parents[1] / "tests" / "helpers"))

import torch
import transformers
from c_api import build_mock_driver
from computing_gpu import ComputingGpu, function_for
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from gemmsmith import Function
from gemmsmith.intrins.arch import ARCHS
from gemmsmith.torch.layers.discovery import sites_of
from gemmsmith.torch.operators.launch_cache import counting_calls
from gemmsmith.torch.placement import place, wanted
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.space.draft import draft
from gemmsmith.tuner.workload.fields import Workload

MOST_WEIGHTS = 40_000_000
LAYERS = 4  # enough for most hybrids to have one of each kind
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.02}
SIZES = {
    64: "hidden_size d_model n_embd emb_dim embed_dim dim embedding_size word_embed_proj_dim lru_width "
    "attention_hidden_size moe_hidden_size",
    128: "intermediate_size ffn_dim ffn_hidden_size n_inner d_ff d_inner dff decoder_ffn_dim encoder_ffn_dim "
    "intermediate_size_mlp dense_intermediate_size mamba_d_ssm",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank mamba_d_head mamba_head_dim",
    16: "head_dim d_head dim_head kv_channels v_head_dim linear_key_head_dim linear_value_head_dim state_size "
    "linear_head_dim mamba_d_state ssm_state_size chunk_size mamba_chunk_size hidden_size_per_layer_input",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads linear_num_heads linear_num_key_heads linear_num_value_heads mamba_n_heads "
    "mamba_num_heads",
    2: "num_experts_per_tok top_k_experts moe_topk moe_k moe_top_k n_shared_experts",
    1: "n_group n_groups topk_group first_k_dense_replace mamba_n_groups",
    512: "vocab_size vocab_size_per_layer_input",
}
DEPTHS = "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers"
SMALL = {name: size for size, names in SIZES.items() for name in names.split()} | dict.fromkeys(DEPTHS.split(), LAYERS)
UNSET = {
    "num_experts_per_tok",
    "n_routed_experts",
    "n_shared_experts",
    "head_dim",
    "n_group",
    "topk_group",
}  # by some default configs
# What else these need, since their default configs do not run or have sizes that depend on one another.
CHANGES: dict[str, dict[str, Any]] = {
    "falcon_h1": {"mamba_d_head": 32},
    "kolibri1_1": {"index_num_heads": 1, "index_layers": [3], "kv_source_layers": [0, 1, 2, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 32},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "mamba_headdim": 16},
}
# The sizes that each attempt keeps. A config may tie others to them.
KEPT = (set(), {name for name in SMALL if name.endswith(("head_dim", "rotary_dim"))}, set(DEPTHS.split()))


def shrunk(config: dict[str, Any], kept: set[str]) -> dict[str, Any]:
    layers = None if "num_hidden_layers" in kept else config.get("num_hidden_layers")
    small = {}
    for name, value in config.items():
        if isinstance(value, dict):
            value = shrunk(value, kept)
        elif isinstance(value, list) and len(value) == layers:
            value = value[: LAYERS - 1] + value[-1:]
        elif type(value) is int and name.endswith("token_id"):
            value = min(value, 2)
        elif name in SMALL and name not in kept and type(value) is int:
            value = min(value, SMALL[name])
        elif name in UNSET and value is None:
            value = SMALL[name]
        small[name] = value
    return small


def small_model(model_type: str, kept: set[str], device: str) -> Any:
    """Every parameter is random and of a size that matters, so that a lost bias or norm shows."""
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind.from_dict(shrunk(kind().to_dict(), kept) | CHANGES.get(model_type, {}))
    with torch.device("meta"):
        weights = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if weights > MOST_WEIGHTS:
        raise ValueError(f"it still has {weights:,} weights")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and (parameter.ndim > 1 or "bias" in name):
            parameter.normal_(std=0.1)
    if not logits(model.to(device)).isfinite().all():
        raise ValueError("its stock logits are not finite")
    return model


def logits(model: Any) -> torch.Tensor:
    torch.manual_seed(0)  # as Reformer hashes at random
    ids = (3 + torch.arange(16, device=model.device) * 7 % 23).view(2, 8)
    return model(input_ids=ids, use_cache=False).logits.flatten(0, -2).double()


def compared(
    model: Any, expected: torch.Tensor, function_of: Callable[[Workload], Function]
) -> tuple[float, int, set[str]]:
    """The distance, the kernels' calls, and why layers were left alone or not fused.

    The distance is that of the worst token in f32. In f16 it is the median's, as rounding can change a token's experts.
    """
    placements = place(model, {site.workload.default_name: function_of(site.workload) for site in wanted(model)})
    with counting_calls() as counts:
        distances = (logits(model) - expected).norm(dim=1) / expected.norm(dim=1)
    place(model, {})
    reasons = {placement.reason for placement in placements if not placement.function}
    reasons |= {f"not fused: {placement.refused.obstacle}" for placement in placements if placement.refused}
    return float(distances.max() if model.dtype == torch.float32 else distances.median()), counts.ours, reasons


def outcome(model_type: str, device: str, function_of: Callable[[Workload], Function]) -> tuple[str, str]:
    for kept in KEPT:
        try:
            model = small_model(model_type, kept, device)
            break
        except Exception as error:  # the stock model's own
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
    else:
        return "cannot be shrunk", cause
    # Experts have no f32 kernels.
    has_experts = any(hasattr(site.module, "is_transposed") or site.fields.get("top_k") for site in sites_of(model))
    same, details = True, []
    for dtype in list(TOLERANCES)[: 1 + has_experts]:
        try:
            expected = logits(model.to(dtype))
        except RuntimeError:
            details.append(f"{dtype}: the stock model fails")
            continue
        try:
            distance, calls, reasons = compared(model, expected, function_of)
        except Exception as error:
            return "differs", f"{dtype} raises {error!r}"
        same &= distance < TOLERANCES[dtype]
        details.append(f"{dtype}: {distance:.1e} in {calls} calls")
    kind = "differs" if not same else "runs no kernel" if not calls else "the same"
    return kind + ", with experts" * has_experts, "; ".join([*details, *sorted(reasons)])


@cache
def drafted(workload: Workload) -> Function:
    kernel = draft(workload.replace(m=16), ARCHS[driver.gpu(0).arch])
    return Function(workload.default_name, [Entry(kernel, kernel.manifest.max_m)])


@contextmanager
def kernels(gpu: bool) -> Iterator[Callable[[Workload], Function]]:
    if gpu:
        yield drafted
        return
    with TemporaryDirectory() as build, TemporaryDirectory() as folder:
        mock = ComputingGpu(build_mock_driver(Path(build, "mock.so")), Path(folder))
        with mock.in_pytorch():
            yield function_for


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model_types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--gpu", action="store_true", help="run real kernels, as drafts, on the first GPU")
    options = parser.parse_args()
    if unknown := set(options.model_types) - MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys():
        parser.error(f"transformers has no causal model of type {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    logging.disable()
    counts: Counter[str] = Counter()
    with kernels(options.gpu) as function_of, torch.no_grad():
        for model_type in options.model_types:
            kind, detail = outcome(model_type, "cuda" if options.gpu else "cpu", function_of)
            counts[kind] += 1
            print(model_type, kind, detail, sep="\t", flush=True)
    print(f"\ntransformers {transformers.__version__}: {counts.total()} causal models")
    for kind, count in sorted(counts.items()):
        print(f"{count:5} {kind}")
    sys.exit(any(kind.startswith("differs") for kind in counts))


if __name__ == "__main__":
    main()

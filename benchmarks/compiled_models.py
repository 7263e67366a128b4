"""Races models under torch.compile(backend="gemmsmith") against the same under plain torch.compile.

python benchmarks/compiled_models.py llama|qwen3|qwen3-small|diffusion|vit|whisper [--only decode=1x1] [--profile]

Both sides are CUDA graphs, with the same random bf16 weights, and take shuffled turns as in models.py. Qwen3-30B-A3B's
experts are swapped first, as `tune` does, and its stock side is the faster of transformers' two ways to run them.

To spend less time on the GPU, tune and compile ahead. Several processes can prepare side by side:

python benchmarks/compiled_models.py llama vit --workloads layers.json
gemmsmith tune layers.json --out kernels
python benchmarks/compiled_models.py llama --kernels kernels --prepare --only prefill=1x2048
python benchmarks/compiled_models.py llama --kernels kernels
"""

import argparse
import copy
import json
import re
import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import models
import torch
import transformers
from torch import nn
from torch.nn import functional

import gemmsmith
from gemmsmith.torch import tuning_client
from gemmsmith.torch.backend import race
from gemmsmith.torch.backend.compiler import compile_graph
from gemmsmith.torch.backend.functions import Functions, needs_of
from gemmsmith.torch.backend.options import Options
from gemmsmith.torch.backend.selection import Plan, fuse_gemms
from gemmsmith.torch.placement import place, wanted
from gemmsmith.torch.tuning import specs_of
from gemmsmith.tuner.runtime.arrays import TORCH
from gemmsmith.tuner.runtime.inductor_internals import compile_with_pass
from gemmsmith.tuner.workload.spec import merge

DECODER = [("decode", 1, 1), ("decode", 16, 1), ("prefill", 1, 2048)]  # each a mode, a batch and a length
WORK = {
    **dict.fromkeys(("llama", "qwen3", "qwen3-small"), DECODER),
    **{"diffusion": [("denoise", 1, 4096)], "vit": [("see", 32, 197)], "whisper": [("hear", 8, 1500)]},
}
CONFIGS = {
    "llama": models.CONFIGS["llama"],
    "qwen3": models.CONFIGS["qwen3"],
    "qwen3-small": {  # Qwen3-0.6B
        **{"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072},
        **{"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True},
    },
    "diffusion": {"width": 3072, "head_dim": 128},
    "vit": {"model_type": "vit", "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16},  # ViT-L/16
    "whisper": {  # large-v3
        **{"model_type": "whisper", "d_model": 1280, "encoder_ffn_dim": 5120},
        **{"encoder_attention_heads": 20, "num_mel_bins": 128},
    },
}
LAYERS = {"qwen3": 4, "diffusion": 1}  # and 8 for the others


class DiffusionBlock(nn.Module):
    """As in FLUX and Wan: adaLN, a norm for each head of q and k, and gated residuals."""

    def __init__(self, width, head_dim):
        super().__init__()
        self.width, self.head_dim = width, head_dim
        self.modulation, self.qkv = nn.Linear(width, 6 * width), nn.Linear(width, 3 * width)
        self.q_norm, self.k_norm = nn.RMSNorm(head_dim, eps=1e-6), nn.RMSNorm(head_dim, eps=1e-6)
        self.out, self.up, self.down = nn.Linear(width, width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x, condition):
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(functional.silu(condition)).chunk(6, -1)
        h = functional.layer_norm(x, (self.width,), eps=1e-6) * (1 + scale) + shift
        q, k, v = self.qkv(h).unflatten(-1, (3, -1, self.head_dim)).permute(2, 0, 3, 1, 4).unbind()
        attended = functional.scaled_dot_product_attention(self.q_norm(q), self.k_norm(k), v)
        x = x + gate * self.out(attended.transpose(1, 2).flatten(2))
        h = functional.layer_norm(x, (self.width,), eps=1e-6) * (1 + mlp_scale) + mlp_shift
        return x + mlp_gate * self.down(functional.gelu(self.up(h), approximate="tanh"))


def build(name, layers, device):
    torch.manual_seed(0)
    with torch.device(device):
        if name == "diffusion":
            model = nn.ModuleList(DiffusionBlock(**CONFIGS[name]) for _ in range(layers)).bfloat16()
        else:
            depth = (
                {"encoder_layers": layers, "decoder_layers": 0} if name == "whisper" else {"num_hidden_layers": layers}
            )
            config = transformers.AutoConfig.for_model(**CONFIGS[name], **depth)
            kind = transformers.AutoModelForCausalLM if WORK[name] is DECODER else transformers.AutoModel
            model = kind.from_config(
                config, dtype=torch.bfloat16, **{"add_pooling_layer": False} if name == "vit" else {}
            )
            model = model.encoder if name == "whisper" else model
    for path, parameter in model.named_parameters():  # norms start as ones and biases as zeros, which would hide a loss
        if parameter.ndim == 1:
            parameter.normal_(*(0, 0.1) if path.endswith("bias") else (1, 0.25))
    return model.eval()


# Each of these gives a function to compile, which returns what to compare, and its arguments.


def decode(model, batch, length, normal):
    """One step over a static cache of random keys and values."""
    config, context = model.config, models.CONTEXT
    cache, ids = transformers.StaticCache(config, context), _tokens(model, batch, length, normal)
    cache.early_initialization(batch, config.num_key_value_heads, config.head_dim, torch.bfloat16, ids.device)
    for layer in cache.layers:
        layer.keys.copy_(normal(*layer.keys.shape))
        layer.values.copy_(normal(*layer.values.shape))
    mask, positions = torch.ones(batch, 1, 1, context, dtype=torch.bool, device=ids.device), ids * 0 + context - 1

    def step(ids, mask, positions):
        for layer in cache.layers:
            layer.cumulative_length.fill_(context - 1)  # so that every replay is the same step
        return model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits

    return step, (ids, mask, positions)


def prefill(model, batch, length, normal):
    return lambda ids: model(ids, logits_to_keep=1).logits, (_tokens(model, batch, length, normal),)


def denoise(blocks, batch, length, normal):
    def step(x, condition):
        for block in blocks:
            x = block(x, condition)
        return x

    return step, (normal(batch, length, blocks[0].width), normal(batch, 1, blocks[0].width))


def see(model, batch, length, normal):
    """With no mask, Inductor would compute attention in f32."""
    images = normal(batch, 3, model.config.image_size, model.config.image_size)
    mask = torch.ones(batch, model.embeddings.position_embeddings.shape[1], dtype=torch.bool, device=images.device)
    return lambda images, mask: model(images, attention_mask=mask).last_hidden_state, (images, mask)


def hear(model, batch, length, normal):
    shape = batch, model.config.num_mel_bins, 2 * model.config.max_source_positions
    return lambda sounds: model(sounds).last_hidden_state, (normal(*shape),)


def _tokens(model, batch, length, normal):
    return (normal(batch, length).float() * 12345).long() % model.config.vocab_size


def compiled(model, case, backend, options=None):
    """A call that compiles when it is first made. Every side gets the same inputs."""
    device = next(model.parameters()).device
    random = torch.Generator(device).manual_seed(0)
    normal = partial(torch.randn, generator=random, dtype=torch.bfloat16, device=device)
    step, arguments = globals()[case[0]](model, *case[1:], lambda *shape: normal(shape))
    return partial(torch.compile(step, backend=backend, options=options, fullgraph=True, dynamic=False), *arguments)


def sides(name, case, stock, ours, backend, options):
    """By name, each compiled and captured. Ours is the first."""
    ways = {"ours": (ours, None, backend, options), "stock": (stock, None, "inductor", None)}
    if name == "qwen3":
        ways["stock"] = stock, "grouped_mm", "inductor", None
        ways |= {"stock with batched_mm": (stock, "batched_mm", "inductor", None)} if case[0] == "decode" else {}
    calls = {}
    for side, (model, experts, *compiler) in ways.items():
        start = time.perf_counter()
        if experts:
            model.set_experts_implementation(experts)
        calls[side] = models.captured(compiled(model, case, *compiler))
        print(f"{label(name, case)}: {side} compiled in {time.perf_counter() - start:.0f} s")
    return calls


def label(name, case):
    return f"{name} {case[0]} {case[1]} × {case[2]}"


def experts_specs(model, cases):
    sites = [site for site in wanted(model) if site.workload.top_k]
    return specs_of((site.fields for site in sites), [batch * length for _, batch, length in cases])


def with_experts(stock, cases, options):
    """The model itself, or a copy that shares its weights and has its experts swapped."""
    if not hasattr(getattr(stock, "config", None), "num_experts"):
        return stock
    ours = copy.deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()})
    specs, budget = experts_specs(ours, cases), {"trials": options.trials, "seconds": options.seconds}
    functions = gemmsmith.load(options.kernels) if options.kernels else tuning_client.obtain(specs, **budget).functions
    place(ours, {spec.name: functions[spec.name] for spec in specs})
    return ours


def preparing(module, inputs, options):
    """A backend that keeps every fusion which agrees, and compiles its race but neither runs nor records it."""

    def warm(subgraphs, tensors):
        for side in race.compiled(subgraphs, tensors):
            side(*tensors)
        return 2

    def rewrite(graph, known, is_inference):
        fuse_gemms(graph, Functions(Options.parse(options)), warm, known, records=False)

    return compile_with_pass(module, inputs, rewrite, {})


class Planned(BaseException):
    """Ends a compilation. It has the specs of the graph's largest fusions."""


def planning(module, inputs):
    def rewrite(graph, known, is_inference):
        raise Planned(needs_of(Plan(graph).fusions(), Options()))

    return compile_with_pass(module, inputs, rewrite, {})


def specs_for(name, cases, layers):
    """From graphs on the CPU, whose weights are never touched and so take no memory."""
    model = build(name, min(layers, 2), "meta").to_empty(device="cpu")
    specs = experts_specs(model, cases) if name == "qwen3" else []
    if specs:
        model.set_experts_implementation("batched_mm")
    for case in cases:
        try:
            with patch.object(type(TORCH), "device", lambda *_: 0):
                compiled(model, case, planning)()
        except Planned as planned:
            specs += planned.args[0]
    return specs


@torch.no_grad()
def run(name, cases, options):
    """Returns whether everything ran and agreed."""
    stock = build(name, options.layers or LAYERS.get(name, 8), models.DEVICE)
    ours, results, raced = with_experts(stock, cases, options), [], {}
    given = {"bundle": options.kernels} if options.kernels else {"trials": options.trials, "seconds": options.seconds}
    for case in cases:
        calls = models.isolated(sides, name, case, stock, ours, preparing if options.prepare else compile_graph, given)
        results.append(bool(calls))
        if calls and not options.prepare:
            raced[label(name, case)] = calls
            results.append(models.compare(label(name, case), calls, models.TOLERANCES.get(name, 0.05)))
    for title, calls in raced.items() if options.profile else ():  # last, since launches then stay slower
        results.append(models.isolated(models.list_kernels, title, calls))
    return all(results)


def cases_of(text):
    if not all(found := [re.fullmatch(r"([a-z]+)=(\d+)x(\d+)", word) for word in text.split(",")]):
        raise argparse.ArgumentTypeError("should be words such as decode=16x1, with commas between")
    return [(match[1], int(match[2]), int(match[3])) for match in found]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", choices=list(WORK))
    parser.add_argument("--only", type=cases_of, help="such as decode=16x1,prefill=1x2048")
    parser.add_argument("--profile", action="store_true", help="afterwards, list each side's longest kernels")
    parser.add_argument("--prepare", action="store_true", help="only compile, to fill Inductor's caches")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--trials", type=int, help="candidates for each M")
    parser.add_argument("--seconds", type=float, help="search time for each M")
    parser.add_argument("--kernels", help="use this bundle, and tune nothing")
    parser.add_argument("--workloads", type=Path, help="only write the workloads, as JSON, which needs no GPU")
    options = parser.parse_args(arguments)
    work = {name: options.only or WORK[name] for name in options.models}
    if options.workloads:
        with torch.no_grad():
            specs = merge(
                spec for name in work for spec in specs_for(name, work[name], options.layers or LAYERS.get(name, 8))
            )
        options.workloads.write_text("".join(json.dumps(spec.fields()) + "\n" for spec in specs))
        return True
    print(models.machine())
    results = [run(name, cases, options) for name, cases in work.items()]
    return all(results)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    torch._dynamo.config.recompile_limit = 64  # since a reset could free what a captured graph uses
    sys.exit(not main())

"""Races tuned transformers models against stock ones, in bf16 with random weights.

python benchmarks/models.py [llama] [qwen3] [bert] [--only decode,prefill] [--trials N]

The two sides have the same weights and take shuffled turns, and a time is the median of the wall clock. Decode replays
a CUDA graph of one step over a static cache. transformers has two ways to run experts, and decode races the faster.

To tune ahead, or elsewhere:

python benchmarks/models.py --workloads layers.json
gemmsmith tune layers.json --out kernels
python benchmarks/models.py --kernels kernels
"""

import argparse
import copy
import gc
import json
import random
import sys
import time
import traceback
from functools import partial
from pathlib import Path
from statistics import median

import torch
import transformers

import gemmsmith
import gemmsmith.torch
from gemmsmith.torch.report import report_of
from gemmsmith.torch.swapping import place, wanted
from gemmsmith.torch.tuning import specs_of

DEVICE = "cuda"
ROUNDS, TURN_S = 15, 0.02
CONTEXT, NEW_TOKENS = 128, 32
CONFIGS = {
    "llama": {  # Llama-3-8B
        **{"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336},
        **{"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 16384},
    },
    "qwen3": {  # Qwen3-30B-A3B
        **{"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "moe_intermediate_size": 768},
        **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128},
        **{"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
    },
    "bert": {"model_type": "bert"},  # BERT-base
}
# Each a batch and a length.
DECODER = {
    "decode": [(1, 1), (16, 1), (48, 1)],
    "generate": [(1, CONTEXT), (16, CONTEXT)],
    "prefill": [(1, 2048), (1, 37), (1, 300), (1, 777), (1, 3001), (1, 9000)],
}
ENCODER = {
    "eager": [(1, 128), (8, 128), (3, 77), (32, 128), (16, 512), (40, 512)],
    "compiled": [(8, 128), (3, 77), (32, 128), (16, 512), (40, 512)],
}
# Rounding can send a token to another expert.
TOLERANCES = {"llama": 0.05, "qwen3": 0.25, "bert": 0.05}


def build(name, layers, device):
    config = transformers.AutoConfig.for_model(**CONFIGS[name], num_hidden_layers=layers, eos_token_id=None)
    kind = transformers.AutoModel if name == "bert" else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device(device):
        return kind.from_config(config, dtype=torch.bfloat16).eval()


# Each of these gives a call to time, which returns what to compare.


def decode(model, ids):
    batch, cache = len(ids), transformers.StaticCache(model.config, CONTEXT)
    model(ids.expand(-1, CONTEXT - 1).cumsum(1) % model.config.vocab_size, past_key_values=cache, logits_to_keep=1)
    lengths = torch.zeros(len(cache.layers), dtype=torch.int64, device=DEVICE)
    for layer, length in zip(cache.layers, lengths, strict=True):
        layer.cumulative_length = length
    mask = torch.ones(batch, 1, 1, CONTEXT, dtype=torch.bool, device=DEVICE)
    positions = torch.full((batch, 1), CONTEXT - 1, device=DEVICE)

    def step():
        lengths.fill_(CONTEXT - 1)  # so that every replay is the same step
        return model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits

    return captured(step)


def generate(model, ids):
    def call():
        options = {"do_sample": False, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, **options).logits[0]

    return call


def prefill(model, ids):
    return lambda: model(ids, logits_to_keep=1).logits


def eager(model, ids):
    return lambda: model(ids).last_hidden_state


def compiled(model, ids):
    """One graph serves every shape."""
    return eager(torch.compile(model, fullgraph=True, dynamic=True), ids)


def captured(step):
    step()  # libraries set themselves up in their first call
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = step()
    return partial(replayed, graph, output, step)


def replayed(graph, output, step):
    """`step` keeps alive what the graph reads."""
    graph.replay()
    return output


def seconds(call, repeats):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def race(calls):
    """The median seconds of each. Clocks drift under load, so the order is shuffled."""
    repeats, times = max(1, round(TURN_S / seconds(calls[0], 1))), [[] for _ in calls]
    for _ in range(ROUNDS):
        for index in random.sample(range(len(calls)), len(calls)):
            times[index].append(seconds(calls[index], repeats))
    return list(map(median, times))


def distance(found, expected):
    """Of the median token, relative to its norm."""
    return float(((found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)).median())


def measure(name, mode, shape, stock, tuned):
    """Prints a line, and returns whether the outputs agree."""
    way, ids = globals()[mode], torch.randint(stock.config.vocab_size, shape, device=DEVICE)
    calls = [way(tuned, ids), way(stock, ids)]
    if mode == "decode" and hasattr(stock.config, "num_experts"):
        default = stock.get_experts_implementation()
        stock.set_experts_implementation("batched_mm")  # as `generate` does
        try:
            calls.append(way(stock, ids))
        finally:
            stock.set_experts_implementation(default)
    apart = distance(*[call() for call in calls][:2])
    ours, *theirs = (1000 * each for each in race(calls))
    agree, stock_times = apart <= TOLERANCES[name], " or ".join(f"{each:.3f}" for each in theirs)
    print(
        f"{name} {mode} {shape[0]} × {shape[1]}: {min(theirs) / ours:.3f}×; stock {stock_times} ms, "
        f"tuned {ours:.3f} ms; outputs {apart:.1e} apart{'' if agree else ', WHICH IS MORE THAN ROUNDING'}"
    )
    return agree


def run(name, options):
    stock = build(name, options.layers, DEVICE)
    tuned = copy.deepcopy(stock)
    if options.kernels:
        print(report_of(place(tuned, gemmsmith.load(options.kernels))))
    else:
        start = time.perf_counter()
        gemmsmith.torch.tune(tuned, options.m, trials=options.trials, seconds=options.seconds)
        print(f"tune took {time.perf_counter() - start:.1f} s")
    modes = ENCODER if name == "bert" else DECODER
    work = [(mode, shape) for mode in modes if mode in options.only for shape in modes[mode]]
    with torch.no_grad():
        return all([isolated(measure, name, *each, stock, tuned) for each in work])  # noqa: C419, as each must run


def isolated(function, *arguments):
    try:
        return function(*arguments)
    except Exception:
        traceback.print_exc(file=sys.stdout)
        return False


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(CONFIGS), metavar="|".join(CONFIGS))
    parser.add_argument("--only", default=",".join(DECODER | ENCODER), help="default: %(default)s")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--m", default="1..8192")
    parser.add_argument("--trials", type=int, help="candidates for each M")
    parser.add_argument("--seconds", type=float, help="search time for each M")
    parser.add_argument("--kernels", help="swap in this bundle, and tune nothing")
    parser.add_argument("--workloads", type=Path, help="only write the workloads, as JSON, which needs no GPU")
    options = parser.parse_args()
    options.only = options.only.split(",")
    if unknown := set(options.models) - set(CONFIGS) | set(options.only) - set(DECODER | ENCODER):
        parser.error(f"there is no {min(unknown)}")
    if options.workloads:
        sites = [site for name in options.models for site in wanted(build(name, 1, "meta"))]
        specs = specs_of((site.fields for site in sites), options.m)
        options.workloads.write_text("".join(json.dumps(spec.fields()) + "\n" for spec in specs))
        return
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU and a CUDA build of PyTorch")
    sys.stdout.reconfigure(line_buffering=True)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{options.layers} layers, medians of {ROUNDS} rounds")
    passed = True
    for name in options.models:
        passed &= isolated(run, name, options)
        gc.collect()
        torch.cuda.empty_cache()
    sys.exit(not passed)


if __name__ == "__main__":
    main()

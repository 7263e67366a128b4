"""Races tuned transformers models against stock ones, in bf16 with random weights.

python benchmarks/models.py [llama] [qwen3] [bert] [--only decode,prefill=1x2048] [--profile decode=1x1] [--trials N]

The two sides have the same weights and take shuffled turns, and a time is the median of the wall clock. Decode replays
a CUDA graph of one step over a static cache. transformers has two ways to run experts, and decode races the faster.
Kernels stay in the local store, so only the first run tunes. quantised_models.py races whole models in FP8 and GPTQ.

To tune ahead, or elsewhere:

python benchmarks/models.py --workloads layers.json
gemmsmith tune layers.json --out kernels
python benchmarks/models.py --kernels kernels
"""

import argparse
import copy
import json
import random
import re
import sys
import time
import traceback
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median

import torch
import transformers

import gemmsmith
import gemmsmith.torch
from gemmsmith.torch.placement import place, wanted
from gemmsmith.torch.report import report_of
from gemmsmith.torch.tuning import specs_of

DEVICE = "cuda"
ROUNDS, FEWEST_ROUNDS, TURN_S, RACE_S = 21, 7, 0.01, 1.5
KERNELS_SHOWN = 14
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


def decode(model, ids, experts=None):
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

    if not experts:
        return captured(step)
    default = model.get_experts_implementation()
    model.set_experts_implementation(experts)  # for the step alone, as `generate` does
    try:
        return captured(step)
    finally:
        model.set_experts_implementation(default)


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
    """One graph serves every shape. With no mask, Inductor would compute attention in f32."""
    traced, mask = torch.compile(model, fullgraph=True, dynamic=True), torch.ones_like(ids)
    return lambda: traced(ids, attention_mask=mask).last_hidden_state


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
    end = time.perf_counter() + RACE_S
    while len(times[0]) < (ROUNDS if time.perf_counter() < end else FEWEST_ROUNDS):
        for index in random.sample(range(len(calls)), len(calls)):
            times[index].append(seconds(calls[index], repeats))
    return list(map(median, times))


def distance(found, expected):
    """Of the median token, relative to its norm."""
    return float(((found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)).median())


def sides(mode, shape, stock, tuned):
    """The calls to compare, by name. Ours is the first."""
    way, ids = globals()[mode], torch.randint(stock.config.vocab_size, shape, device=DEVICE)
    calls = {"tuned": way(tuned, ids), "stock": way(stock, ids)}
    if mode == "decode" and hasattr(stock.config, "num_experts"):
        calls["stock with batched_mm"] = decode(stock, ids, "batched_mm")
    return calls


def measure(name, mode, shape, *models):
    return compare(f"{name} {mode} {shape[0]} × {shape[1]}", sides(mode, shape, *models), TOLERANCES[name])


def compare(title, calls, tolerance):
    """Prints a line, and returns whether the outputs agree."""
    start = time.perf_counter()
    apart = distance(*[call() for call in calls.values()][:2])
    ours, *theirs = times = race(list(calls.values()))
    agree = apart <= tolerance
    print(
        f"{title}: {min(theirs) / ours:.3f}×; "
        + ", ".join(f"{side} {1000 * seconds:.3f} ms" for side, seconds in zip(calls, times, strict=True))
        + f"; outputs {apart:.1e} apart{'' if agree else ', WHICH IS MORE THAN ROUNDING'}"
        + f" ({time.perf_counter() - start:.0f} s)"
    )
    return agree


def profile(name, mode, shape, *models):
    return list_kernels(f"{name} {mode} {shape[0]} × {shape[1]}", sides(mode, shape, *models))


def list_kernels(title, calls):
    """A kernel that starts early, by dependent launch, counts its wait for the one before."""
    for side, call in calls.items():
        seconds(call, 1)
        with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, DEVICE.upper())]) as profiler:
            seconds(call, 1)
        kernels = defaultdict(list)
        for event in profiler.events():
            if event.device_type.name == DEVICE.upper():
                kernels[event.name].append(event.time_range.elapsed_us())
        every = [duration for times in kernels.values() for duration in times]
        print(f"{title}, {side}: {sum(every):.0f} µs in {len(every)} kernels")
        for kernel, times in sorted(kernels.items(), key=lambda named: -sum(named[1]))[:KERNELS_SHOWN]:
            short = re.sub(r"void |at::native::|\(anonymous namespace\)::", "", kernel)[:110]
            print(f"  {sum(times):8.1f} µs {len(times):4} × {median(times):7.1f}  {short}")
    return True


def pair(name, options):
    stock = build(name, options.layers, DEVICE)
    tuned = copy.deepcopy(stock)
    if options.kernels:
        print(report_of(place(tuned, gemmsmith.load(options.kernels))))
    else:
        start = time.perf_counter()
        gemmsmith.torch.tune(tuned, options.m, trials=options.trials, seconds=options.seconds)
        print(f"{name}: tune took {time.perf_counter() - start:.1f} s")
    return stock, tuned


@torch.no_grad()
def run(action, name, work, models):
    modes = ENCODER if name == "bert" else DECODER
    results = [isolated(action, name, mode, shape, *models) for mode, shape in work if mode in modes]
    return all(results)


def work_of(text):
    """Modes and shapes, from words such as decode or prefill=1x2048."""
    work, modes = [], DECODER | ENCODER
    for word in filter(None, text.split(",")):
        if not (found := re.fullmatch(rf"({'|'.join(modes)})(?:=(\d+)x(\d+))?", word)):
            raise argparse.ArgumentTypeError(f"{word} is not MODE or MODE=BATCHxLENGTH; the modes are {list(modes)}")
        mode, batch, length = found.groups()
        work += [(mode, shape) for shape in ([(int(batch), int(length))] if batch else modes[mode])]
    return work


def isolated(function, *arguments):
    try:
        return function(*arguments)
    except Exception:
        traceback.print_exc(file=sys.stdout)
        return False


def machine():
    if not torch.cuda.is_available():
        sys.exit("this needs an NVIDIA GPU and a CUDA build of PyTorch")
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, transformers {transformers.__version__}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(CONFIGS), metavar="|".join(CONFIGS))
    parser.add_argument("--only", type=work_of, default=",".join(DECODER | ENCODER), help="default: %(default)s")
    parser.add_argument("--profile", type=work_of, default="", help="afterwards, list the longest kernels of these")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--m", default="1..8192")
    parser.add_argument("--trials", type=int, help="candidates for each M")
    parser.add_argument("--seconds", type=float, help="search time for each M")
    parser.add_argument("--kernels", help="swap in this bundle, and tune nothing")
    parser.add_argument("--workloads", type=Path, help="only write the workloads, as JSON, which needs no GPU")
    options = parser.parse_args()
    if unknown := set(options.models) - set(CONFIGS):
        parser.error(f"there is no {min(unknown)}")
    if options.workloads:
        sites = [site for name in options.models for site in wanted(build(name, 1, "meta"))]
        specs = specs_of((site.fields for site in sites), options.m)
        options.workloads.write_text("".join(json.dumps(spec.fields()) + "\n" for spec in specs))
        return
    sys.stdout.reconfigure(line_buffering=True)
    print(machine())
    print(f"{options.layers} layers, medians of {FEWEST_ROUNDS} to {ROUNDS} rounds")
    passed, pairs = True, {}
    for name in options.models:
        pairs[name] = isolated(pair, name, options)
        passed &= bool(pairs[name]) and run(measure, name, options.only, pairs[name])
    for name, models in pairs.items():  # last, since launches stay slower once the profiler has run
        passed &= bool(models) and run(profile, name, options.profile, models)
    sys.exit(not passed)


if __name__ == "__main__":
    main()

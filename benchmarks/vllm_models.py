"""Races vLLM's engine with and without the plug-in, on random weights.

python benchmarks/vllm_models.py [llama] [qwen3] [fp8] [gptq] [--bundles FOLDER | --m 1..2048] [--layers 8]

Engines run as under `vllm serve`: the core has a process of its own, with asynchronous scheduling, CUDA graphs, prefix
caching and statistics. It streams to a front end that lacks HTTP and a tokeniser, for which no step waits.

All engines start side by side and stay on the GPU, which takes about 70 GB. Then one runs at a time. The two of a model
have the same weights and prompts, and take shuffled turns. A time is the median of the front end's wall clock, between
tokens or to the first. With few layers a step may wait for the host, so the GPU's own time follows, from the profiler.

Without --bundles, kernels are tuned first by `gemmsmith tune --for vllm`, and stay in the local store.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import subprocess
import sys
import time
import traceback
from collections import defaultdict
from contextlib import suppress
from itertools import count
from math import inf
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

import numpy as np
import psutil

# Without these, vLLM looks for its own address through a socket aimed at a public one, and reports usage.
os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="1", VLLM_WORKER_MULTIPROC_METHOD="spawn")  # as `vllm serve` has them
os.environ.setdefault("VLLM_DEEP_GEMM_WARMUP", "skip")  # it compiles for every M, and `warm_up` for those that count
os.environ.setdefault("OMP_NUM_THREADS", "1")  # as vLLM gives its own workers

ROUNDS, CONTEXT, NEW_TOKENS, PREFILLS = 9, 128, 48, 3
UNTIMED_STEPS = 8  # at either end of decoding, since requests start and end at different steps
STEP_MARK = "spin_kernel"  # see vllm_worker.py
LAUNCH_GAP_US = 5  # a longer pause between two kernels is a wait for the host
SHARED = {"num_attention_heads": 32, "head_dim": 128, "hidden_act": "silu", "dtype": "bfloat16"}
LLAMA = SHARED | {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_key_value_heads": 8}
LLAMA |= {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
GPTQ["modules_in_block_to_quantize"] = [  # which vLLM would otherwise learn from the checkpoint's files
    ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"],
    ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"],
]
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
CONFIGS = {
    "llama": LLAMA,  # Llama-3-8B
    "qwen3": {  # Qwen3-30B-A3B
        **{"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "num_key_value_heads": 4, **SHARED},
        **{"vocab_size": 151936, "hidden_size": 2048, "moe_intermediate_size": 768},
        **{"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
    },
    "fp8": {  # Qwen3-8B-FP8
        **{"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "num_key_value_heads": 8, **SHARED},
        **{"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288, "quantization_config": FP8},
    },
    "gptq": LLAMA | {"dtype": "float16", "quantization_config": GPTQ},
}
WORK = "decode=1,decode=16,decode=64,prefill=2048"
# Rounding can send a token to another expert. The two sides round FP8 activations with different scales.
TOLERANCES = {"llama": 0.05, "qwen3": 0.25, "fp8": 0.25, "gptq": 0.05}


class FrontEnd:
    """That of one side. Both sides get the same calls, and so draw the same prompts."""

    def __init__(self, folder, options):
        from vllm import LLM, ModelRegistry

        config = json.loads((folder / "config.json").read_text())
        (model,) = config["architectures"]
        ModelRegistry.register_model(model, ModelRegistry.models[model].load_model_cls())  # which saves a subprocess
        self.folder, self.random, self.ids = folder, np.random.default_rng(0), map(str, count())
        self.llm = LLM(
            str(folder),
            load_format="random",
            worker_extension_cls="vllm_worker.Watcher",
            skip_tokenizer_init=True,
            disable_log_stats=False,
            max_model_len=4096,
            max_num_seqs=64,
            max_num_batched_tokens=2048,
            gpu_memory_utilization=0.05,
            kv_cache_memory_bytes=config["num_hidden_layers"] << 26,
            attention_backend="TRITON_ATTN",
            compilation_config={"cudagraph_capture_sizes": [1, 16, 64]},
            additional_config={} if options is None else {"gemmsmith": options},
        )

    def generate(self, mode, size, **sampling):
        """The seconds after which each step's tokens came, for the steps that had every request."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        shape, tokens = ((size, CONTEXT), NEW_TOKENS) if mode == "decode" else ((1, size), 1)
        sampling |= {"detokenize": False, "output_kind": RequestOutputKind.DELTA}
        settings, engine = (
            SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **sampling),
            self.llm.llm_engine,
        )
        self.llm.sleep(level=0)  # so that all requests wait, and the two sides form the same batches
        for prompt in self.random.integers(100_000, size=shape).tolist():
            engine.add_request(next(self.ids), {"type": "token", "prompt_token_ids": prompt}, settings)
        times, began = [], time.perf_counter()
        self.llm.wake_up(tags=["scheduling"])
        while engine.has_unfinished_requests():
            if len(engine.step()) == shape[0]:
                times.append(time.perf_counter() - began)
        return times

    def seconds(self, mode, size):
        if mode == "prefill":
            return median(self.generate(mode, size)[0] for _ in range(PREFILLS))
        times = self.generate(mode, size)[UNTIMED_STEPS:-2]
        return (times[-1] - times[0]) / (len(times) - 1)

    def warm_up(self, work):
        """Returns the logits of a step with the whole batch, after the same tokens on both sides."""
        logits, file = {}, str(self.folder / "logits.npy")
        for mode, size in work:
            self.llm.collective_rpc("watch_logits")
            self.generate(mode, size, allowed_token_ids=[7])
            self.llm.collective_rpc("save_logits", args=(file, UNTIMED_STEPS if mode == "decode" else 0))
            logits[mode, size] = np.load(file)
            self.seconds(mode, size)
        return logits

    def kernels(self, mode, size):
        """The start, end and name of each, and how many steps they make up."""
        self.llm.collective_rpc("watch_kernels")
        self.generate(mode, size)
        self.llm.collective_rpc("save_kernels", args=(str(file := self.folder / "kernels.json"),))
        found, steps = json.loads(file.read_text()), 1
        if mode == "decode":
            marks = [index for index, (*_, name) in enumerate(found) if STEP_MARK in name][UNTIMED_STEPS:-UNTIMED_STEPS]
            found, steps = found[marks[0] : marks[-1]], len(marks) - 1
        return [kernel for kernel in found if STEP_MARK not in kernel[2]], steps


def serve(connection, log, *arguments):
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    front_end = FrontEnd(*arguments)
    while True:
        method, *request = connection.recv()
        connection.send(getattr(front_end, method)(*request))


class Side:
    """A front end in a process of its own."""

    def __init__(self, folder, options, log):
        self.folder, self.log, (self.connection, theirs) = folder, log, multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(target=serve, args=(theirs, log, folder, options))
        self.process.start()
        theirs.close()

    def __call__(self, *request):
        self.ask(*request)
        return self.answer()

    def ask(self, *request):
        with suppress(OSError):  # which `answer` explains
            self.connection.send(request)

    def answer(self):
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            raise RuntimeError(f"an engine stopped:\n{self.log.read_text()[-4000:]}") from None

    def is_loading(self):
        return self.process.is_alive() and not (self.folder / "loaded").exists()

    def stop(self):
        with suppress(psutil.NoSuchProcess):
            front_end = psutil.Process(self.process.pid)
            for process in (*front_end.children(recursive=True), front_end):
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def at_once(models, *request):
    """Each model's two answers. A model whose engine has failed is dropped."""
    for sides in models.values():
        for side in sides.values():
            side.ask(*request)
    answers = {name: [isolated(side.answer) for side in sides.values()] for name, sides in models.items()}
    return {name: pair for name, pair in answers.items() if all(pair)}


def measure(name, sides, work, logits):
    """Prints a line, and returns whether the logits agree."""
    stock, tuned = (of_side[work] for of_side in logits)
    distance = np.median(np.linalg.norm(tuned - stock, axis=1) / np.linalg.norm(stock, axis=1))
    times = {label: [] for label in sides}
    for _ in range(ROUNDS):
        for label in random.sample(list(sides), 2):
            times[label].append(sides[label]("seconds", *work))
    before, after = map(median, times.values())
    low, _, high = quantiles(np.divide(*times.values()))
    agree = distance <= TOLERANCES[name]
    print(
        f"{name} {work[0]} {work[1]}: {before / after:.3f}× (half the rounds {low:.2f} to {high:.2f}); "
        f"stock {1000 * before:.3f} ms, tuned {1000 * after:.3f} ms; "
        f"logits {distance:.1e} apart{'' if agree else ', WHICH IS MORE THAN ROUNDING'}; "
        f"{(stock.argmax(1) == tuned.argmax(1)).sum()} of {len(stock)} greedy tokens equal"
    )
    return agree


def profile(name, sides, work, shown):
    """The GPU's own time for a step. In a list, a kernel that starts early counts its wait for the one before."""
    profiles = {label: side("kernels", *work) for label, side in sides.items()}
    before, after = (busy_us(kernels) / steps / 1000 for kernels, steps in profiles.values())
    print(f"{name} {work[0]} {work[1]}, on the GPU: {before / after:.3f}×; stock {before:.3f} ms, tuned {after:.3f} ms")
    for label, (kernels, steps) in profiles.items():
        times = defaultdict(list)
        for start, end, kernel in kernels:
            times[re.sub("void |at::native::", "", kernel)[:110]].append(end - start)
        print(f"  {label}: {len(kernels) / steps:.0f} kernels")
        for kernel, durations in sorted(times.items(), key=lambda named: -sum(named[1]))[:shown]:
            print(f"  {sum(durations) / steps:8.1f} µs {len(durations) / steps:4.0f} ×  {kernel}")
    return True


def busy_us(kernels):
    busy, reached = 0, -inf
    for start, end, _ in kernels:
        busy += max(0, end - (reached if start - reached < LAUNCH_GAP_US else start))
        reached = max(reached, end)
    return busy


def isolated(function, *arguments):
    try:
        return function(*arguments)
    except Exception:
        traceback.print_exc(file=sys.stdout)
        return False


def work_of(text):
    if not all(found := [re.fullmatch(r"(decode|prefill)=(\d+)", word) for word in filter(None, text.split(","))]):
        raise argparse.ArgumentTypeError("each word should be decode=BATCH or prefill=TOKENS")
    return [(match[1], int(match[2])) for match in found]


def tune(config, tuning):
    """Before any engine is on the GPU."""
    command, began = [sys.executable, "-m", "gemmsmith", "tune", config, "--for", "vllm"], time.perf_counter()
    subprocess.run(
        [*command, *(f"--{key}={value}" for key, value in tuning.items())], check=True, stdout=subprocess.DEVNULL
    )
    print(f"{config.parent.name}: tune took {time.perf_counter() - began:.0f} s")


def plan(name, options, scratch):
    """What each side is made from."""
    config = CONFIGS[name] | {"num_hidden_layers": options.layers, "max_position_embeddings": 8192}
    config["timed_prefills"] = [size for mode, size in options.only if mode == "prefill"]  # for vllm_worker.py
    folders = {label: scratch / f"{name}-{label}" for label in ("stock", "tuned")}
    for folder in folders.values():
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
    if options.bundles:
        plug_in = {"bundle": str(options.bundles.absolute() / name)}
    else:
        plug_in = {"m": options.m} | ({"trials": options.trials} if options.trials else {})
        tune(folders["tuned"] / "config.json", plug_in)
    return {
        label: (folder, plug_in if label == "tuned" else None, (options.logs or scratch) / f"{folder.name}.log")
        for label, folder in folders.items()
    }


def race(models, options, scratch):
    began = time.perf_counter()
    while any(side.is_loading() for sides in models.values() for side in sides.values()):
        time.sleep(0.1)
    (scratch / "loaded").touch()
    print(f"loaded after {time.perf_counter() - began:.0f} s")
    logits = at_once(models, "warm_up", options.only)
    started = {name: models[name] for name in logits}
    print(f"warm after {time.perf_counter() - began:.0f} s")
    for name, sides in started.items():
        for line in re.findall(r"gemmsmith (?:runs|fuses|leaves|took) .*", sides["tuned"].log.read_text()):
            print(f"{name}: {line}")
    cases = [(name, sides, work) for name, sides in started.items() for work in options.only]
    results = [isolated(measure, name, sides, work, logits[name]) for name, sides, work in cases]
    print(f"timed after {time.perf_counter() - began:.0f} s")
    at_once(started, "kernels", "prefill", CONTEXT)  # the profiler is slow to start, and then slows every launch
    results += [isolated(profile, *case, options.kernels) for case in cases]
    return all(results) and started == models


def run(options, scratch):
    planned = {name: plan(name, options, scratch) for name in options.models}
    models = {name: {label: Side(*given) for label, given in sides.items()} for name, sides in planned.items()}
    try:
        return race(models, options, scratch)
    finally:
        for sides in models.values():
            for side in sides.values():
                side.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(CONFIGS), metavar="|".join(CONFIGS))
    parser.add_argument("--only", type=work_of, default=WORK, help="default: %(default)s")
    parser.add_argument("--kernels", type=int, default=8, help="list so many of each side's longest kernels")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--m", default="1..2048")
    parser.add_argument("--trials", type=int, help="candidates for each M")
    parser.add_argument("--bundles", type=Path, help="a folder with a bundle for each model, under its name")
    parser.add_argument("--logs", type=Path, help="keep the engines' logs in this folder")
    options = parser.parse_args()
    if unknown := set(options.models) - set(CONFIGS):
        parser.error(f"there is no {min(unknown)}")
    sys.stdout.reconfigure(line_buffering=True)
    with TemporaryDirectory() as scratch:
        sys.exit(not run(options, Path(scratch)))


if __name__ == "__main__":
    main()

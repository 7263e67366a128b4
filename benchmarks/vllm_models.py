"""Races vLLM's engine with and without the plug-in, on random weights.

python benchmarks/vllm_models.py [llama] [qwen3] [fp8] [gptq] [--m 1..2048] [--layers 8] [--profile]

Every engine has a process of its own, and all stay on the GPU, which takes about 70 GB. The two of a model have the
same weights and take shuffled turns. A time is the median of the wall clock: for a step of decoding, or for a request
with one new token. With few layers a step may wait for the host, so the GPU's own time follows, from the profiler.
Kernels are tuned first, by `gemmsmith tune --for vllm`, and stay in the local store.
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
import zlib
from collections import Counter, defaultdict
from contextlib import contextmanager
from functools import partial
from math import inf
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from uuid import uuid4

import numpy as np
from filelock import FileLock

# Without these, vLLM looks for its own address through a socket aimed at a public one, and reports usage.
os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # as vLLM gives its own workers

ROUNDS, CONTEXT, STEPS, UNTIMED_STEPS, PREFILLS = 9, 128, 32, 8, 3
LAUNCH_GAP_US = 5  # a longer pause between two kernels is a wait for the host
KERNELS_SHOWN = 14
SPREAD = 0.02  # of weights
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


def randomise(name, parameter):
    """vLLM's own dummy weights are tiny, so they draw little power and route oddly."""
    import torch

    torch.manual_seed(zlib.crc32(name.encode()))
    if name.endswith("qweight"):
        nibbles = (torch.randn(*parameter.shape, 8, device=parameter.device) * 2.5 + 8).round().clamp(0, 15).long()
        parameter.copy_((nibbles << torch.arange(0, 32, 4, device=parameter.device)).sum(-1))
    elif name.endswith(("scales", "weight_scale_inv")):
        parameter.uniform_(0.8, 1.2).mul_(SPREAD / (2.5 if name.endswith("scales") else 100))
    elif parameter.dtype == torch.float8_e4m3fn:
        parameter.copy_((torch.randn(parameter.shape, device=parameter.device) * 100).clamp(-448, 448))
    elif "norm" in name:
        parameter.fill_(1)
    elif parameter.is_floating_point() and parameter.ndim > 1:
        parameter.normal_(std=SPREAD)
    elif name.endswith(("g_idx", "qzeros")):
        parameter.zero_()  # which vLLM does not read


class Engine:
    """One side, in its own process."""

    def __init__(self, folder, options, lock):
        from vllm import LLM
        from vllm.model_executor.model_loader import register_model_loader
        from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

        import gemmsmith.vllm

        @register_model_loader("random")
        class Loader(DummyModelLoader):
            def load_weights(self, model, model_config):
                for name, parameter in model.named_parameters():
                    randomise(name, parameter.data)

            def load_model(self, *arguments, **named):
                with FileLock(lock):  # so that the plug-in's races do not meet each other
                    return super().load_model(*arguments, **named)

        gemmsmith.vllm.register()  # as its entry point does, where the package is installed
        self.llm = LLM(
            str(folder),
            load_format="random",
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
            max_model_len=4096,
            max_num_seqs=64,
            max_num_batched_tokens=2048,
            gpu_memory_utilization=0.05,
            kv_cache_memory_bytes=json.loads((folder / "config.json").read_text())["num_hidden_layers"] << 26,
            attention_backend="TRITON_ATTN",
            compilation_config={"cudagraph_capture_sizes": [1, 16, 64]},
            additional_config={} if options is None else {"gemmsmith": options},
        )

    def submit(self, mode, size, new_tokens, **sampling):
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        prompts = np.random.default_rng(size).integers(100_000, size=(size, CONTEXT) if mode == "decode" else (1, size))
        sampling |= {"detokenize": False, "output_kind": RequestOutputKind.FINAL_ONLY}  # as `generate` asks
        settings = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, **sampling)
        for prompt in prompts.tolist():
            self.llm.llm_engine.add_request(uuid4().hex, {"prompt_token_ids": prompt}, settings)

    def advance(self, steps=inf):
        engine = self.llm.llm_engine
        while steps > 0 and engine.has_unfinished_requests():
            engine.step()
            steps -= 1

    def watched(self, mode, size, watch):
        """Runs the steps that count inside the context `watch`, and returns how many they are.

        Requests start and end at different steps, so the first and the last steps of decoding do not count.
        """
        decoding = mode == "decode"
        self.submit(mode, size, STEPS + 2 * UNTIMED_STEPS if decoding else 1)
        self.advance(UNTIMED_STEPS * decoding)
        with watch:
            self.advance(STEPS if decoding else inf)
        self.advance()
        return STEPS if decoding else 1

    def seconds(self, mode, size):
        times = []
        for _ in range(PREFILLS if mode == "prefill" else 1):
            steps = self.watched(mode, size, stopwatch(times))
        return median(times) / steps

    def logits(self, mode, size):
        """Those of a step with the whole batch, after the same tokens on both sides."""
        seen = []

        def watch(model):
            return model.logits_processor.register_forward_hook(lambda *call: seen.append(call[-1].float().cpu()))

        (hook,) = self.llm.apply_model(watch)
        self.submit(mode, size, 2 * UNTIMED_STEPS if mode == "decode" else 1, allowed_token_ids=[7])
        self.advance()
        hook.remove()
        return seen[UNTIMED_STEPS if mode == "decode" else 0].numpy()

    def kernels(self, mode, size):
        """The start, end and name of each, and how many steps they make up."""
        from torch.profiler import ProfilerActivity, profile

        steps = self.watched(mode, size, profiler := profile(activities=[ProfilerActivity.CUDA]))
        events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
        found = sorted((event.time_range.start, event.time_range.end, event.name) for event in events)
        if mode == "decode":  # the host runs ahead of the GPU, so cut at a kernel that each step has once
            counts = Counter(name for *_, name in found)
            marker = min(counts, key=lambda name: abs(counts[name] - steps))
            places = [index for index, kernel in enumerate(found) if kernel[2] == marker]
            found, steps = found[places[1] : places[-2]], len(places) - 3
        return found, steps


@contextmanager
def stopwatch(times):
    began = time.perf_counter()
    yield
    times.append(time.perf_counter() - began)


def serve(connection, log, *arguments):
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    engine = Engine(*arguments)
    while True:
        method, *request = connection.recv()
        connection.send(getattr(engine, method)(*request))


class Side:
    def __init__(self, folder, options, log):
        self.log, (self.connection, theirs) = log, multiprocessing.Pipe()
        arguments = theirs, log, folder, options, folder.parent / "loading.lock"
        self.process = multiprocessing.get_context("spawn").Process(target=serve, args=arguments)
        self.process.start()
        theirs.close()

    def __call__(self, *request):
        try:
            self.connection.send(request)
            return self.connection.recv()
        except (EOFError, OSError):
            raise RuntimeError(f"an engine stopped:\n{self.log.read_text()[-2500:]}") from None


def measure(name, sides, mode, size):
    """Prints a line, and returns whether the logits agree."""
    stock, tuned = (side("logits", mode, size) for side in sides.values())
    distance = np.median(np.linalg.norm(tuned - stock, axis=1) / np.linalg.norm(stock, axis=1))
    times = {label: [] for label in sides}
    for _ in range(ROUNDS):
        for label in random.sample(list(sides), 2):
            times[label].append(sides[label]("seconds", mode, size))
    before, after = map(median, times.values())
    agree = distance <= TOLERANCES[name]
    print(
        f"{name} {mode} {size}: {before / after:.3f}×; stock {1000 * before:.3f} ms, tuned {1000 * after:.3f} ms; "
        f"logits {distance:.1e} apart{'' if agree else ', WHICH IS MORE THAN ROUNDING'}; "
        f"{(stock.argmax(1) == tuned.argmax(1)).sum()} of {len(stock)} greedy tokens equal"
    )
    return agree


def profile(name, sides, mode, size, listed):
    """The GPU's own time for a step. In a list, a kernel that starts early counts its wait for the one before."""
    profiles = {label: side("kernels", mode, size) for label, side in sides.items()}
    before, after = (busy_us(kernels) / steps / 1000 for kernels, steps in profiles.values())
    print(f"{name} {mode} {size}, on the GPU: {before / after:.3f}×; stock {before:.3f} ms, tuned {after:.3f} ms")
    for label, (kernels, steps) in profiles.items() if listed else ():
        times = defaultdict(list)
        for start, end, kernel in kernels:
            times[re.sub("void |at::native::", "", kernel)[:110]].append(end - start)
        print(f"  {label}: {len(kernels) / steps:.0f} kernels")
        for kernel, durations in sorted(times.items(), key=lambda named: -sum(named[1]))[:KERNELS_SHOWN]:
            print(f"  {sum(durations) / steps:8.1f} µs {len(durations) / steps:4.0f} ×  {kernel}")
    return True


def busy_us(kernels):
    busy, reached = 0, -inf
    for start, end, _ in kernels:
        busy += max(0, end - (reached if start - reached < LAUNCH_GAP_US else start))
        reached = max(reached, end)
    return busy


def plug_ins_log(name, sides):
    """Waits for both engines."""
    for side in sides.values():
        side("seconds", "prefill", CONTEXT)
    print(
        *(f"{name}: {line}" for line in re.findall(r"gemmsmith (?:runs|leaves|took) .*", side.log.read_text())),
        sep="\n",
    )
    return True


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


def run(options, scratch):
    logs, tuning = options.logs or scratch, {"m": options.m} | ({"trials": options.trials} if options.trials else {})
    for name in options.models:
        (scratch / name).mkdir()
        config = CONFIGS[name] | {"num_hidden_layers": options.layers, "max_position_embeddings": 8192}
        (scratch / name / "config.json").write_text(json.dumps(config))
        if not options.tuned:
            tune(scratch / name / "config.json", tuning)
    models = {
        name: {
            label: Side(scratch / name, given, logs / f"{name}-{label}.log")
            for label, given in (("stock", None), ("tuned", tuning))
        }
        for name in options.models
    }
    try:
        started = {name: sides for name, sides in models.items() if isolated(plug_ins_log, name, sides)}
        results = [
            isolated(action, name, sides, *work)
            for action in (measure, partial(profile, listed=options.profile))  # the profiler slows later launches
            for name, sides in started.items()
            for work in options.only
        ]
    finally:
        for sides in models.values():
            for side in sides.values():
                side.process.kill()
    return all(results) and started == models


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(CONFIGS), metavar="|".join(CONFIGS))
    parser.add_argument("--only", type=work_of, default=WORK, help="default: %(default)s")
    parser.add_argument("--profile", action="store_true", help="list the longest kernels of each side")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--m", default="1..2048")
    parser.add_argument("--trials", type=int, help="candidates for each M")
    parser.add_argument("--tuned", action="store_true", help="the store already has the kernels")
    parser.add_argument("--logs", type=Path, help="keep the engines' logs in this folder")
    options = parser.parse_args()
    if unknown := set(options.models) - set(CONFIGS):
        parser.error(f"there is no {min(unknown)}")
    sys.stdout.reconfigure(line_buffering=True)
    with TemporaryDirectory() as scratch:
        sys.exit(not run(options, Path(scratch)))


if __name__ == "__main__":
    main()

"""Races vLLM's engine with and without the plug-in, on random weights.

python benchmarks/vllm_models.py [llama] [qwen3] [fp8] [gptq] [--m 1..2048] [--profile decode=16,prefill=2048]

Every engine has a process of its own, and all stay on the GPU, which takes about 70 GB. The two of a model have the
same weights and take shuffled turns. A time is the median of the wall clock: for a step of decoding, or for a request
with one new token. Kernels are tuned first, by `gemmsmith tune --for vllm`, and stay in the local store.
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
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from filelock import FileLock

# Without these, vLLM looks for its own address through a socket aimed at a public one, and reports usage.
os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")

ROUNDS, CONTEXT, STEPS, UNTIMED_STEPS, PREFILLS = 15, 128, 40, 8, 3
KERNELS_SHOWN = 14
SPREAD = 0.02  # of weights
SHARED = {"num_attention_heads": 32, "head_dim": 128, "hidden_act": "silu", "dtype": "bfloat16"}
LLAMA = SHARED | {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_key_value_heads": 8}
LLAMA |= {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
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
            kv_cache_memory_bytes=1 << 30,
            attention_backend="TRITON_ATTN",
            compilation_config={"cudagraph_capture_sizes": [1, 16, 64]},
            additional_config={} if options is None else {"gemmsmith": options},
        )

    def steps(self, mode, size, new_tokens, **sampling):
        """When each ended."""
        from vllm import SamplingParams

        engine, ends = self.llm.llm_engine, []
        prompts = np.random.default_rng(size).integers(100_000, size=(size, CONTEXT) if mode == "decode" else (1, size))
        settings = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, **sampling)
        prompts = prompts.tolist()
        began = time.perf_counter()
        for index, prompt in enumerate(prompts):
            engine.add_request(f"{began}-{index}", {"prompt_token_ids": prompt}, settings)
        while engine.has_unfinished_requests():
            engine.step()
            ends.append(time.perf_counter() - began)
        return ends

    def seconds(self, mode, size):
        """Requests start and end at different steps, so the first and the last steps are not timed."""
        if mode == "prefill":
            return median(self.steps(mode, size, 1)[-1] for _ in range(PREFILLS))
        ends = self.steps(mode, size, STEPS + 2 * UNTIMED_STEPS)
        return (ends[UNTIMED_STEPS + STEPS] - ends[UNTIMED_STEPS]) / STEPS

    def logits(self, mode, size):
        """Those of a step with the whole batch, after the same tokens on both sides."""
        seen = []

        def watch(model):
            return model.logits_processor.register_forward_hook(lambda *call: seen.append(call[-1].float().cpu()))

        (hook,) = self.llm.apply_model(watch)
        self.steps(mode, size, 2 * UNTIMED_STEPS if mode == "decode" else 1, allowed_token_ids=[7])
        hook.remove()
        return seen[UNTIMED_STEPS if mode == "decode" else 0].numpy()

    def profile(self, mode, size):
        """For each step. A kernel that starts early, by dependent launch, counts its wait for the one before."""
        import torch

        steps = STEPS if mode == "decode" else 1
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            self.steps(mode, size, steps)
        kernels = defaultdict(list)
        for event in profiler.events():
            if event.device_type.name == "CUDA":
                kernels[event.name].append(event.time_range.elapsed_us())
        usual = {name: times for name, times in kernels.items() if len(times) >= steps * 0.8}
        rows = sorted(((sum(times) / steps, len(times) / steps, name) for name, times in usual.items()), reverse=True)
        lines = [f"{sum(row[0] for row in rows):.0f} µs in {sum(row[1] for row in rows):.0f} kernels"]
        lines += [
            f"  {us:8.1f} µs {count:5.1f} ×  {re.sub('void |at::native::', '', name)[:110]}" for us, count, name in rows
        ]
        return "\n".join(lines[: 1 + KERNELS_SHOWN])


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


def profile(name, sides, mode, size):
    for label, side in sides.items():
        print(f"{name} {mode} {size}, {label}: {side('profile', mode, size)}")
    return True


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


def run(options, scratch):
    logs, tuning = options.logs or scratch, {"m": options.m} | ({"trials": options.trials} if options.trials else {})
    for name in options.models:
        (scratch / name).mkdir()
        config = CONFIGS[name] | {"num_hidden_layers": options.layers, "max_position_embeddings": 8192}
        (scratch / name / "config.json").write_text(json.dumps(config))
        command = [sys.executable, "-m", "gemmsmith", "tune", scratch / name / "config.json", "--for", "vllm"]
        began = time.perf_counter()
        subprocess.run(
            [*command, *(f"--{key}={value}" for key, value in tuning.items())], check=True, stdout=subprocess.DEVNULL
        )
        print(f"{name}: tune took {time.perf_counter() - began:.0f} s")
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
            for action, chosen in ((measure, options.only), (profile, options.profile))  # which slows later launches
            for name, sides in started.items()
            for work in chosen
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
    parser.add_argument("--profile", type=work_of, default="", help="afterwards, list the longest kernels of these")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--m", default="1..2048")
    parser.add_argument("--trials", type=int, help="candidates for each M")
    parser.add_argument("--logs", type=Path, help="keep the engines' logs in this folder")
    options = parser.parse_args()
    if unknown := set(options.models) - set(CONFIGS):
        parser.error(f"there is no {min(unknown)}")
    sys.stdout.reconfigure(line_buffering=True)
    with TemporaryDirectory() as scratch:
        sys.exit(not run(options, Path(scratch)))


if __name__ == "__main__":
    main()

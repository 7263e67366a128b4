"""Races Qwen3-8B in block FP8 and in GPTQ, under our compile backend, against bf16 under plain torch.compile.

python benchmarks/quantised_models.py [--only fp8:decode=1x1,gptq:decode=1x1] [--layers 36] [--trials N] [--profile]

Each side is a CUDA graph in a process of its own, so that all compile at once. They take shuffled turns, and a time is
the median of the wall clock. Weights are random, and are made on the GPU; the head stays in bf16. A quantised side's
logits are compared with PyTorch's for the same weights, dequantised. Only the values of M that race are tuned.

The default's five models have 58 GB of weights. Kernels stay in the local store, so only the first run tunes.
"""

import argparse
import gc
import multiprocessing
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import compiled_models
import models
import torch
import transformers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

import gemmsmith
from gemmsmith.intrins.arch import ARCHS
from gemmsmith.models import formats
from gemmsmith.models.layers import Layer
from gemmsmith.torch import races, tuning_client
from gemmsmith.torch.backend import judge
from gemmsmith.torch.backend.compiler import compile_graph
from gemmsmith.torch.placement import place, wanted
from gemmsmith.torch.pretrained.layers import QuantisedLinear
from gemmsmith.torch.pretrained.matrix import QuantisedMatrix
from gemmsmith.torch.pretrained.sources import fields_of
from gemmsmith.torch.tuning import specs_of
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.space.draft import draft
from gemmsmith.tuner.workload.spec import Spec, merge

CONFIG = {
    **{"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
}
FORMATS = {"fp8": formats.scaled("e4m3", "block"), "gptq": formats.integers("GPTQ", 4, 128, symmetric=True)}
TOLERANCES = {"fp8": 0.5, "gptq": 0.1}  # random layers magnify the rounding of activations. Unrelated logits give 1.4
SPREAD = 0.02  # of weights, as transformers draws them
TURN_S = 0.05


class Side(NamedTuple):
    weights: str  # bf16, or one of FORMATS
    case: tuple[str, int, int]

    @property
    def rival(self):
        return self._replace(weights="bf16")

    @property
    def prefix(self):
        """Of its functions' names. A function that two sides shared would be raced between their values of M too."""
        return "_".join(map(str, (self.weights, *self.case, "")))

    def __str__(self):
        return compiled_models.label(self.weights, self.case)


@dataclass(frozen=True)
class RandomWeights:
    """It stands in for a checkpoint, and gives the same matrix whenever it is read."""

    weights: str
    n: int
    k: int
    seed: int

    def matrix(self, operand="b", group=0):
        n, k = self.n, self.k
        given = {"generator": torch.Generator(models.DEVICE).manual_seed(self.seed), "device": models.DEVICE}
        scales = (0.5 + torch.rand(n, k // 128, **given)) * SPREAD
        if self.weights == "fp8":
            values = (torch.randn(n, k, **given) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
            factors = scales[::128].repeat_interleave(128, 0) / 100
            return QuantisedMatrix("e4m3", None, {"values": values.view(torch.uint8), "factors": factors})
        values, scales = torch.randint(1, 16, (n, k), dtype=torch.uint8, **given), (scales / 4.5).bfloat16()
        return QuantisedMatrix("u4", 128, {"values": values, "scales": scales, "zeros": torch.full_like(scales, 8)})


def build(weights, layers):
    config = transformers.AutoConfig.for_model(**CONFIG, num_hidden_layers=layers)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for seed, (path, module) in enumerate(list(model.named_modules())):
        if weights in FORMATS and path.endswith("_proj"):
            n, k = module.weight.shape
            fields = fields_of(Layer(path, n, k, False), FORMATS[weights], torch.bfloat16)
            model.set_submodule(path, QuantisedLinear(RandomWeights(weights, n, k, seed), fields, torch.bfloat16, None))
    model.to_empty(device=models.DEVICE)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(models.DEVICE)
    torch.manual_seed(0)
    for parameter in model.requires_grad_(False).parameters():
        parameter.normal_(*(1, 0.25) if parameter.ndim == 1 else (0, SPREAD))
    return model.eval()


def drafted(spec):
    kernel = draft(spec.workloads[0], ARCHS[driver.gpu(0).arch])
    return gemmsmith.Function(spec.name, [Entry(kernel, kernel.manifest.max_m)])


class Runner:
    """One side, within its process."""

    def __init__(self, side, layers):
        self.side, self.model = side, build(side.weights, layers)
        if side.weights in FORMATS:
            with torch.compiler.set_stance("force_eager"):
                self.expected = compiled_models.compiled(self.model, side.case, "eager")()
        torch.cuda.empty_cache()

    def needs(self):
        """The specs of its layers, and of what the backend makes of two such layers when they have drafts."""
        model, (_, batch, length) = build(self.side.weights, 2), self.side.case
        sites = [site for site in wanted(model) if site.workload.b_dtype != "bf16" and not site.is_spare]
        specs = specs_of((site.fields for site in sites), batch * length)
        with ThreadPoolExecutor() as pool:
            place(model, {function.name: function for function in pool.map(drafted, specs)})
        try:
            compiled_models.compiled(model, self.side.case, compiled_models.planning)()
        except compiled_models.Planned as planned:
            specs += planned.args[0]
        return [Spec.of(self.side.prefix + spec.name, spec.workloads) for spec in merge(specs)]

    def compile(self, bundle=None):
        start, compiler = time.perf_counter(), ["inductor"]
        if bundle:
            loaded = gemmsmith.load(bundle)
            functions = {name: loaded[name] for name in loaded if name.startswith(self.side.prefix)}
            place(self.model, functions)
            compiler = [compile_graph, {"bundle": functions}]
        torch.compiler.reset()  # which frees the model of `needs`
        gc.collect()
        torch.cuda.empty_cache()
        self.call = models.captured(compiled_models.compiled(self.model, self.side.case, *compiler))
        print(f"{self.side} compiled in {time.perf_counter() - start:.0f} s")

    def distance(self):
        return models.distance(self.call(), self.expected)

    def seconds(self, repeats):
        self.call()  # the GPU has to switch to this process first
        return models.seconds(self.call, repeats)

    def profile(self):
        return models.list_kernels(self.side, {"compiled": self.call})


_runners = {}  # of this process


@torch.no_grad()
def in_process(side, layers, method, *arguments):
    if side not in _runners:
        _runners[side] = Runner(side, layers)
    return getattr(_runners[side], method)(*arguments)


def set_up_process(gpu_lock):
    """Whatever chooses code by its time, or needs gigabytes to check it, has the GPU to itself."""

    def alone(function):
        @wraps(function)
        def locked(*arguments, **options):
            with gpu_lock:
                try:
                    return function(*arguments, **options)
                finally:
                    torch.cuda.empty_cache()

        return locked

    races.speedup, judge.compare = alone(races.speedup), alone(judge.compare)
    CachingAutotuner.benchmark_all_configs = alone(CachingAutotuner.benchmark_all_configs)
    torch._dynamo.config.recompile_limit = 64
    sys.stdout.reconfigure(line_buffering=True)


def race(side, ask):
    """Prints a line, and returns whether the logits are right."""
    apart, times = ask(side, "distance").result(), {side: [], side.rival: []}
    repeats = max(1, round(TURN_S / ask(side, "seconds", 1).result()))
    for _ in range(models.ROUNDS):
        for turn in random.sample(list(times), 2):
            times[turn].append(ask(turn, "seconds", repeats).result())
    (ours, theirs), agree = map(median, times.values()), apart <= TOLERANCES[side.weights]
    print(
        f"{side}: {theirs / ours:.3f}×; ours {1000 * ours:.3f} ms, bf16 {1000 * theirs:.3f} ms; "
        f"logits {apart:.1e} from the dequantised model's{'' if agree else ', WHICH IS MORE THAN ROUNDING'}"
    )
    return agree


def run(options, bundle):
    """Returns whether everything ran and agreed."""
    ours, rivals = options.only, list(dict.fromkeys(side.rival for side in options.only))
    context = multiprocessing.get_context("spawn")
    gpu_lock = context.RLock()
    process = partial(ProcessPoolExecutor, 1, context, set_up_process, (gpu_lock,))
    processes = {side: process() for side in (*ours, *rivals)}

    def ask(side, method, *arguments):
        return processes[side].submit(in_process, side, options.layers, method, *arguments)

    compiling = {side: ask(side, "compile") for side in rivals}
    specs = [spec for needs in [ask(side, "needs") for side in ours] for spec in needs.result()]
    with gpu_lock:
        start = time.perf_counter()
        tuning_client.obtain(specs, out=bundle, trials=options.trials, seconds=options.seconds)
        print(f"{len(specs)} functions tuned in {time.perf_counter() - start:.0f} s")
    compiling |= {side: ask(side, "compile", bundle) for side in ours}
    ready = [side for side, future in compiling.items() if models.isolated(future.result) is None]
    results = [side in ready and side.rival in ready and models.isolated(race, side, ask) for side in ours]
    for side in ready if options.profile else ():  # last, since launches then stay slower
        ask(side, "profile").result()
    for executor in processes.values():
        executor.shutdown()
    return all(results)


def sides_of(text):
    words = [word.partition(":") for word in text.split(",")]
    if any(weights not in FORMATS for weights, _, _ in words):
        raise argparse.ArgumentTypeError(f"each should start with {' or '.join(FORMATS)}, as in fp8:decode=1x1")
    return [Side(weights, *compiled_models.cases_of(case)) for weights, _, case in words]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    every = "fp8:decode=1x1,gptq:decode=1x1,fp8:prefill=1x2048"
    parser.add_argument("--only", type=sides_of, default=every, help="default: %(default)s")
    parser.add_argument("--profile", action="store_true", help="afterwards, list each side's longest kernels")
    parser.add_argument("--layers", type=int, default=36)
    parser.add_argument("--trials", type=int, help="candidates for each M")
    parser.add_argument("--seconds", type=float, help="search time for each M")
    options = parser.parse_args(arguments)
    print(f"{models.machine()}, {options.layers} layers")
    with TemporaryDirectory() as folder:
        return run(options, Path(folder, "kernels"))


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(not main())

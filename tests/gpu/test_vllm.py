"""The plug-in in vLLM's real engine, with real kernels: tiny checkpoints against their dequantised models.

Run them with nothing else on the GPU, since vLLM asserts that its sleep leaves the whole GPU with more free memory.
For a vLLM that was built without Marlin's experts, set INTEGER_MOE_BACKEND=emulation and deselect experts_mxfp4.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib.util import find_spec

import pytest

if not find_spec("vllm"):
    pytest.skip("needs vLLM", allow_module_level=True)

from vllm_checkpoints import CHECKPOINTS, write, write_blocks

pytestmark = pytest.mark.gpu

COMPILED = ("w4a16", "fp8_block", "experts", "experts_w4a16", "experts_gpt_oss")
NORMS = "norms"  # in the place of a checkpoint's name
INTEGER_EXPERTS = ("experts_gptq", "experts_awq", "experts_w4a16")  # the start of their names
PROMPT = [3 + 7 * index % 90 for index in range(21)]
ENVIRONMENT = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def drafts(specs, *_, **__):
    from gemmsmith import Function
    from gemmsmith.intrins.arch import ARCHS
    from gemmsmith.tuner.manifest.kernel import Entry
    from gemmsmith.tuner.runtime import driver
    from gemmsmith.tuner.space.draft import draft

    def function(spec):
        kernel = draft(spec.workloads[0], ARCHS[driver.gpu(0).arch])
        return spec.name, Function(spec.name, [Entry(kernel, kernel.manifest.max_m)])

    with ThreadPoolExecutor() as pool:
        return dict(pool.map(function, specs)), {}


def check(name, folder, compiled=False):
    """Every race is run, and then counts as won. A compiled engine also sleeps, wakes and has its weights reloaded."""
    os.environ.update(ENVIRONMENT, GEMMSMITH_DATA_DIR=str(folder / "store"), VLLM_CACHE_ROOT=str(folder / "cache"))
    import torch
    from tiny_models import distance
    from vllm import LLM, SamplingParams

    import gemmsmith.vllm
    from gemmsmith.torch import tuning_client
    from gemmsmith.torch.operators.launch_cache import routes
    from gemmsmith.vllm import race, takeover

    stock = write_blocks(folder, "qwen2") if name == NORMS else write(name, folder)
    timed, timed_norm, made, offer = race.speedups, race.norm_speedups, [], takeover.Takeover.offer
    tuning_client.obtain = drafts
    race.speedups = lambda site, layer, sizes: timed(site, layer, [16]) and dict.fromkeys(sizes, 2.0)
    race.norm_speedups = lambda site, sizes: timed_norm(site, [1, 4, 16]) and dict.fromkeys(sizes, 2.0)
    takeover.Takeover.offer = lambda self, *given: made.append(self) or offer(self, *given)
    gemmsmith.vllm.register()
    llm = LLM(
        str(folder),
        skip_tokenizer_init=True,
        enforce_eager=not compiled,
        enable_sleep_mode=compiled,
        enable_prefix_caching=False,
        max_model_len=64,
        max_num_seqs=2,
        max_logprobs=-1,
        logprobs_mode="raw_logits",
        gpu_memory_utilization=0.01,
        kv_cache_memory_bytes=1 << 24,
        attention_backend="TRITON_ATTN",
        compilation_config={"cudagraph_capture_sizes": [1, 2, 4]} if compiled else {},  # gpt-oss would capture dozens
        moe_backend=os.environ.get("INTEGER_MOE_BACKEND", "auto") if name.startswith(INTEGER_EXPERTS) else "auto",
        additional_config={"gemmsmith": {"m": 16}},
    )
    assert [left for left in made[0].left if not left.path.endswith((".gate", ".router", "norm", "norms"))] == []
    assert len(made[0].fused) == 5 * (name == NORMS), made[0].left
    assert len(made[0].taken) >= 4
    assert any(site.workload.top_k for site in made[0].taken) == ("experts" in name)

    def off():
        """In a step of prefill, and two of decoding."""
        settings = SamplingParams(temperature=0, max_tokens=3, logprobs=-1, detokenize=False, ignore_eos=True)
        result = llm.generate({"prompt_token_ids": PROMPT}, settings, use_tqdm=False)[0].outputs[0]
        found = torch.tensor([[step[token].logprob for token in sorted(step)] for step in result.logprobs])
        return distance(found, stock(torch.tensor([[*PROMPT, *result.token_ids[:2]]])).logits[0, -3:])

    routes.clear()
    distances = [off()]
    # The prompt is longer than any CUDA graph, so the compiled code has called each function.
    assert all(any(key in str(label) for label in routes) for site in made[0].fused for key in site.keys)
    if compiled:
        print("before sleep:", distances)
        llm.sleep(1)
        llm.wake_up()
        distances.append(off())
        llm.sleep(2)
        llm.wake_up()
        llm.collective_rpc("reload_weights")
        distances.append(off())
    assert max(distances) < CHECKPOINTS["bf16" if name == NORMS else name].rounding, distances
    return distances


def in_a_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print("distances from the dequantised model's logits:", pool.submit(check, *arguments).result())


@pytest.mark.parametrize("name", [name for name in CHECKPOINTS if name not in COMPILED])
def test_an_eager_engine_gives_the_logits_of_the_dequantised_model(name, tmp_path):
    in_a_process(name, tmp_path)


@pytest.mark.parametrize("name", COMPILED)
def test_so_does_one_with_compilation_and_cuda_graphs_after_sleep_and_reloading(name, tmp_path):
    in_a_process(name, tmp_path, True)


def test_so_does_one_whose_norms_are_fused(tmp_path):
    in_a_process(NORMS, tmp_path, True)

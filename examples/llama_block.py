"""Tunes the linear layers of a Llama-shaped block with random weights, and times it before and after.

python examples/llama_block.py --hidden 4096 --m 16
"""

import argparse
import copy
import statistics
import sys

import torch
from torch import nn
from torch.nn import functional

import gemmsmith.torch

HEAD = 128
QUERIES_A_KEY = 4
ROUNDS, PASSES = 15, 10


class Block(nn.Module):
    """Llama 3's proportions, with Q, K and V in one layer, and gate and up in another."""

    def __init__(self, hidden):
        super().__init__()
        keys, inner = hidden // QUERIES_A_KEY, hidden * 7 // 2
        self.widths = hidden, keys, keys
        self.attention_norm, self.mlp_norm = nn.RMSNorm(hidden, eps=1e-5), nn.RMSNorm(hidden, eps=1e-5)
        self.qkv = nn.Linear(hidden, sum(self.widths), bias=False)
        self.out = nn.Linear(hidden, hidden, bias=False)
        self.gate_up = nn.Linear(hidden, 2 * inner, bias=False)
        self.down = nn.Linear(inner, hidden, bias=False)
        for layer in (self.qkv, self.out, self.gate_up, self.down):
            # Each branch is then about as large as the residual, which would otherwise hide its errors.
            nn.init.normal_(layer.weight, std=layer.in_features**-0.5)

    def forward(self, x, cos, sin):
        parts = self.qkv(self.attention_norm(x)).split(self.widths, dim=-1)
        q, k, v = (part.unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in parts)
        q, k = (heads * cos + heads.roll(HEAD // 2, dims=-1) * sin for heads in (q, k))
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(functional.silu(gate) * up)


def random_inputs(m, hidden):
    """One sequence of `m` tokens, and the rotation of each position."""
    angles = torch.outer(torch.arange(m), 500_000 ** -(torch.arange(0, HEAD, 2) / HEAD))
    cos, sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], dim=-1)
    return [tensor.bfloat16() for tensor in (torch.randn(1, m, hidden), cos, sin)]


def capture(block, inputs):
    """A graph of several passes, and the tensor that the last one writes."""
    block(*inputs)  # libraries set themselves up in their first call
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(PASSES):
            output = block(*inputs)
    return graph, output


def race(graphs):
    """The median microseconds of a pass. The graphs take turns, so that drifting clocks favour neither."""
    times = [[] for _ in graphs]
    for _ in range(ROUNDS):
        for graph, samples in zip(graphs, times, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # keeps the GPU busy while the timed replay is submitted
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            samples.append(start.elapsed_time(end) * 1000 / PASSES)
    return [statistics.median(samples) for samples in times]


def distance(output, reference):
    return float((output.float() - reference.float()).norm() / reference.float().norm())


@torch.no_grad()
def compare(hidden, m, trials):
    torch.manual_seed(0)
    with torch.device("cuda"):
        plain, inputs = Block(hidden).bfloat16(), random_inputs(m, hidden)
    exact = copy.deepcopy(plain).float()(*(tensor.float() for tensor in inputs))
    tuned = copy.deepcopy(plain)
    gemmsmith.torch.tune(tuned, m, trials=trials)

    graphs, (expected, actual) = zip(capture(plain, inputs), capture(tuned, inputs), strict=True)
    before, after = race(graphs)
    print(f"{torch.cuda.get_device_name()}, hidden size {hidden}, M = {m}")
    print(f"PyTorch   {before:9.1f} µs, {distance(expected, exact):.1e} from the f32 result")
    print(f"gemmsmith {after:9.1f} µs, {distance(actual, exact):.1e} from the f32 result, {before / after:.2f}×")
    print(f"The outputs are {distance(actual, expected):.1e} apart, relative to their norm.")
    if not distance(actual, exact) <= 1.5 * distance(expected, exact):
        sys.exit("That is more than rounding explains.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hidden", type=int, default=4096, help="the hidden size (default: 4096, as in Llama 3 8B)")
    parser.add_argument("--m", type=int, default=16, help="tokens (default: 16)")
    parser.add_argument("--trials", type=int, help="candidates for each of the four layers (default: the tuner's)")
    options = parser.parse_args()
    if options.hidden <= 0 or options.hidden % (HEAD * QUERIES_A_KEY):
        parser.error(f"--hidden should be a positive multiple of {HEAD * QUERIES_A_KEY}")
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU and a CUDA build of PyTorch")
    compare(options.hidden, options.m, options.trials)


if __name__ == "__main__":
    main()

"""Runs the user's example before and after a swap, and says what changed."""

import statistics
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from math import hypot
from typing import NamedTuple

import torch

from gemmsmith.torch.operators.launch_cache import counting_calls
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.torch.report import Example, Placement
from gemmsmith.tuner.runtime.torch_internals import tree_leaves

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 1, 3, 100  # for which each side is timed
_CHUNK = 1 << 22  # numbers that are compared at once


class Baseline(NamedTuple):
    results: list[Tensor]
    seconds: float


class ExampleRunner:
    """Each run is without gradients, and draws the same random numbers, which the caller then still has."""

    def __init__(self, example: Callable[[], object], gpus: Collection[int]) -> None:
        self.example, self.gpus = example, sorted(gpus)

    def baseline(self) -> Baseline:
        return Baseline(self.results(), self._seconds())

    def compared(self, before: Baseline, placements: Sequence[Placement]) -> Example:
        with counting_calls() as counts:
            results = self.results()
        swapped = (placement.layer for placement in placements if placement.function)
        idle = [layer.path for layer in swapped if counts.addresses.isdisjoint(_addresses(layer.module))]
        speedup = before.seconds / self._seconds()
        return Example(counts.ours, dict(counts.theirs), idle, _distance(results, before.results), speedup)

    def results(self) -> list[Tensor]:
        """Copies on the CPU, since the next run may write over them and the GPU may be full."""
        return [leaf.to("cpu", copy=True) for leaf in tree_leaves(self._run()[0]) if torch.is_tensor(leaf)]

    def _seconds(self) -> float:
        self._run()
        times: list[float] = []
        while len(times) < _FEWEST_RUNS or (sum(times) < _SECONDS and len(times) < _MOST_RUNS):
            times.append(self._run()[1])
        return statistics.median(times)

    def _run(self) -> tuple[object, float]:
        with torch.random.fork_rng(devices=self.gpus), torch.no_grad():
            start = self._now()
            return self.example(), self._now() - start

    def _now(self) -> float:
        for gpu in self.gpus:
            torch.cuda.synchronize(gpu)
        return time.perf_counter()


def _addresses(module: torch.nn.Module) -> Iterator[int]:
    return (tensor.data_ptr() for tensor in (*module.parameters(), *module.buffers()))


def _distance(found: list[Tensor], expected: list[Tensor]) -> float | None:
    """That of the result that moved the most. For integers, such as tokens, it is the share that differ."""
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in expected]:
        return float("inf")
    distances = [_relative(*pair) for pair in zip(found, expected, strict=True) if pair[0].numel()]
    return float(torch.tensor(distances, dtype=torch.float64).max()) if distances else None  # which keeps a NaN


def _relative(found: Tensor, expected: Tensor) -> float:
    if not expected.is_floating_point():
        return float((found != expected).double().mean())
    error = size = 0.0
    for ours, theirs in zip(found.flatten().split(_CHUNK), expected.flatten().split(_CHUNK), strict=True):
        same = (ours == theirs) | (ours.isnan() & theirs.isnan())  # as masked logits are, at minus infinity
        error = hypot(error, (ours.double() - theirs.double()).masked_fill(same, 0).norm())
        size = hypot(size, theirs.double().nan_to_num(0, 0, 0).norm())
    return error / (size or 1)

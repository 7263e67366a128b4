"""Times our kernels against another library's, as a model would meet them, and keeps the results in files.

Where it can be, each side is a CUDA graph of several calls, with a small kernel between them in the place of a norm.
The calls use copies of the weights, so that none finds its weights in L2. The sides take turns, in both orders.
"""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from logging import Logger
from math import inf
from pathlib import Path
from statistics import median

import torch
from filelock import FileLock
from pydantic import BaseModel, PositiveFloat, ValidationError

from gemmsmith.models.layers import Module
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.tuner.workload.fields import digest
from gemmsmith.tuner.workload.operand import ceil_div

Calls = Sequence[Callable[[], object]]

FEWEST_CALLS, _MOST_CALLS = 4, 16  # in a graph
_COLD_BYTES = 128 << 20  # twice any L2
_ROUNDS, _EAGER_ROUNDS = 12, 6


def copies_needed(weight_bytes: int) -> int:
    return min(_MOST_CALLS, ceil_div(_COLD_BYTES, weight_bytes))


def twin(layer: Module, parameters: Mapping[str, Tensor]) -> Module:
    """The layer with some other parameters. It shares all else."""
    other = copy.copy(layer)
    other._parameters = layer._parameters | dict(parameters)
    return other


def cloned(layer: Module) -> Module:
    """A twin with a copy of each parameter."""
    return twin(layer, {name: parameter.data.clone() for name, parameter in layer.named_parameters(recurse=False)})


def routing_scores(m: int, experts: int, random: torch.Generator) -> Tensor:
    """Some experts are likelier than others, as in a trained model."""
    options = {"generator": random, "device": random.device, "dtype": torch.float32}
    return torch.randn(m, experts, **options) + torch.randn(experts, **options) / 2


def speedup(theirs: Calls, ours: Calls, device: torch.device) -> float:
    """Their time over ours."""
    with torch.cuda.device(device):
        between = torch.zeros(512, dtype=torch.float32, device=device)
        return _speedup([_graph(calls, between.zero_).replay for calls in (theirs, ours)], _ROUNDS, device)


def eager_speedup(theirs: Callable[[], object], ours: Callable[[], object], device: torch.device) -> float:
    """For a rival that may wait for the GPU, which no graph can capture. Any wait for the host is in a side's time.

    It is infinite if only the rival runs out of memory.
    """
    with torch.cuda.device(device):
        ours()
        try:
            theirs()
        except torch.OutOfMemoryError:
            return inf
        return _speedup([theirs, ours], _EAGER_ROUNDS, device)


def _graph(calls: Calls, between: Callable[[], object]) -> torch.cuda.CUDAGraph:
    def run() -> None:
        for call in calls:
            between()
            call()

    run()  # which compiles and allocates what a capture cannot
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(torch.cuda.current_device())
    # `graph` alone would leave the caller on that stream if the capture failed to begin or to end.
    with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
        run()
    return graph


@cache
def _capture_stream(gpu: int) -> torch.cuda.Stream:
    """PyTorch's default is one stream for every GPU. Each further stream costs a workspace of cuBLAS."""
    return torch.cuda.Stream(gpu)


def _speedup(sides: Calls, rounds: int, device: torch.device) -> float:
    evict = torch.zeros(_COLD_BYTES // 4, dtype=torch.float32, device=device).sum
    events: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in sides]
    for turn in range(rounds):
        for side, pairs in list(zip(sides, events, strict=True))[:: 1 if turn % 2 else -1]:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            evict()
            start.record()
            side()
            end.record()
            pairs.append((start, end))
    torch.cuda.synchronize()
    theirs, ours = (median(start.elapsed_time(end) for start, end in pairs) for pairs in events)
    return float(theirs / ours)


class _Races(BaseModel):
    of: dict[str, str]
    speedups: dict[int, PositiveFloat] = {}


def recorded_speedups(
    folder: Path,
    of: dict[str, str],
    sizes: Collection[int],
    race: Callable[[Iterable[int]], dict[int, float]],
    log: Logger,
) -> dict[int, float]:
    """Races only what the folder lacks. Of the ranks that have equal shards, one races and the others wait."""
    file = folder / f"{digest(of)[:24]}.json"
    if not (known := _read(file)).keys() >= set(sizes):
        with ExitStack() as stack:
            is_writable, known = _lock(file, stack, log), _read(file)
            if missing := sorted(set(sizes) - known.keys()):
                known |= race(missing)
                if is_writable:
                    timed = {m: found for m, found in known.items() if found < inf}  # the rest may fit another time
                    file.write_text(_Races(of=of, speedups=timed).model_dump_json(indent=1))
    return {m: known[m] for m in sizes}


def _lock(file: Path, stack: ExitStack, log: Logger) -> bool:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        stack.enter_context(FileLock(file.with_suffix(".lock")))
    except OSError as error:
        _warn_once(log, file.parent, error.strerror)
        return False
    return True


@cache
def _warn_once(log: Logger, folder: Path, cause: str) -> None:
    log.warning("gemmsmith cannot keep its races in %s (%s), so each start repeats them", folder, cause)


def _read(file: Path) -> dict[int, float]:
    """A file that is missing, damaged or half written holds no races."""
    try:
        return _Races.model_validate_json(file.read_bytes()).speedups
    except (OSError, ValidationError):
        return {}

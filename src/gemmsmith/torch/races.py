"""Times our kernels against another library's, as a model would meet them, and keeps the results in files.

Each side is a CUDA graph of several calls, with a small kernel between them in the place of a norm. The calls use
copies of the weights, so that none finds its weights in L2. The sides take turns, in both orders.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from logging import Logger
from pathlib import Path
from statistics import median

import torch
from filelock import FileLock
from pydantic import BaseModel, PositiveFloat, ValidationError

from gemmsmith.tuner.workload.fields import digest
from gemmsmith.tuner.workload.operand import ceil_div

Calls = Sequence[Callable[[], object]]

FEWEST_CALLS, _MOST_CALLS = 4, 16  # in a graph
_COLD_BYTES = 128 << 20  # twice any L2
_ROUNDS = 12


def copies_needed(weight_bytes: int) -> int:
    return min(_MOST_CALLS, ceil_div(_COLD_BYTES, weight_bytes))


def speedup(theirs: Calls, ours: Calls, device: torch.device) -> float:
    """Their time over ours."""
    evicting, between = (torch.zeros(size, dtype=torch.float32, device=device) for size in (_COLD_BYTES // 4, 512))
    their_time, our_time = _times([_graph(calls, between.zero_) for calls in (theirs, ours)], evicting.sum)
    return their_time / our_time


def _graph(calls: Calls, between: Callable[[], object]) -> torch.cuda.CUDAGraph:
    def run() -> None:
        for call in calls:
            between()
            call()

    run()  # which compiles and allocates what a capture cannot
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="relaxed"):
        run()
    return graph


def _times(graphs: Sequence[torch.cuda.CUDAGraph], evict: Callable[[], object]) -> list[float]:
    events: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in graphs]
    for turn in range(_ROUNDS):
        for graph, pairs in list(zip(graphs, events, strict=True))[:: 1 if turn % 2 else -1]:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            evict()
            start.record()
            graph.replay()
            end.record()
            pairs.append((start, end))
    torch.cuda.synchronize()
    return [median(start.elapsed_time(end) for start, end in pairs) for pairs in events]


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
                    file.write_text(_Races(of=of, speedups=known).model_dump_json(indent=1))
    return {m: known[m] for m in sizes}


def _lock(file: Path, stack: ExitStack, log: Logger) -> bool:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        stack.enter_context(FileLock(file.with_suffix(".lock")))
    except OSError as error:
        log.warning(
            "gemmsmith cannot keep its races in %s (%s), so each start repeats them", file.parent, error.strerror
        )
        return False
    return True


def _read(file: Path) -> dict[int, float]:
    """A file that is missing, damaged or half written holds no races."""
    try:
        return _Races.model_validate_json(file.read_bytes()).speedups
    except (OSError, ValidationError):
        return {}

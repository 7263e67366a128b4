"""How everything is timed: graphs of launches on cold operands, taking turns in shuffled order."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil
from operator import truediv
from statistics import median
from typing import Any, NamedTuple

import cupy

from gemmsmith.tuner.measure.harness import Buffer, Harness
from gemmsmith.tuner.measure.input_cache import InputCache
from gemmsmith.tuner.measure.inputs import INDICES, Inputs, further_outputs
from gemmsmith.tuner.measure.pace import perfect_us
from gemmsmith.tuner.measure.projections import slices_of
from gemmsmith.tuner.measure.trial import Spacing
from gemmsmith.tuner.runtime.launcher import Launcher
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.operand import ceil_div, round_up
from gemmsmith.tuner.workload.roofline import least_bytes
from gemmsmith.tuner.workload.routing import group_sizes, timed

ROTATION_BYTES = 160 << 20
MOST_LAUNCHES = 256
RACE_US = 1000  # of a graph at the least, were the GPU perfect, so that its start and end count for little
SEARCH_US = 300
HEAD_START = 4  # evictions that keep the GPU busy while the first turn is queued, or its time would include the host's

Arguments = dict[str, Any]  # a launcher's, and with groups the `sizes` that only a baseline may know


def launch_counts(workload: Workload) -> tuple[int, int]:
    """Launches in one graph, each on operands of its own: for the search, and for a race."""
    size, ideal_us = least_bytes(workload), perfect_us(workload)
    if workload.groups > 1:  # launches share their weights, and take the routings in turn
        return 2 * min(8, ceil_div(SEARCH_US, 2 * ceil(ideal_us))), 2 * min(16, ceil_div(RACE_US, ceil(ideal_us)))
    fewest = 1 if size > 2 << 30 or ideal_us > RACE_US else 2
    race = min(
        MOST_LAUNCHES, max(fewest, ceil_div(ROTATION_BYTES, size), min(int(RACE_US / ideal_us), (1 << 30) // size))
    )
    return min(race, 32, max(fewest, int(SEARCH_US / ideal_us))), race


class Rotation:
    """Copies of random operands, so that no launch in a graph finds its own in L2. Each has a routing of its own."""

    def __init__(
        self,
        harness: Harness,
        workload: Workload,
        count: int,
        packer: Launcher | None = None,
        cache: InputCache | None = None,
    ) -> None:
        make_inputs = cache.inputs if cache else partial(Inputs, harness)
        inputs, d = make_inputs(workload, "random", skewed=False), workload.operand("d")
        originals = inputs.arguments(packer) if packer else dict(inputs.buffers)
        self.workload = workload
        outputs = {"d": inputs.allocate(d.total_bytes, d.promised_bytes)} | further_outputs(inputs)
        self.sets: list[Arguments] = [
            {"alpha": 1.0, "beta": float(workload.add_c)} | inputs.numbers for _ in range(count)
        ]
        self._buffers = []
        for name, original in (originals | outputs).items():
            pitch = round_up(original.size + 16, 512)
            distinct = count if name in INDICES else copies_of(workload, original.size, count)
            self._buffers.append(copies := Buffer(harness, distinct * pitch, original.address % 16))
            for index in range(distinct):
                harness.copy(copies.address + index * pitch, original.address, original.size * (name not in outputs))
            for index, arguments in enumerate(self.sets):
                arguments[name] = copies.address + index % distinct * pitch
                if name in INDICES:
                    arguments["sizes"] = group_sizes(workload, indices := timed(workload, index))
                    harness.upload(arguments[name], indices.astype("int32"))
        for arguments in self.sets:  # in the memory of the whole, which a baseline multiplies in one call
            arguments |= {name: arguments[part.whole] + part.offset for name, part in slices_of(workload).items()}


def copies_of(workload: Workload, size: int, count: int) -> int:
    """How many of an operand a rotation has. Experts' weights are too large for each launch to have its own."""
    if workload.groups == 1:
        return count
    return min(count, 1 if size > 8 << 30 else max(2, ceil_div(ROTATION_BYTES, max(1, size))))


@dataclass
class Replay:
    launch: Callable[[], object]
    count: int
    keeps: object = None  # alive, for as long as the graph may run


def capture(
    harness: Harness,
    call: Callable[[Arguments], None],
    sets: Sequence[Arguments],
    *,
    spacing: Spacing = "never",
    keeps: object = None,
) -> Replay:
    """The small kernels of `spacing` count in the time."""
    with harness.capturing() as graphs:
        for index, arguments in enumerate(sets):
            if spacing == "always" or (spacing == "alternately" and index % 2):
                harness.small_kernel()
            call(arguments)
    graphs[0].upload(harness.cupy_stream)
    return Replay(lambda: graphs[0].launch(harness.cupy_stream), len(sets), keeps)


def race(harness: Harness, replays: Mapping[Any, Replay], rounds: int, *, levelled: bool = False) -> dict[Any, float]:
    """The median microseconds of one call. Clocks drift under load, so any fixed order would favour someone.

    `levelled` first scales each round to the typical one, so that few rounds can choose among many rivals although
    the clock steps between them. It is for choosing only: reported figures are plain medians.
    """
    return _medians(_samples(harness, replays, rounds), levelled=levelled)


class Stage(NamedTuple):
    """Some rounds of an elimination, and who goes on after them."""

    rounds: int
    within: float  # times the fastest
    most: int


def fastest(harness: Harness, replays: Mapping[int, Replay], stages: Sequence[Stage]) -> int:
    """By successive halving: each stage judges those that are left by all of their rounds so far."""
    left: dict[int, list[float]] = {key: [] for key in replays}
    for rounds, within, most in stages:
        if len(left) == 1:
            break
        for _ in range(HEAD_START):
            harness.evict_l2()
        for key, samples in _samples(harness, {key: replays[key] for key in left}, rounds).items():
            left[key] += samples
        times = _medians(left, levelled=True)
        ranked = sorted(times, key=times.__getitem__)[:most]
        left = {key: left[key] for key in ranked if times[key] <= within * times[ranked[0]]}
    return next(iter(left))


def _samples(harness: Harness, replays: Mapping[Any, Replay], rounds: int) -> dict[Any, list[float]]:
    """The microseconds of one call, in each round."""
    stream, order, turns = harness.cupy_stream, list(replays), []
    for _ in range(rounds):
        random.shuffle(order)
        for key in order:
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            harness.evict_l2()  # a rival that marks its reads to leave first would otherwise inherit another's lines
            start.record(stream)
            replays[key].launch()
            end.record(stream)
            turns.append((key, start, end))
    harness.synchronise()
    times: dict[Any, list[float]] = {key: [] for key in replays}
    for key, start, end in turns:
        times[key].append(1000 * cupy.cuda.get_elapsed_time(start, end) / replays[key].count)
    return times


def _medians(times: Mapping[Any, list[float]], *, levelled: bool) -> dict[Any, float]:
    levels = [median(one_round) if levelled else 1.0 for one_round in zip(*times.values(), strict=True)]
    return {key: median(map(truediv, rounds_of_key, levels)) * median(levels) for key, rounds_of_key in times.items()}

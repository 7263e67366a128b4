"""Replays recorded timings to compare the search with the cost model alone, random search and TPE. Needs no GPU.

python benchmarks/replay_search.py [TRIALS [SEEDS]]
python benchmarks/replay_search.py converged        # what stopping early costs an M of a range
"""

import csv
import random
import sys
from collections import deque
from dataclasses import asdict, fields
from functools import cache
from itertools import islice
from math import exp
from statistics import mean, median

import optuna
from pydantic import TypeAdapter
from record_search import FOLDER, WORKLOADS

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.codegen.target import Target
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.search.batches import BATCH_SIZE
from gemmsmith.tuner.search.compile_cache import initial_candidates
from gemmsmith.tuner.search.study import Study
from gemmsmith.tuner.search.surrogate import nearest
from gemmsmith.tuner.search.task import DEFAULT_TRIALS, FEWEST_TRIALS, TRIALS_BESIDE_ANOTHER, has_converged
from gemmsmith.tuner.space.cost import estimate_us
from gemmsmith.tuner.space.legal import Space
from gemmsmith.tuner.workload.fields import Workload

ARCH = ARCHS["sm_90"]
NAMES = [name for name in WORKLOADS if (FOLDER / f"{name}.csv").exists()]
BATCHES_AHEAD = 3  # that are compiling, and so not yet known, as on 16 cores
MISJUDGED = ("family", "block_m", "block_n", "block_k", "swap", "cluster_m", "cluster_n", "split_k", "slices_k")
ERROR = 0.25  # in log time, for each value of each of those


class Recorded(Space):
    """Has only what was timed."""

    def add(self, schedule):
        return schedule in self


@cache
def recorded(name):
    """The time of each schedule, and the cost model's."""
    workload, parse = Workload.parse(WORKLOADS[name]), TypeAdapter(Schedule).validate_python
    with (FOLDER / f"{name}.csv").open() as file:
        times = {parse(row): float(row["time_us"]) for row in csv.DictReader(file) if row["time_us"]}
    return times, {schedule: estimate_us(Plan(workload, ARCH, schedule), ARCH.multiprocessors) for schedule in times}


def space_of(name, seed, error):
    """A wrong model has a prejudice for or against each choice, as one made for another GPU would."""
    space = Recorded(Workload.parse(WORKLOADS[name]), Target.typical(ARCH), set())

    @cache
    def prejudice(*choice):
        return random.Random(f"{seed}{choice}").gauss(0, error)

    for schedule, estimate in recorded(name)[1].items():
        space[schedule] = estimate * exp(sum(prejudice(field, getattr(schedule, field)) for field in MISJUDGED))
    space.sort()
    return space


def gemmsmith(space, times, seed):
    study = Study({1: space}, {schedule.intrinsic for schedule in space}, seed=seed)
    initial, compiling = initial_candidates(space), deque()
    while True:
        if len(compiling) == BATCHES_AHEAD * BATCH_SIZE:
            for done in [compiling.popleft() for _ in range(BATCH_SIZE)]:
                study.tell(1, done, times[done])
        compiling.append(study.ask(1, initial.pop(0) if initial else None))
        yield compiling[-1]


def model_alone(space, times, seed):
    return iter(space)


def random_search(space, times, seed):
    return random.Random(seed).sample(list(times), len(times))


def plain_tpe(space, times, seed):
    """At its best: it sees each result at once, and each proposal moves to the nearest untried legal schedule."""
    untried = random_search(space, times, seed)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    values = {field.name: sorted({getattr(schedule, field.name) for schedule in times}) for field in fields(Schedule)}
    choices = {name: optuna.distributions.CategoricalDistribution(choices) for name, choices in values.items()}
    while True:
        wish = study.ask(choices)
        study.tell(wish, state=optuna.trial.TrialState.FAIL)
        untried.remove(schedule := nearest(Schedule(**wish.params), untried))
        study.add_trial(optuna.create_trial(params=asdict(schedule), distributions=choices, value=times[schedule]))
        yield schedule


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def cell(gaps):
    return f"{median(gaps):.2%} ({mean(gaps):.2%})"


def compare_stopping(seeds=20):
    print(f"Distance from the best schedule: median (mean) of {seeds} seeds")
    row("workload", f"{FEWEST_TRIALS} trials", f"{TRIALS_BESIDE_ANOTHER} trials", "until converged", "its mean trials")
    for name in NAMES:
        times = recorded(name)[0]
        searches = (gemmsmith(space_of(name, seed, 0), times, seed) for seed in range(seeds))
        long = [[times[schedule] for schedule in islice(search, TRIALS_BESIDE_ANOTHER)] for search in searches]
        short = [run[:FEWEST_TRIALS] for run in long]
        stopped = [start if has_converged(start) else run for start, run in zip(short, long, strict=True)]
        gaps = ([min(run) / min(times.values()) - 1 for run in runs] for runs in (short, long, stopped))
        row(name, *map(cell, gaps), mean(map(len, stopped)))


def main(trials=DEFAULT_TRIALS, seeds=20):
    columns = [(method, error) for error in (0, ERROR) for method in (gemmsmith, model_alone)]
    pooled = {column: [] for column in (*columns, (random_search, 0), (plain_tpe, 0))}

    print(f"Distance from the best schedule after {trials} trials: median (mean) of {seeds} seeds")
    row("workload", "schedules", *(method.__name__ + ", wrong model" * bool(error) for method, error in pooled))
    for name in NAMES:
        times = recorded(name)[0]
        for (method, error), gaps in pooled.items():
            runs = (islice(method(space_of(name, seed, error), times, seed), trials) for seed in range(seeds))
            gaps += [min(map(times.get, run)) / min(times.values()) - 1 for run in runs]
        row(name, len(times), *(cell(gaps[-seeds:]) for gaps in pooled.values()))
    row("all", "", *map(cell, pooled.values()))


if __name__ == "__main__":
    if sys.argv[1:] == ["converged"]:
        compare_stopping()
    else:
        main(*map(int, sys.argv[1:]))

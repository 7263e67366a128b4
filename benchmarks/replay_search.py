"""Replays recorded timings to compare the search with random search and plain TPE. Needs no GPU.

python benchmarks/replay_search.py [TRIALS]
"""

import csv
import random
import sys
from collections import deque
from dataclasses import asdict
from statistics import mean, median

import numpy as np
import optuna
from pydantic import TypeAdapter
from record_search import FOLDER, WORKLOADS

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.search.sampler import Search, distributions
from gemmsmith.tuner.search.surrogate import Surrogate
from gemmsmith.tuner.search.tuning import DEFAULT_TRIALS
from gemmsmith.tuner.space.cost import estimate_us
from gemmsmith.tuner.workload.fields import Workload

SEEDS = 20
AHEAD = 16  # proposals that are compiling, and so not yet known, as on 16 cores


def recorded(name):
    """The space, and the time of each schedule in it."""
    workload, arch, parse = Workload.parse(WORKLOADS[name]), ARCHS["sm_90"], TypeAdapter(Schedule).validate_python
    with (FOLDER / f"{name}.csv").open() as file:
        times = {parse(row): float(row["time_us"]) for row in csv.DictReader(file) if row["time_us"]}
    estimates = {each: estimate_us(Plan(workload, arch, each), arch.multiprocessors) for each in times}
    return dict(sorted(estimates.items(), key=lambda entry: entry[1])), times


def ours(space, times, trials, seed):
    search, compiling = Search(space, seed=seed), deque()
    for _ in range(trials):
        if len(compiling) > AHEAD:
            done = compiling.popleft()
            search.tell(done, times[done])
        compiling.append(search.ask())
        yield compiling[-1]


def random_search(space, times, trials, seed):
    return random.Random(seed).sample(list(space), trials)


def plain_tpe(space, times, trials, seed):
    """At its best: it sees each result at once, and each proposal moves to the nearest untried legal schedule."""
    schedules = random.Random(seed).sample(list(space), len(space))
    study, choices = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed)), distributions(space)
    distances, untried = Surrogate(dict.fromkeys(schedules, 1.0)).distances, np.ones(len(space), bool)
    for _ in range(trials):
        wish = study.ask(choices)
        study.tell(wish, state=optuna.trial.TrialState.FAIL)
        index = np.where(untried, distances(Schedule(**wish.params)), np.inf).argmin()
        untried[index], schedule = False, schedules[index]
        study.add_trial(optuna.create_trial(params=asdict(schedule), distributions=choices, value=times[schedule]))
        yield schedule


def main(trials):
    print(f"Distance from the best schedule after {trials} trials: median (mean) of {SEEDS} seeds")
    print(f"{'workload':12} {'schedules':>9} {'gemmsmith':>16} {'random':>16} {'plain TPE':>16}")
    pooled = {method: [] for method in (ours, random_search, plain_tpe)}

    def cell(gaps):
        return f"{f'{median(gaps):.2%} ({mean(gaps):.2%})':>16}"

    for name in WORKLOADS:
        space, times = recorded(name)
        for method, gaps in pooled.items():
            runs = (method(space, times, min(trials, len(space)), seed) for seed in range(SEEDS))
            gaps += [min(map(times.get, run)) / min(times.values()) - 1 for run in runs]
        print(f"{name:12} {len(space):9}", *(cell(gaps[-SEEDS:]) for gaps in pooled.values()), flush=True)
    print(f"{'all':12} {'':9}", *map(cell, pooled.values()))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else DEFAULT_TRIALS)

"""The search and its child process, with a stand-in for the GPU."""

from dataclasses import replace
from functools import partial

import pytest
from cases import parse
from stand_in import StandInRig, stand_in_gpu

from gemmsmith import GemmsmithError
from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.codegen.build import build
from gemmsmith.tuner.codegen.target import Target
from gemmsmith.tuner.errors import Cancelled
from gemmsmith.tuner.measure.trial import Trial
from gemmsmith.tuner.search.sampler import Search
from gemmsmith.tuner.search.tuning import Budget, Task, Tuner
from gemmsmith.tuner.space.legal import build_space

WORKLOAD = parse("16x512x512")[0]
SPACE = build_space(WORKLOAD, Target.typical(ARCHS["sm_90"]))
SEEDS = list(SPACE)[:5]  # which a search tries first, in this order


def tune(rig=None, trials=5, **task):
    seen = []
    with Tuner(stand_in_gpu(), partial(StandInRig, **rig or {}), time_limit_s=3) as tuner:
        result = tuner.tune(Task(WORKLOAD, budget=Budget(trials), seeds=SEEDS, on_trial=seen.append, **task))
    return result, {trial.schedule: trial for trial in seen}


def test_each_bad_candidate_costs_one_trial():
    bad = {"wrong": SEEDS[:1], "crashes": SEEDS[1:2], "hangs": SEEDS[2:3], "wrong_at_odd_m": SEEDS[3:4]}
    result, trials = tune(bad)
    assert [trials[each].outcome for each in SEEDS] == ["wrong", "crashed", "timeout", "wrong", "ok"]
    assert [trials[each].time_us is None for each in SEEDS] == [True] * 4 + [False]
    assert (result.kernel.manifest.schedule, result.kernel.manifest.status) == (SEEDS[4], "verified")


def test_the_next_candidates_get_their_turn_when_every_finalist_fails_certification():
    history = [Trial(n, each, "ok", 1 + n) for n, each in enumerate(SEEDS)]  # so far apart that three are finalists
    result, trials = tune({"wrong_at_odd_m": SEEDS[:4]}, history=history)
    assert result.kernel.manifest.schedule == SEEDS[4]
    assert {each: trial.outcome for each, trial in trials.items()} == dict.fromkeys(SEEDS[:4], "wrong")


def test_with_no_right_candidate_there_is_no_kernel():
    with pytest.raises(GemmsmithError, match=r"none of 2 candidates could be verified.*wrong on purpose"):
        tune({"wrong": SEEDS}, trials=2)


def test_earlier_trials_are_kept_and_not_repeated():
    _, first = tune(trials=2)
    result, second = tune(history=list(first.values()))
    assert sorted(trial.number for trial in second.values()) == [2, 3, 4]
    assert not first.keys() & second.keys()
    assert result.kernel.manifest.measurement.trials == 5


def test_trials_of_an_older_space_do_not_use_up_the_budget():
    result, trials = tune(trials=1, history=[Trial(0, replace(SEEDS[0], band=999), "ok", 0.001)])
    assert [trial.number for trial in trials.values()] == [1]
    assert result.kernel.manifest.schedule == SEEDS[0]


def test_a_holder_yields_only_to_a_faster_kernel():
    best, worst = (build(WORKLOAD, ARCHS["sm_90"], list(SPACE)[index]) for index in (0, -1))
    assert tune(trials=1, holder=worst)[0].displaces
    assert not tune(trials=2, holder=best, banned=SEEDS[:1])[0].displaces


def test_cancelling_stops_a_candidate_that_is_running():
    answers = iter([False] * 3)
    with pytest.raises(Cancelled):
        tune({"hangs": SEEDS}, cancelled=lambda: next(answers, True))


def test_the_search_proposes_every_schedule_once_and_then_stops():
    space = dict(list(SPACE.items())[:40])
    search, proposed = Search(space), []
    while schedule := search.ask():
        proposed.append(schedule)
        search.tell(schedule, None if len(proposed) % 7 == 0 else space[schedule])
    assert sorted(proposed, key=repr) == sorted(space, key=repr)


def test_a_seed_from_another_workload_moves_to_the_nearest_legal_schedule():
    wanted = next(each for each in list(SPACE)[20:] if each.intrinsic.startswith("wgmma"))
    search = Search(SPACE, [replace(wanted, d_offset_factor=1)])
    assert [search.ask(), search.ask()] == [SEEDS[0], wanted]


def test_the_search_finds_what_the_model_misses():
    space = build_space(parse("16x4096x4096")[0], Target.typical(ARCHS["sm_90"]))
    times = {each: estimate * (0.7 if each.split_k == 4 else 1) for each, estimate in space.items()}
    search, best = Search(space), float("inf")
    for _ in range(40):
        search.tell(schedule := search.ask(), times[schedule])
        best = min(best, times[schedule])
    assert min(times[each] for each in list(space)[:5]) > 1.2 * best
    assert best < 1.03 * min(times.values())

"""The search and its child process, with a stand-in for the GPU."""

from copy import copy
from dataclasses import replace
from functools import partial

import pytest
from cases import parse
from stand_in import StandInRunner, stand_in_gpu

from gemmsmith import GemmsmithError
from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.codegen.build import build
from gemmsmith.tuner.codegen.target import Target
from gemmsmith.tuner.errors import Cancelled
from gemmsmith.tuner.measure.trial import Trial
from gemmsmith.tuner.search.compile_cache import initial_candidates
from gemmsmith.tuner.search.study import Study
from gemmsmith.tuner.search.task import Budget, Task
from gemmsmith.tuner.search.tuning import Tuner
from gemmsmith.tuner.space.legal import build_space

WORKLOAD = parse("16x512x512")[0]
TARGET = Target.typical(ARCHS["sm_90"])
SPACE = build_space(WORKLOAD, TARGET)
SEEDS = initial_candidates(SPACE)[:5]  # which a search tries first, in this order


def tuner_with(runner=None):
    return Tuner(stand_in_gpu(), partial(StandInRunner, **runner or {}), time_limit_s=1.5)


def tune(runner=None, trials=5, previous_best=None, cancelled=lambda: False, **task):
    seen = []
    with tuner_with(runner) as tuner:
        result = tuner.tune(
            Task(WORKLOAD, budget=Budget(trials), on_trials=seen.extend, **task), previous_best, cancelled
        )
    return result, {trial.schedule: trial for trial in seen}


def study_of(spaces):
    return Study(spaces, {schedule.intrinsic for space in spaces.values() for schedule in space})


def test_each_bad_candidate_costs_one_trial():
    bad = {"wrong": SEEDS[:1], "crashes": SEEDS[1:2], "hangs": SEEDS[2:3], "wrong_at_odd_m": SEEDS[3:4]}
    result, trials = tune(bad)
    assert [trials[seed].outcome for seed in SEEDS] == ["wrong", "crashed", "timeout", "wrong", "ok"]
    assert [trials[seed].time_us is None for seed in SEEDS] == [True] * 4 + [False]
    assert (result.kernel.manifest.schedule, result.kernel.manifest.status) == (SEEDS[4], "verified")


def test_the_next_candidates_get_their_turn_when_every_finalist_fails_certification():
    history = [Trial(n, schedule, "ok", 1 + n) for n, schedule in enumerate(SEEDS)]  # only three become finalists
    result, trials = tune({"wrong_at_odd_m": SEEDS[:4]}, history=history)
    assert result.kernel.manifest.schedule == SEEDS[4]
    assert {schedule: trial.outcome for schedule, trial in trials.items()} == dict.fromkeys(SEEDS[:4], "wrong")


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
    result, trials = tune(trials=1, history=[Trial(0, replace(SEEDS[0], stages=99), "ok", 0.001)])
    assert [trial.number for trial in trials.values()] == [1]
    assert result.kernel.manifest.schedule == SEEDS[0]


def test_the_best_kernel_yields_only_to_a_faster_kernel():
    best, worst = (build(WORKLOAD, ARCHS["sm_90"], list(SPACE)[index]) for index in (0, -1))
    assert tune(trials=1, previous_best=worst)[0].is_better
    assert not tune(trials=2, previous_best=best, banned=SEEDS[:1])[0].is_better


def test_cancelling_stops_a_candidate_that_is_running():
    answers = iter([False] * 3)
    with pytest.raises(Cancelled):
        tune({"hangs": SEEDS}, cancelled=lambda: next(answers, True))


def test_one_search_serves_every_m_and_tries_the_best_of_each_at_its_neighbours():
    tasks = [Task(WORKLOAD.replace(m=m), budget=Budget(6)) for m in (8, 16, 32)]
    with tuner_with() as tuner, tuner.working():
        found = tuner.search(tasks)
    assert [(searched.task.workload.m, len(searched.trials)) for searched in found] == [(8, 6), (16, 6), (32, 6)]
    assert len({trial.schedule for searched in found for trial in searched.trials}) < 18


def test_a_schedule_that_is_wrong_at_one_m_is_not_tried_at_another():
    study = study_of({16: copy(SPACE), 15: copy(SPACE)})
    study.tell(16, study.ask(16, SEEDS[0]), None)
    assert not study.is_open(15, SEEDS[0])
    assert SEEDS[0] not in [study.ask(15) for _ in range(10)]


def test_a_lone_m_gets_more_trials_than_one_with_neighbours():
    assert [Budget().at(m, (8, 16, 512)).trial_limit for m in (8, 16, 512)] == [30, 30, 80]
    assert Budget(trials=5).trials_in_all((8, 16, 512)) == 15
    assert Budget(seconds=5).trials_in_all((8, 16, 512)) is None


def test_the_search_proposes_every_legal_schedule_once_and_then_stops():
    space = build_space(parse("8x32x64 dtype=s8")[0], TARGET, ["*dp4a*"])
    study, proposed = study_of({8: copy(space)}), []
    while schedule := study.ask(8):
        proposed.append(schedule)
        study.tell(8, schedule, None if len(proposed) % 7 == 0 else 1 + len(proposed) % 5)
    space.open_all()
    assert sorted(proposed, key=repr) == sorted(space, key=repr)


def test_a_seed_from_another_workload_moves_to_the_nearest_legal_schedule():
    wanted = next(schedule for schedule in list(SPACE)[20:] if schedule.intrinsic.startswith("wgmma"))
    assert list(tune(trials=2, seeds=[replace(wanted, d_offset_factor=1)])[1]) == [SEEDS[0], wanted]


def test_the_search_finds_what_the_model_misses():
    space = build_space(parse("16x4096x4096")[0], TARGET)
    study, times = study_of({16: space}), []

    def time_us(schedule):
        return space[schedule] * (0.7 if schedule.split_k == 4 else 1)

    by_the_model = min(map(time_us, list(space)[:5]))
    for _ in range(40):
        times.append(time_us(schedule := study.ask(16)))
        study.tell(16, schedule, times[-1])
    assert by_the_model > 1.2 * min(times)
    assert min(times) < 1.03 * min(map(time_us, space))

"""The figures behind the pictures."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.intrins.catalogue import CATALOGUE
from gemmsmith.service.dashboard.anatomy import Anatomy
from gemmsmith.service.dashboard.intrinsics import LaneMap
from gemmsmith.service.dashboard.trials import TrialAnalysis, explained
from gemmsmith.service.schemas import JobTrial
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.manifest.format import Resources
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.workload.fields import Workload

WGMMA = Schedule("wgmma_m64n16k16_f16_f16_f32", 16, 128, 64, 16, 64, 4, 8, 8, 8, swap=True, split_k=2, store="direct")


def test_importance_finds_the_choice_that_sets_the_time():
    trials = [
        JobTrial(m=1, number=0, schedule=replace(WGMMA, stages=stages, band=band), outcome="ok", **figures)
        for stages in (2, 4)
        for band in (1, 2, 4)
        for figures in [{"time_us": 80 / stages + band / 100, "detail": "", "elapsed_s": 0}]
    ]
    stages, band = TrialAnalysis(trials).choices()
    assert (stages.name, stages.chosen, stages.alternative, stages.alternative_us) == ("stages", 4, 2, 40.01)
    assert stages.importance > 0.99
    assert (band.name, band.importance) == ("band", 0)
    _, band = TrialAnalysis(trials, winner=replace(WGMMA, band=2)).choices()
    assert (band.chosen, band.alternative) == (2, 1)


def test_importance_is_not_earned_by_having_many_values():
    assert explained([[1.0], [2.0], [9.0]]) == explained([[3.0, 3.0], [3.0]]) == 0
    assert explained([[1.0, 3.0], [5.0, 7.0]]) == pytest.approx(0.7)


def test_a_swapped_schedule_is_drawn_in_the_rows_and_columns_of_d():
    workload = Workload.parse({"m": 9, "n": 1000, "k": 512})
    shared = Plan(workload, ARCHS["sm_90"], WGMMA).main.shared_bytes
    resources = Resources(registers=40, spilled_bytes=0, shared_bytes=shared, threads=288)
    anatomy = Anatomy(SimpleNamespace(workload=workload, arch="sm_90", schedule=WGMMA, resources=resources))
    assert [(level.counts, level.part) for level in anatomy.levels()] == [
        ((1, 8), (16, 128)),
        ((1, 2), (16, 64)),
        ((1, 1), (16, 64)),
    ]
    a, b, _ = anatomy.shared_memory().shares
    assert (a.amount, b.amount, anatomy.shared_memory().total) == (4 * 16 * 64 * 2, 4 * 128 * 64 * 2, shared)
    assert [share.amount for share in anatomy.registers().shares] == [16 * 64 // 128, 32]
    assert "K is split over 2 blocks" in " ".join(anatomy.sentences())


def test_a_lane_map_agrees_with_the_ptx_manual():
    cells = LaneMap.of(CATALOGUE["mma_m16n8k16_f16_f16_f32"].lanes["a"]).cells
    assert [cells[0][1], cells[1][2], cells[8][0], cells[0][8], cells[15][15]] == [
        (0, 1),
        (5, 0),
        (0, 2),
        (0, 4),
        (31, 7),
    ]

"""How the baseline is chosen among its rivals, with invented timings."""

from collections import Counter
from types import SimpleNamespace

import pytest
from cases import parse

from gemmsmith.tuner.measure import timing
from gemmsmith.tuner.measure.baseline import stages_for

SHORT, LONG = (parse(case)[0] for case in ("64x4096x4096", "8192x65536x4096"))


def choose(monkeypatch, workload, times_us, first_round=()):
    """The winner's index, and each rival's rounds. `first_round` has other times for that one."""
    rounds_of = Counter()

    def samples(harness, replays, rounds):
        times = times_us if rounds_of else first_round or times_us
        rounds_of.update(dict.fromkeys(replays, rounds))
        return {key: [times[key]] * rounds for key in replays}

    monkeypatch.setattr(timing, "_samples", samples)
    rivals = dict.fromkeys(range(len(times_us)))
    winner = timing.fastest(SimpleNamespace(evict_l2=list), rivals, stages_for(workload, len(rivals)))
    return winner, [rounds_of[key] for key in rivals]


@pytest.mark.parametrize(("workload", "rounds"), [(SHORT, [1, 3, 6, 11, 11, 6, 3]), (LONG, [1, 2, 3, 5, 5, 3, 2])])
def test_the_closer_a_rival_is_the_longer_it_is_timed(monkeypatch, workload, rounds):
    assert choose(monkeypatch, workload, [230, 115, 103, 101, 100, 102, 104]) == (4, rounds)


def test_one_slow_round_does_not_cost_the_fastest_its_win(monkeypatch):
    assert choose(monkeypatch, SHORT, [103, 102, 100, 101, 104], first_round=[103, 102, 190, 101, 104])[0] == 2


def test_timing_stops_once_one_rival_is_left(monkeypatch):
    assert choose(monkeypatch, SHORT, [210, 100]) == (1, [1, 1])
    assert choose(monkeypatch, SHORT, [100]) == (0, [0])

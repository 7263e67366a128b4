"""What follows from races, and the files that keep them. This needs no vLLM."""

import pytest

from gemmsmith.vllm.verdicts import Verdict, sizes_to_race


def test_an_m_is_taken_if_it_won_or_lies_between_two_wins():
    verdict = Verdict.by_size({2: 1.1, 4: 1.1, 6: 1.005, 8: 1.2, 10: 0.9}, captured=[10])
    assert [m for m in range(13) if verdict.takes(m)] == [2, 3, 4, 8]
    assert str(verdict) == "M = 2..4, 8"
    assert not Verdict.by_size({1: 1.0}, captured=[1])


def test_a_draw_is_taken_only_outside_cuda_graphs():
    assert str(Verdict.by_size({8: 1.005, 16: 1.005, 32: 1.0, 64: 0.995}, captured=[8])) == "M = 16..32"


@pytest.mark.parametrize(
    ("speedups", "taken"),
    [
        ({1: 1.5, 64: 0.9, 2048: 1.0}, True),
        ({1: 2.0, 64: 2.0, 2048: 0.95}, False),
        ({1: 0.95, 1024: 1.5, 2048: 1.5}, False),
        ({1: 1.0, 2048: 1.0}, False),
    ],
)
def test_one_choice_for_all_must_win_and_lose_neither_decode_nor_prefill(speedups, taken):
    verdict = Verdict.for_all(speedups)
    assert bool(verdict) == verdict.takes(100_000) == taken


def test_races_cover_what_vllm_captures_and_reach_its_largest_batch():
    assert sizes_to_race([2, 16, 64, 512], 16) == [1, 2, 16]
    assert sizes_to_race([16, 64], 200) == [1, 16, 64, 81, 96, 113, 128, 161, 192, 197, 200]

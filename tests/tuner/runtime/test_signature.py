"""The signature that a call at a new M is checked against."""

from cases import CASES, parse
from hypothesis import given
from hypothesis import strategies as st
from strategies import workloads

from gemmsmith.tuner.runtime.signature import Signatures, call_signature
from gemmsmith.tuner.workload.fields import Workload


def check(w, sizes):
    signatures = Signatures(w, {})
    assert [signatures.at(m, {}) for m in sizes] == [call_signature(w, m, {}) for m in sizes]
    return signatures


@given(workloads(), st.integers(0, 5000))
def test_the_quick_signature_is_the_full_one(w, m):
    check(w, [m])


def test_so_it_is_for_every_kind_of_workload():
    assert {check(parse(case)[0], [0, 2, 131]).only_rows_vary for case in CASES} == {False, True}


def test_an_array_whose_rows_are_not_m_is_worked_out_afresh():
    for index, only_rows_vary in (("m", True), ("m // 64", False), ("m % 64", True)):
        w = Workload.parse({"m": 1, "n": 8, "k": 8, "epilogue": f"d[m, n] = acc * x[{index}, n]"})
        assert check(w, [1, 63, 64, 65, 1000]).only_rows_vary == only_rows_vary

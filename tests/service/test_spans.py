"""Spans of M, from the sweep over M through `tune` and `lock` to the bundle, with a stand-in for the GPU."""

import json
from itertools import pairwise
from unittest.mock import ANY

import pytest
from commands import command as command
from in_process import on_sqlite, problem

from gemmsmith import GemmsmithError, load
from gemmsmith.intrins.arch import ARCHS
from gemmsmith.service.store.gc import collect
from gemmsmith.service.store.tables import TunedIntervalRow, now
from gemmsmith.tuner.bundle.verify import read_archive
from gemmsmith.tuner.codegen.target import Target
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.search.m_sweep import intervals_between
from gemmsmith.tuner.space.legal import build_space
from gemmsmith.tuner.workload.fields import Workload

WIDE = {"n": 2048, "k": 256, "dtype": "s8"}


def fillers(job):
    return {span["kernel_id"] for span in job["spans"]} - {line["kernel_id"] for line in job["dispatch"]}


def with_a_filler(api, tuner=None):
    """The kernel stored for M = 256 is far better there than those for 1 and 4096."""
    api.tune(WIDE | {"m": 256})
    return api.tune(WIDE | {"m": [1, 4096]}, tuner)


def test_cells_follow_the_ladder_and_are_cut_at_tuned_values():
    assert intervals_between(None, 16) == [(1, 8), (9, 16)]
    assert intervals_between(20, 100) == [(21, 32), (33, 64), (65, 96), (97, 100)]
    assert intervals_between(None, 2048) == [(1025, 1536), (1537, 2048)]
    assert intervals_between(None, 2048, alone=True) == [(1025, 2048)]


def test_a_cell_that_loses_at_either_end_loses_whole_but_a_tuned_m_keeps_its_win(api):
    job = api.tune(WIDE | {"m": [1, 96]}, api.tuners.of(loses_at=(17, 64, 65)))
    assert [m for m in range(1, 97) for s in job["spans"] if s["min_m"] <= m <= s["max_m"]] == list(range(1, 97))
    lost = [m for span in job["spans"] if span["speedup"] < 1 for m in range(span["min_m"], span["max_m"] + 1)]
    assert lost == list(range(17, 96))
    assert job["spans"][-1]["kernel_id"] == job["dispatch"][-1]["kernel_id"]
    assert api.submit(WIDE | {"m": [1, 96]}).json()["spans"] == job["spans"]
    assert "17.." in api.http.get(f"/jobs/{job['id']}").text

    again = api.tune(WIDE | {"m": [1, 96]}, retune=True)
    assert min(span["speedup"] for span in again["spans"]) > 1


@on_sqlite
def test_a_filler_is_verified_and_kept_but_does_not_answer_for_its_m(api):
    job = with_a_filler(api)
    (filler,) = fillers(job)
    collect(api.database, now())
    manifest = api.http.get(f"/v1/kernels/{filler}").json()
    assert (manifest["status"], manifest["measurement"]["checks"]) == ("verified", ["stand-in"])
    assert len(job["dispatch"]) == 2

    api.http.post(f"/v1/kernels/{filler}/revoke", json={"reason": "wrong"}).raise_for_status()
    assert api.submit(WIDE | {"m": [1, 4096]}).json()["spans"] == []
    api.register()
    assert fillers(api.tune(WIDE | {"m": [1, 4096]})) == set()


@on_sqlite
def test_a_job_for_the_m_of_a_filler_still_searches(api):
    (filler,) = fillers(with_a_filler(api))
    manifest = api.http.get(f"/v1/kernels/{filler}").json()
    for pins in ([], [manifest["schedule"]["intrinsic"]]):
        assert api.submit(WIDE | {"m": manifest["workload"]["m"]}, intrinsics=pins).status_code == 202


@on_sqlite
def test_a_candidate_that_fails_certification_serves_nothing(api):
    stored = api.http.get(f"/v1/kernels/{api.tune(WIDE | {'m': 256})['kernel_id']}").json()["schedule"]
    job = api.tune(WIDE | {"m": [1, 4096]}, api.tuners.of(wrong_at_odd_m=(Schedule(**stored),)))
    assert job["spans"] and not fillers(job)


@on_sqlite
@pytest.mark.parametrize("failing", [7, 8])
def test_a_schedule_that_fails_certification_at_one_m_serves_no_other(api, failing):
    favourite = next(iter(build_space(Workload.parse(WIDE | {"m": 8}), Target.typical(ARCHS["sm_90"]))))
    job = api.tune(WIDE | {"m": [7, 8]}, api.tuners.of(wrong_when_certified_at_m=((favourite, failing),)), trials=2)
    served = (api.http.get(f"/v1/kernels/{line['kernel_id']}").json() for line in job["dispatch"] + job["spans"])
    assert favourite not in [Schedule(**kernel["schedule"]) for kernel in served]


@on_sqlite
def test_kernels_stored_without_spans_are_swept_and_not_searched_again(api):
    first = api.tune(WIDE | {"m": [1, 96]})
    with api.database.transaction() as session:
        session.query(TunedIntervalRow).delete()
    api.register()
    second = api.tune(WIDE | {"m": [1, 96]})
    first["spans"][0]["speedup"] = ANY  # the stand-in's baseline follows its entrants, and M = 96's is one only now
    assert (second["dispatch"], second["spans"]) == (first["dispatch"], first["spans"])
    assert second["progress"]["trials_done"] == 0


@on_sqlite
def test_tune_names_what_loses_and_its_bundle_runs_the_kernels_of_its_spans(api, command):
    api.tune(WIDE | {"m": 256})
    line = "tune 1,4096x2048x256 --dtype s8 --name f --arch sm_90 --trials 1"
    result = command(f"{line} --out kernels", loses_at=(17, 64, 65))
    assert "f loses to cuBLASLt at M = 17.." in result.stderr and "; add M = 32" in result.stderr
    assert "worst speedup" in result.stdout

    function = load("kernels")["f"]
    assert function.spans == [
        span
        for output_line in command(f"{line} --json").stdout.splitlines()
        for span in json.loads(output_line)["spans"]
    ]
    assert len({span["kernel_id"] for span in function.spans}) == 3
    assert all(low["max_m"] + 1 == high["min_m"] for low, high in pairwise(function.spans))
    assert (function.spans[-1]["max_m"], function.dispatch[-1]["max_m"]) == (4096, 2**31 - 1)
    for span in function.spans:
        for m in (span["min_m"], span["max_m"]):
            assert next(line for line in function.dispatch if m <= line["max_m"])["manifest"]["id"] == span["kernel_id"]


@on_sqlite
def test_a_lock_pins_spans_and_fillers_which_later_races_do_not_move(api, command, tmp_path):
    def locked(values, options=""):
        result = command(f"lock {values}x2048x256 --dtype s8 --name f --arch sm_90 --trials 1 {options}")
        return json.loads((tmp_path / "gemmsmith.lock").read_text()), result.stderr

    api.tune(WIDE | {"m": 256})
    api.tune(WIDE | {"m": [1, 4096]}, api.tuners.of(loses_at=(17, 64, 65)))
    first, told = locked("1,4096")
    function = first["functions"]["f"]
    assert "; add M = 32" in told
    assert [pin["m"] for pin in function["dispatch"] if not pin.get("filler")] == [1, 4096]
    command("fetch")
    assert load("kernels")["f"].spans == function["spans"]

    api.tune(WIDE | {"m": [1, 4096]}, retune=True)
    assert locked("1,4096", "--check")[0] == locked("1,4096")[0] == first
    longer = locked("1,4096,6144")[0]["functions"]["f"]["spans"]
    assert (longer[: len(function["spans"])], longer[-1]["max_m"]) == (function["spans"], 6144)
    assert locked("1,4096")[0] == first

    filler = next(pin for pin in function["dispatch"] if pin.get("filler"))
    with pytest.raises(GemmsmithError, match="does not cover f"):
        locked(f"1,{filler['m']},4096", "--check")
    api.http.post(f"/v1/kernels/{filler['kernel_id']}/revoke", json={"reason": "wrong"}).raise_for_status()
    with pytest.raises(GemmsmithError, match="a pin is revoked"):
        command("fetch")


@on_sqlite
def test_a_bundle_has_only_the_spans_that_were_asked_for_and_that_match_its_dispatch(api):
    job = api.tune(WIDE | {"m": [1, 96]})
    kernels = [{"name": "f", "id": line["kernel_id"]} for line in job["dispatch"]]
    made = api.http.post("/v1/bundles", json={"kernels": kernels}).json()
    index = read_archive("bundle", api.http.get(made["url"]).content)["bundle.json"]
    assert list(json.loads(index)) == ["format", "prefix", "functions"]

    refusal = api.http.post("/v1/bundles", json={"kernels": [kernels[0] | {"spans": job["spans"][-1:]}]})
    assert problem(refusal, 422)["field"] == "spans"

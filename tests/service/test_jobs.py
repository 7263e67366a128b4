"""Jobs over REST, on both databases."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from in_process import H100, H200, SLOW, SMALL, on_sqlite, problem, serving

from gemmsmith.service.jobs import store
from gemmsmith.service.store.tables import JobRow, KernelRow, RequestRow, SwitchRow
from gemmsmith.service.workers import membership


class Interrupting:
    """A tuner that calls `interrupt` after the trial of a given number has been stored."""

    def __init__(self, tuner, number, interrupt):
        self.gpu, self._tuner, self._number, self._interrupt = tuner.gpu, tuner, number, interrupt

    def __getattr__(self, name):
        return getattr(self._tuner, name)

    def search(self, tasks):
        def interrupted(task):
            def on_trials(trials):
                for trial in trials:
                    task.on_trials([trial])
                    if trial.number == self._number:
                        self._interrupt()

            return replace(task, on_trials=on_trials)

        return self._tuner.search(list(map(interrupted, tasks)))


def test_a_job_is_accepted_run_and_then_answered_from_the_store(api):
    accepted = api.submit(trials=3)
    assert (accepted.status_code, accepted.json()["state"]) == (202, "queued")
    assert api.http.get(accepted.headers["Location"]).json() == accepted.json()

    job = api.run(accepted.json()["id"])
    assert job["state"] == "succeeded"
    assert job["progress"] == {"trials_done": 3, "trials_planned": 3, "workloads_done": 1, "workloads": 1}
    assert job["dispatch"] == [{"max_m": 2**31 - 1, "kernel_id": job["kernel_id"]}]

    again = api.submit(trials=50)
    assert (again.status_code, again.json()["state"], again.json()["kernel_id"]) == (200, "succeeded", job["kernel_id"])
    assert api.submit(retune=True).status_code == 202
    assert api.submit(gpu=H100).status_code == 200
    assert api.submit(gpu=H200).status_code == 202


def test_the_same_work_joins_the_open_job_however_it_is_spelt(api):
    first = api.submit().json()
    respelt = api.submit(SMALL | {"name": "other", "dtype": "INT8", "lda": 256}, arch="9.0", priority=7).json()
    assert (respelt["id"], respelt["priority"]) == (first["id"], 7)
    assert api.submit(priority=-3).json()["priority"] == 7
    assert api.submit(trials=2).json()["id"] != first["id"]


def test_100_identical_submissions_at_once_make_one_job(api):
    api.register()
    together = threading.Barrier(100)

    def submit(_):
        together.wait()
        return api.submit()

    with ThreadPoolExecutor(100) as pool:
        responses = list(pool.map(submit, range(100)))
    assert {(response.status_code, response.json()["id"]) for response in responses} == {
        (202, responses[0].json()["id"])
    }
    assert api.count(JobRow) == api.count(RequestRow) == 1


def test_cancelling_is_final_and_frees_the_request(api):
    job_id = api.submit().json()["id"]
    cancelled = api.http.delete(f"/v1/jobs/{job_id}").json()
    assert cancelled["state"] == "cancelled"
    assert api.run(job_id) == api.http.delete(f"/v1/jobs/{job_id}").json() == cancelled
    assert api.submit().json()["id"] != job_id


def test_cancelling_a_running_job_keeps_its_trials_and_stores_no_kernel(api):
    job_id = api.submit(trials=9).json()["id"]
    job = api.run(job_id, Interrupting(api.tuners.of(), 1, lambda: api.http.delete(f"/v1/jobs/{job_id}")))
    assert (job["state"], job["progress"]["trials_done"], api.count(KernelRow)) == ("cancelled", 2, 0)


def test_wait_answers_when_the_job_ends_or_the_time_is_up(api):
    path = api.submit().headers["Location"]
    assert api.http.get(path, params={"wait": 0.2}).json()["state"] == "queued"
    (cancelling := threading.Timer(0.3, api.http.delete, [path])).start()
    assert api.http.get(path, params={"wait": 600}).json()["state"] == "cancelled"
    cancelling.join()  # closing the client under a request in flight would hang


def test_jobs_and_trials_come_in_pages(api):
    def walk(path, **parameters):
        page = api.http.get(path, params={"limit": 2} | parameters).json()
        return page["items"] + (walk(path, **parameters | {"cursor": page["next"]}) if page["next"] else [])

    ids = [api.submit(SMALL | {"m": m}).json()["id"] for m in range(1, 5)] + [api.tune(trials=3)["id"]]
    assert [job["id"] for job in walk("/v1/jobs")] == ids[::-1]
    assert [job["id"] for job in walk("/v1/jobs", state="queued")] == ids[-2::-1]
    assert [(t["number"], t["outcome"]) for t in walk(f"/v1/jobs/{ids[-1]}/trials")] == [(n, "ok") for n in range(3)]


def test_a_queued_job_says_what_it_waits_for(api):
    job_id = api.submit(gpu=H200).json()["id"]
    api.register("a", H100)
    assert api.job(job_id)["waiting_for"] == (
        f"a worker with a GPU of {H200}, and none is running; the workers have {H100} (sm_90)"
    )
    api.register("b", H200)
    assert api.job(job_id)["waiting_for"] == f"its turn on a worker with a GPU of {H200}"


def test_arch_may_be_left_out_while_the_workers_have_just_one(api):
    assert problem(api.submit(arch=None), 422)["field"] == "arch"
    api.register("a")
    assert api.submit(arch=None).json()["arch"] == "sm_90"
    api.register("b", "Stand-in A100", "sm_80")
    assert "sm_80, sm_90" in problem(api.submit(arch=None), 422)["detail"]
    assert api.submit(arch=None, gpu="Stand-in A100").json()["arch"] == "sm_80"


@pytest.mark.parametrize(("m", "tuned"), [([256, 1], [1, 256]), ("1..32", [8, 16, 32])])
def test_several_values_of_m_give_a_dispatch_with_measured_switch_points(api, m, tuned):
    job = api.tune(SMALL | {"m": m})
    manifests = [api.http.get(f"/v1/kernels/{line['kernel_id']}").json() for line in job["dispatch"]]
    assert [manifest["workload"]["m"] for manifest in manifests] == tuned
    assert job["kernel_id"] is None

    limits = [line["max_m"] for line in job["dispatch"]]
    assert limits[-1] == 2**31 - 1
    assert all(low <= limit < high for low, limit, high in zip(tuned, limits, tuned[1:], strict=False))
    with api.database.transaction() as session:
        assert sorted(row.max_m for row in session.query(SwitchRow)) == limits[:-1]
    assert api.submit(SMALL | {"m": m}).json()["dispatch"] == job["dispatch"]


def test_a_pinned_search_does_not_answer_for_an_open_one(api):
    pinned = api.tune(intrinsics=SLOW)["kernel_id"]
    assert api.submit(intrinsics=SLOW).status_code == 200
    unpinned = api.tune()["kernel_id"]
    assert api.best().json()["id"] == unpinned != pinned
    assert api.best(intrinsic=SLOW).json()["id"] == api.submit(intrinsics=SLOW).json()["kernel_id"] == pinned


def test_a_job_that_moves_keeps_its_trials_and_its_old_worker_is_fenced_out(api):
    def take_away():
        with api.database.transaction(membership.LOCK) as session:
            membership.release(session, "first", "vanished")

    job_id = api.submit(trials=3).json()["id"]
    assert api.run(job_id, Interrupting(api.tuners.of(), 1, take_away), "first")["state"] == "queued"
    kept = api.http.get(f"/v1/jobs/{job_id}/trials").json()["items"]

    job = api.run(job_id, worker="second")
    trials = api.http.get(f"/v1/jobs/{job_id}/trials").json()["items"]
    assert (job["state"], job["worker"], len(kept), len(trials)) == ("succeeded", "second", 2, 3)
    assert trials[:2] == kept


def test_only_deaths_count_against_a_job_and_not_orderly_restarts(api):
    job_id = api.submit().json()["id"]

    def start_and_lose(death):
        with api.database.transaction(membership.LOCK) as session:
            store.change(session, job_id, state="running", worker_id="w")
            membership.release(session, "w", death)
        return api.job(job_id)

    for death in [None] * 9 + ["was killed"] * 4:
        assert start_and_lose(death)["state"] == "queued"
    job = start_and_lose("ran out of memory")
    assert (job["state"], job["error"]) == (
        "failed",
        "died 5 times in a row; the last time, the worker w ran out of memory",
    )


def test_a_job_that_keeps_killing_the_process_that_holds_the_gpu_fails(api, monkeypatch):
    monkeypatch.setattr(store, "MAX_DEATHS", 2)
    job = api.run(api.submit().json()["id"], api.tuners.of(dies_in_races=True))
    assert job["error"] == "died 2 times in a row; the last time, the process that held the GPU died"


@pytest.mark.parametrize("newer", [{"later": 1}, {"budget": {"later": 1}}, {"workload": SMALL | {"later": 1}}])
@on_sqlite
def test_a_request_from_a_newer_server_fails_with_the_reason_and_is_still_listed(api, newer):
    job_id = api.submit().json()["id"]
    with api.database.transaction() as session:
        row = session.get(JobRow, job_id)
        row.request = row.request | newer
    job = api.run(job_id)
    assert (job["state"], api.http.get("/v1/jobs").json()["items"]) == ("failed", [job])
    assert "later" in job["error"] and "upgrade" in job["error"]


def test_any_error_can_be_stored_as_a_jobs_reason(api, monkeypatch):
    monkeypatch.setattr("gemmsmith.service.jobs.run.log.disabled", True)  # xdist cannot relay such a log

    def fail():
        raise RuntimeError("a\0b\udcff")

    job = api.run(api.submit().json()["id"], Interrupting(api.tuners.of(), 0, fail))
    assert (job["state"], job["error"]) == ("failed", r"RuntimeError: ab\udcff")


def test_a_full_queue_refuses_new_work_but_still_lets_callers_join(store_settings):
    with serving(replace(store_settings, max_queued=2)) as api:
        first, _, refused = (api.submit(SMALL | {"m": m}) for m in (1, 2, 3))
        assert "limit of 2" in problem(refused, 429)["detail"]
        assert int(refused.headers["Retry-After"]) > 0
        assert api.submit(SMALL | {"m": 1}).json()["id"] == first.json()["id"]
        api.http.delete(first.headers["Location"])
        assert api.submit(SMALL | {"m": 3}).status_code == 202


def test_bad_requests_name_their_field_and_store_nothing(api):
    api.register()
    cases = [
        ("m", {"workload": SMALL | {"m": [1, 0]}}, "1"),
        ("n", {"workload": SMALL | {"n": 2**31}}, "2147483647"),
        ("dtpye", {"workload": SMALL | {"dtpye": "f16"}}, "did you mean dtype"),
        ("name", {"workload": SMALL | {"name": "a\0b"}}, "printable"),
        ("arch", {"arch": "sm_12"}, "sm_90"),
        ("intrinsics", {"intrinsics": ["nothing*"]}, "nothing*"),
        ("budget.seconds", {"budget": {"seconds": 86401}}, "86400"),
        ("priority", {"priority": 101}, "100"),
        ("source", {"source": "__global__ void gemm() {}"}, "not a known field"),
        ("flags", {"workload": SMALL | {"flags": "-G"}}, "not a workload field"),
    ]
    for field, change, remedy in cases:
        body = problem(api.submit(**change), 422)
        assert body["field"] == field
        assert remedy in body["detail"]

    def post(content):
        return api.http.post("/v1/jobs", content=content, headers={"Content-Type": "application/json"})

    assert problem(post(b"{"), 422)["field"] == "body"
    assert problem(post(rb'{"workload": {"\ud800": 1}}'), 422)["field"].startswith(("workload", r"\ud800"))
    assert "8 MiB" in problem(post(b" " * (8 << 20) + b"{}"), 413)["detail"]
    assert "8 MiB" in problem(post(iter([b" " * (1 << 20)] * 9)), 413)["detail"]
    assert "no job" in problem(api.http.get("/v1/jobs/absent"), 404)["detail"]
    assert api.count(JobRow) == 0

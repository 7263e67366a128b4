"""The order in which jobs start, and who may change it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import count

import anyio
import pytest
from in_process import H100, H200, SMALL, on_postgresql, on_sqlite, problem
from sqlalchemy import event
from support import eventually

from gemmsmith.service.http import requester
from gemmsmith.service.jobs import queue, store
from gemmsmith.service.store.database import Unavailable
from gemmsmith.service.store.tables import JobRow, RequestRow, TokenRow, WorkerRow, now
from gemmsmith.service.workers import membership
from gemmsmith.service.workers.worker import Worker, worker_id
from gemmsmith.tuner.errors import InvalidInput


class Team:
    """Tokens by name, whose jobs are named after them: ann1, ann2..."""

    def __init__(self, api):
        self.api, self._sizes, self._counts = api, count(1), {}
        self.headers = {name: api.token("tune", name) for name in ("ann", "bob", "cy")}
        api.http.headers.update(api.token("admin"))
        api.register(H100, H100)

    def submit(self, name, **options):
        label = f"{name}{next(self._counts.setdefault(name, count(1)))}"
        return self.api.submit(SMALL | {"m": next(self._sizes), "name": label}, headers=self.headers[name], **options)

    def queue(self, name, jobs, **options):
        return [self.submit(name, **options).raise_for_status().json() for _ in range(jobs)]

    def join(self, name, job, **options):
        return self.api.submit(job["workload"], headers=self.headers[name], **options).json()

    def cancel(self, name, job):
        return self.api.http.delete(f"/v1/jobs/{job['id']}", headers=self.headers[name])

    def start(self, jobs=99, worker=H100):
        """The names of those that the worker takes, one after another."""
        names = []
        with self.api.database.transaction() as session:
            while len(names) < jobs and (job := store.claim(session, session.get(WorkerRow, worker))):
                names.append(job.name)
                store.end(session, job.id, "succeeded")
        return " ".join(names)

    def by_position(self):
        jobs = self.api.http.get("/v1/jobs", params={"state": "queued"}).json()["items"]
        jobs.sort(key=lambda job: job["position"])
        assert [self.api.job(job["id"])["position"] for job in jobs] == list(range(1, len(jobs) + 1))
        return " ".join(job["name"] for job in jobs)


@pytest.fixture
def team(api):
    return Team(api)


def test_tokens_take_turns_within_a_priority_as_their_positions_say(team):
    team.queue("ann", 4), team.queue("bob", 2), team.queue("cy", 1, priority=-1), team.queue("cy", 1, priority=1)
    assert team.by_position() == "cy2 ann1 bob1 ann2 bob2 ann3 ann4 cy1"
    assert team.start(4) == "cy2 ann1 bob1 ann2"
    team.queue("cy", 3)
    assert team.by_position() == team.start() == "bob2 ann3 cy3 ann4 cy4 cy5 cy1"


@on_sqlite
def test_tokens_that_ask_for_one_job_at_a_time_do_not_starve_a_backlog(team):
    team.queue("ann", 4), team.queue("bob", 1), team.queue("cy", 1)
    started = []
    for _ in range(12):
        started.append(name := team.start(1)[:-1])
        if name != "ann":
            team.queue(name, 1)
    assert started == ["ann", "bob", "cy"] * 4


@on_sqlite
def test_a_job_that_is_stuck_or_interrupted_gives_a_newcomer_no_head_start(team):
    team.queue("cy", 1, gpu="Absent")
    interrupted, *_ = team.queue("ann", 7, gpu=H100)
    with team.api.database.transaction() as session:
        store.start(session, interrupted["id"], WorkerRow(id="lost"))
    team.start(4)
    with team.api.database.transaction() as session:
        membership.release(session, "lost", None)
    team.queue("bob", 3)
    assert team.start() == "ann1 ann6 bob1 ann7 bob2 bob3"


def test_a_worker_takes_only_what_it_can_run_even_if_it_joins_later(team):
    for options in ({"priority": -5}, {"gpu": H200}, {"priority": 9}, {"arch": "sm_80"}, {"draft": True}, {}):
        team.submit("ann", **options)
    team.api.register(H200, H200), team.api.register("drafts", None)
    assert [team.start(2), team.start(worker=H200), team.start(worker="drafts")] == ["ann3 ann6", "ann2 ann1", "ann5"]


def test_workers_that_claim_at_once_never_share_a_job(team):
    def claim_all(_):
        claimed = []
        while True:
            with team.api.database.transaction() as session:
                if not (job := store.claim(session, session.get(WorkerRow, H100))):
                    return claimed
            claimed.append(job.id)

    jobs = team.queue("ann", 20)
    with ThreadPoolExecutor(6) as pool:
        claimed = [job_id for share in pool.map(claim_all, range(6)) for job_id in share]
    assert sorted(claimed) == sorted(job["id"] for job in jobs)


@on_sqlite
def test_a_claim_whose_answer_is_lost_does_not_strand_its_job(api, monkeypatch):
    def claim(session, worker):
        if not lost:
            event.listen(session, "after_commit", lose_answer, once=True)
        return real_claim(session, worker)

    def lose_answer(session):
        lost.append(session)
        raise Unavailable("the connection broke")

    job_id, stop, lost, real_claim = api.submit(draft=True).json()["id"], threading.Event(), [], store.claim
    monkeypatch.setattr(store, "claim", claim)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(Worker(api.database, None, stop, threading.Event()).run, "never ran")
        job = api.http.get(f"/v1/jobs/{job_id}", params={"wait": 60}).json()
        stop.set()
        running.result()
    with api.database.transaction() as session:
        assert (job["state"], job["worker"], session.get(JobRow, job_id).attempt) == ("succeeded", worker_id(None), 1)


def test_cancelling_withdraws_only_the_callers_request_with_its_priority_and_place(team):
    *_, shared = team.queue("ann", 4)
    assert team.join("bob", shared)["position"] == 2
    assert team.join("cy", shared, priority=5)["position"] == 1
    assert [team.cancel(name, shared).json()["position"] for name in ("cy", "bob")] == [2, 4]
    assert "only its requesters or an admin" in problem(team.cancel("bob", shared), 403)["detail"]

    team.join("bob", shared)
    left = team.cancel("ann", shared).json()
    assert (shared["requester"], left["requester"], left["state"], left["priority"]) == ("ann", "bob", "queued", 0)
    assert [team.cancel(name, shared).json()["state"] for name in ("bob", "cy")] == ["cancelled"] * 2
    assert [job["name"] for job in team.api.http.get("/v1/jobs?requester=bob").json()["items"]] == ["ann4"]


@on_sqlite
def test_an_admin_cancels_for_everyone_and_the_dashboard_is_no_way_round(team):
    (job,) = team.queue("ann", 1)
    team.join("bob", job)
    from_page = team.headers["cy"] | {"Sec-Fetch-Site": "same-origin"}
    assert team.api.http.post(f"/jobs/{job['id']}/cancel", headers=from_page).status_code == 403
    assert team.api.http.delete(f"/v1/jobs/{job['id']}").json()["state"] == "cancelled"
    assert team.api.count(RequestRow) == 0


@on_sqlite
def test_a_tokens_priority_is_capped_also_when_it_joins(team):
    team.api.command("token", "limit", "ann", "--max-priority=-2")
    (own,), (other,) = team.queue("ann", 1, priority=100), team.queue("bob", 1, priority=-9)
    assert (own["priority"], team.join("ann", other, priority=100)["priority"]) == (-2, -2)
    assert team.submit("ann", priority=-7).json()["priority"] == -7


def test_a_tokens_gpu_time_counts_what_is_queued_and_what_ran_in_the_last_day(team):
    def an_hour(name="ann", hours=1, **options):
        return team.submit(name, budget={"seconds": 3600 * hours}, **options)

    api = team.api
    api.command("token", "limit", "ann", "--gpu-hours=2.5")
    assert "lower its budget" in problem(an_hour(hours=3), 403)["detail"]
    first, second = an_hour().json(), an_hour().json()
    assert "2.00 used or queued" in problem(refused := an_hour(), 429)["detail"]
    assert refused.headers["Retry-After"]
    assert an_hour(draft=True).status_code == 202
    others = an_hour("bob").json()
    assert team.join("ann", others, budget=others["budget"])["id"] == others["id"]

    with api.database.transaction() as session:
        store.end(session, first["id"], "succeeded", gpu_seconds=7000)
    team.cancel("ann", second)
    assert "1.94 used or queued" in problem(an_hour(), 429)["detail"]
    with api.database.transaction() as session:
        session.get(JobRow, first["id"]).finished_at -= timedelta(days=1)
    assert [an_hour().status_code for _ in range(3)] == [202, 202, 429]

    api.command("token", "limit", "ann", "--gpu-hours=inf")
    assert an_hour().status_code == 202


@on_sqlite
def test_a_job_counts_the_time_that_it_holds_a_gpu(api):
    job, draft = api.tune(), api.tune(SMALL | {"m": 8}, draft=True)
    with api.database.transaction() as session:
        row = session.get(JobRow, job["id"])
        assert 0 < row.gpu_seconds < (row.finished_at - row.started_at).total_seconds()
        assert session.get(JobRow, draft["id"]).gpu_seconds == 0


@on_sqlite
@pytest.mark.parametrize("hours", ["nan", "-1"])
def test_a_token_with_a_senseless_limit_is_not_made(api, hours):
    with pytest.raises(InvalidInput, match="0 or more"):
        api.command("token", "create", "ci", f"--gpu-hours={hours}")
    assert api.count(TokenRow) == 0


def test_a_token_expires_and_the_server_stays_closed(api):
    secret = api.command("token", "create", "ci", "--days=1", "--max-priority=0").stdout.strip()
    headers = {"Authorization": f"Bearer {secret}"}
    assert api.http.get("/v1/jobs", headers=headers).status_code == 200
    with api.database.transaction() as session:
        (token := session.get(TokenRow, "ci")).expires_at -= timedelta(days=1)
        assert now() - token.expires_at < timedelta(minutes=5)
    assert [api.http.get("/v1/jobs", headers=sent).status_code for sent in (headers, {})] == [401, 401]
    assert '"max_priority": 0' in api.command("token", "list", "--json").stdout


def test_reads_go_on_while_submissions_wait_for_the_queue(api):
    kernel = api.http.get(f"/v1/kernels/{api.tune()['kernel_id']}").json()
    slots = api.http.app.state.queue_slots
    with ThreadPoolExecutor(50) as pool:  # more than the server has threads or connections
        with api.database.transaction(queue.LOCK):
            waiting = [pool.submit(api.submit, SMALL | {"m": m}) for m in range(1, 51)]
            eventually(lambda: slots.statistics().tasks_waiting == 50 - requester.AT_ONCE)
            reads = api.best(), *map(api.http.get, (f"/v1/blobs/{kernel['sha256']}", "/healthz", "/v1/jobs"))
            assert [response.status_code for response in reads] == [200] * 4
        assert {submission.result().status_code for submission in waiting} == {202}


@on_postgresql
def test_a_worker_joins_and_takes_a_job_without_the_queues_lock(api):
    job_id, stop = api.submit(draft=True).json()["id"], threading.Event()
    with ThreadPoolExecutor() as pool, api.database.transaction(queue.LOCK):
        running = pool.submit(Worker(api.database, None, stop, threading.Event()).run, "never ran")
        job = api.http.get(f"/v1/jobs/{job_id}", params={"wait": 40}).json()
        stop.set()
        running.result(15)
    assert job["state"] == "succeeded"


@on_sqlite
def test_a_submission_that_waits_too_long_for_a_slot_is_told_to_try_again(api, monkeypatch):
    monkeypatch.setattr(requester, "WAIT_S", 0.01)
    monkeypatch.setitem(api.http.app.state._state, "queue_slots", anyio.Semaphore(0))
    assert "try again" in problem(api.submit(), 503)["detail"]


@on_sqlite
def test_a_draining_worker_is_listed_as_such_and_is_not_counted_on(api):
    api.register()
    with api.database.transaction() as session:
        membership.beat(session, "worker", draining=True)
    assert api.http.get("/v1/workers").json()["items"][0]["draining"]
    assert api.submit().json()["waiting_for"].endswith("none is running; worker is draining")

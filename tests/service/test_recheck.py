"""The current certification of kernels that passed an older one: by the command, and by idle workers."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, partial
from types import SimpleNamespace
from unittest.mock import Mock

import httpx
import in_process
import pytest
from in_process import H100, H200, SMALL, on_sqlite
from sqlalchemy import select, update
from stand_in import StandInRunner, stand_in_gpu, stand_in_tuner
from support import eventually

from gemmsmith.service.cli.options import Connection
from gemmsmith.service.client.rest import Client
from gemmsmith.service.kernels import best, revocation, store
from gemmsmith.service.store.database import Unavailable
from gemmsmith.service.store.settings import Settings
from gemmsmith.service.store.tables import BestRow, JobRow, KernelRow, MeasurementRow
from gemmsmith.service.workers import idle, processes
from gemmsmith.service.workers.recheck import recheck
from gemmsmith.service.workers.recheck_state import DatabaseRecheckState
from gemmsmith.tuner.errors import Cancelled, GemmsmithError, InvalidInput
from gemmsmith.tuner.manifest.format import CERTIFICATION
from gemmsmith.tuner.measure.sandbox import ChildLost
from gemmsmith.tuner.measure.trial import Verdict
from gemmsmith.tuner.search import tuning
from gemmsmith.tuner.search.task import Budget, Task
from gemmsmith.tuner.workload.fields import Workload

OTHER = SMALL | {"n": 128}
PASS, CRASH = Verdict(None, ("today's",)), ChildLost("crashed", "illegal address")


class Scripted:
    """A tuner whose certification is `answer`, in this process."""

    gpu = stand_in_gpu()

    def __init__(self, answer=lambda kernel, cancelled: PASS):
        self.answer, self.seen = answer, []

    def certify(self, kernel, cancelled):
        self.seen.append(kernel.manifest.id)
        if isinstance(answer := self.answer(kernel, cancelled), Exception):
            raise answer
        return answer


def failing(*manifests):
    runner = StandInRunner(wrong_at_odd_m=tuple(manifest.schedule for manifest in manifests))
    return Scripted(lambda kernel, _: runner.certify(kernel))


def recheck_state(api):
    return DatabaseRecheckState(api.database)


def now(api, manifest):
    return recheck_state(api).manifest(manifest.id)


@cache
def tuned(tuner, workload):
    return tuner.tune(Task(workload, budget=Budget(trials=1)))


def released(api, *workloads):
    """Best kernels, as schema 0001 stored them."""
    results = [tuned(api.tuners.of(), Workload.parse(workload)) for workload in workloads]
    with api.database.transaction() as session:
        ids = [best.record(session, result, (), raced=None) for result in results]
        for row in session.scalars(select(MeasurementRow).where(MeasurementRow.kernel_id.in_(ids))).all():
            row.details = {key: value for key, value in row.details.items() if key != "certification"}
            row.details |= {"checks": ["older"]}
    return [recheck_state(api).manifest(kernel_id) for kernel_id in ids]


@pytest.fixture
def command(api, monkeypatch):
    """Gives the exit code and the findings, by id."""

    def run(*arguments, tuner=None, data_dir=None):
        monkeypatch.setattr(processes, "usable_gpus", lambda: [tuner.gpu] if tuner else [])
        monkeypatch.setattr(tuning, "Tuner", lambda gpu: nullcontext(tuner))
        settings = Settings.of(data_dir) if data_dir else api.database.settings
        result = in_process.command(settings, "recheck", "--json", *arguments)
        return result.exit_code, {line.get("id"): line for line in map(json.loads, result.stdout.splitlines())}

    return run


@pytest.fixture
def rechecks(api, monkeypatch):
    monkeypatch.setattr(idle, "QUIET_S", 0)
    return lambda tuner: idle.IdleRechecks(recheck_state(api), tuner, "worker", threading.Event())


def test_a_pass_changes_only_the_certification_and_a_later_race_keeps_it(api, command):
    (old,) = released(api, SMALL)
    racing = recheck_state(api).kernel(old)
    assert "older certification" in api.best().json()["notes"][0]
    assert 'gemmsmith_kernels_to_recheck{arch="sm_90"} 1.0' in api.http.get("/metrics").text

    code, findings = command(tuner=api.tuners.of())
    assert (code, findings[old.id]["outcome"]) == (0, "passed")
    measurement = old.measurement.model_copy(update={"certification": CERTIFICATION, "checks": ("stand-in",)})
    assert now(api, old) == old.model_copy(update={"measurement": measurement, "notes": ()})
    with api.database.transaction() as session:
        store.save(session, racing.labelled(time_us=7.0))
    assert (now(api, old).time_us, now(api, old).measurement) == (7.0, measurement)
    assert 'gemmsmith_kernels_to_recheck{arch="sm_90"} 0.0' in api.http.get("/metrics").text
    assert command(tuner=Scripted()) == (0, {})
    assert command(old.id, tuner=failing(old))[0] == 1  # when it is named, whatever it has passed


def test_a_failure_revokes_every_kernel_with_that_cubin_and_queues_their_retunes(api, command):
    wrong, twin, other = released(api, SMALL, SMALL | {"m": 63}, OTHER)
    assert wrong.sha256 == twin.sha256 != other.sha256
    api.register("a", H100)
    api.register("b", H200)

    code, findings = command(wrong.id, twin.id, tuner=failing(wrong))
    assert (code, findings[wrong.id]["revoked"], findings[twin.id]["outcome"]) == (1, [twin.id, wrong.id], "failed")
    assert now(api, wrong).notes == (f"Revoked by recheck: failed certification {CERTIFICATION}: wrong at M = 1",)
    assert f"has the cubin of {wrong.id}" in now(api, twin).notes[0]
    assert api.http.get(f"/v1/kernels/{wrong.id}/binary").status_code == 200
    assert recheck_state(api).older() == [other.id]

    jobs = [api.job(retune) for retune in findings[wrong.id]["retunes"]]
    assert [(job["state"], job["gpu"], job["workload"]["m"]) for job in jobs] == [("queued", H100, m) for m in (63, 64)]


@on_sqlite
def test_a_later_generator_may_use_a_revoked_schedule_again(api):
    (old,) = released(api, SMALL)
    recheck_state(api).revoke(old.id, "wrong")
    with api.database.transaction() as session:
        assert best.revoked_schedules(session, old.workload, old.arch) == [old.schedule]
        session.execute(update(KernelRow).values(generator="older"))
        assert best.revoked_schedules(session, old.workload, old.arch) == []


@on_sqlite
def test_what_cannot_be_checked_here_is_named_and_left_alone(api, command):
    (old,) = released(api, SMALL)

    def reason(*arguments, **options):
        code, findings = command(*arguments, **options)
        ((outcome, why),) = ((finding["outcome"], finding["reason"]) for finding in findings.values())
        assert (code, outcome) == (0, "unchecked")
        return why

    assert "no GPU of sm_90" in reason()
    assert "draft" in reason(api.tune(OTHER, draft=True)["kernel_id"], tuner=Scripted())
    assert reason(tuner=Scripted(lambda *_: GemmsmithError("takes 90 GiB"))) == "takes 90 GiB"
    with processes.owning(api.database.settings, Scripted.gpu):
        assert "a worker owns the GPU" in reason(tuner=failing(old))
    with pytest.raises(InvalidInput, match="neither the id"):
        command(old.id, "f" * 32, tuner=failing(old))
    assert now(api, old) == old


@on_sqlite
def test_a_bundle_is_checked_with_or_without_a_store_that_knows_it(api, command, tmp_path):
    (old,) = released(api, SMALL)
    bundle = api.http.post("/v1/bundles", json={"kernels": [{"name": "f", "id": old.id}]}).json()
    (archive := tmp_path / "kernels.tar.gz").write_bytes(api.http.get(f"/v1/blobs/{bundle['sha256']}").content)

    code, findings = command(archive, tuner=failing(old), data_dir=tmp_path / "elsewhere")
    assert (code, findings[old.id]["reason"], findings[old.id]["revoked"]) == (1, "wrong at M = 1", [])
    assert command(archive, tuner=failing(old))[1][old.id]["revoked"] == [old.id]
    assert command(archive)[0] == 1  # the store's word needs no GPU


@on_sqlite
def test_a_server_counts_what_is_due_and_revokes_only_for_an_admin(api, command, monkeypatch):
    old, twin = released(api, SMALL, SMALL | {"m": 63})

    transport, server = httpx.MockTransport(api.forward), ("--server", "http://localhost", "--token")
    monkeypatch.setattr(Connection, "open", lambda self, workers: Client(self.server, self.token, transport=transport))
    reader, admin = (api.token(scope)["Authorization"].split()[1] for scope in ("read", "admin"))

    assert command(*server, reader) == (0, {None: {"outstanding": 2}})
    code, findings = command(*server, reader, old.id, tuner=failing(old))
    assert (code, findings[old.id]["refusals"][0][:11], now(api, old).status) == (1, "not revoked", "verified")
    finding = command(*server, admin, old.id, tuner=failing(old))[1][old.id]
    assert (finding["revoked"], len(finding["retunes"]), now(api, twin).status) == ([twin.id, old.id], 2, "revoked")


@on_sqlite
def test_a_crash_counts_only_if_it_repeats_on_a_healthy_gpu(api):
    kernel = recheck_state(api).kernel(*released(api, SMALL))

    def outcome(*answers):
        script = iter(answers)
        return recheck(recheck_state(api), Scripted(lambda *_: next(script)), kernel).outcome

    full = ChildLost("crashed", "OutOfMemoryError: Out of memory allocating 8 GB")
    assert [outcome(CRASH, CRASH, CRASH), outcome(full, full), outcome(CRASH, PASS)] == [*["unchecked"] * 2, "passed"]
    assert now(api, kernel.manifest).status == "verified"
    assert outcome(CRASH, CRASH, PASS) == "failed"
    assert "crashed twice: illegal address" in now(api, kernel.manifest).notes[0]


def test_idle_workers_take_best_kernels_first_and_try_each_kernel_once(api, rechecks):
    winner, served, loser = released(api, SMALL, OTHER, SMALL | {"m": 63})
    with api.database.transaction() as session:
        session.execute(BestRow.__table__.delete().where(BestRow.kernel_id != winner.id))
        session.execute(update(KernelRow).filter_by(id=loser.id).values(served=False))
    small, peer = Scripted(lambda *_: GemmsmithError("takes 90 GiB")), Scripted()
    first, second = rechecks(small), rechecks(peer)

    assert [first.step(), first.step()] == [True, True]
    assert [second.step() for _ in range(4)] == [True, True, True, False]
    assert (peer.seen, recheck_state(api).older()) == ([winner.id, served.id, loser.id], [])
    assert [first.step(), first.step()] == [True, False]
    assert small.seen == [winner.id, served.id]  # and not the one that its peer did meanwhile


@on_sqlite
def test_a_kernel_that_cannot_be_checked_waits_for_the_next_round(api, rechecks, monkeypatch):
    released(api, SMALL)
    worker = rechecks(Scripted(lambda *_: GemmsmithError("takes 90 GiB")))
    assert [worker.step(), worker.step()] == [True, False]
    later = idle.time.monotonic() + idle.REST_S
    monkeypatch.setattr(idle, "time", SimpleNamespace(monotonic=lambda: later))
    assert [worker.step(), worker.step()] == [True, False]


@on_sqlite
def test_a_job_interrupts_a_recheck_that_hangs_and_has_the_tuner_to_itself(api, rechecks, monkeypatch):
    (old,) = released(api, SMALL)
    monkeypatch.setattr(idle, "GRACE_S", 0)
    events = []

    def hang(kernel, cancelled):
        eventually(cancelled)
        events.append("interrupted")
        return Cancelled()

    worker = rechecks(tuner := Scripted(hang))
    with ThreadPoolExecutor(1) as pool:
        step = pool.submit(worker.step)
        eventually(lambda: tuner.seen)
        with worker.paused():
            events.append("job")
    assert (events, step.result(), now(api, old)) == (["interrupted", "job"], False, old)
    tuner.answer = lambda *_: PASS
    assert (worker.step(), recheck_state(api).older(), api.count(JobRow)) == (True, [], 0)


@on_sqlite
def test_a_revocation_that_meets_an_outage_is_tried_again(api, rechecks, monkeypatch):
    (old,) = released(api, SMALL)
    worker = rechecks(failing(old))
    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(revocation, "revoke", Mock(side_effect=Unavailable("the database is unavailable")))
        worker.step()
    assert (worker.step(), now(api, old).status) == (True, "revoked")


@on_sqlite
def test_a_running_worker_revokes_a_wrong_kernel_and_starts_its_retune(api):
    (old,) = released(api, SMALL)
    with processes.local_workers(
        api.database, [stand_in_gpu()], partial(stand_in_tuner, wrong_at_odd_m=[old.schedule])
    ):
        (job,) = eventually(lambda: [job for job in api.http.get("/v1/jobs").json()["items"] if job["started_at"]])
    assert (now(api, old).status, job["workload"]["m"], job["gpu"]) == ("revoked", 64, H100)

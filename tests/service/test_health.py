"""Workers that cannot work."""

from dataclasses import replace
from functools import partial

import pytest
from in_process import H100, on_sqlite
from stand_in import no_tuner, stand_in_gpu, tuner_after_a_kill

from gemmsmith.service.jobs import store
from gemmsmith.service.store.tables import WorkerRow
from gemmsmith.service.workers import membership, processes
from gemmsmith.service.workers.processes import local_workers
from gemmsmith.tuner.errors import GemmsmithError


def test_a_worker_that_cannot_work_shows_everywhere_until_it_can(api):
    api.register()
    job_id = api.submit().json()["id"]
    with api.database.transaction() as session:
        store.change(session, job_id, state="running", worker_id="worker")
        membership.fail(session, WorkerRow(id="worker", host="test", gpu=H100, arch="sm_90"), "no room")
    assert [worker["fault"] for worker in api.http.get("/v1/workers").json()["items"]] == ["no room"]
    assert api.http.get("/healthz").json() == {
        "status": "degraded",
        "detail": "1 of 1 workers cannot work; /v1/workers says why",
    }
    assert f'gemmsmith_workers{{gpu="{H100}",state="faulty"}} 1.0' in api.http.get("/metrics").text
    assert api.job(job_id)["waiting_for"].endswith("none is running; worker cannot work: no room")

    api.register()
    assert api.http.get("/healthz").json() == {"status": "ok"}
    assert api.job(job_id)["waiting_for"].startswith("its turn")


@on_sqlite
def test_a_worker_that_cannot_take_jobs_never_passes_for_idle(api):
    with (
        pytest.raises(GemmsmithError, match=r"cannot work: .*no room"),
        local_workers(api.database, [stand_in_gpu()], no_tuner),
    ):
        pass
    assert api.http.get("/healthz").json()["status"] == "degraded"


@on_sqlite
def test_a_worker_that_is_killed_while_it_starts_is_started_again(api, tmp_path):
    with local_workers(api.database, [stand_in_gpu()], partial(tuner_after_a_kill, tmp_path / "killed")):
        assert [worker["fault"] for worker in api.http.get("/v1/workers").json()["items"]] == [None]


def test_a_gpu_that_nothing_is_built_for_works_as_the_nearest_architecture_that_runs_on_it(monkeypatch):
    attached = [replace(stand_in_gpu(), arch=arch) for arch in ("sm_70", "sm_88", "sm_90", "sm_107", "sm_130")]
    monkeypatch.setattr(processes, "attached_gpus", lambda: attached)
    assert [gpu.arch for gpu in processes.usable_gpus()] == ["sm_86", "sm_90", "sm_103"]

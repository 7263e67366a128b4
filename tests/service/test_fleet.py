"""Real processes on a real PostgreSQL, with a stand-in for each GPU."""

import json
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing import active_children
from pathlib import Path

import httpx
import pytest
import yaml
from fault_run import fault_run
from fleet import Fleet, children
from in_process import H100, H200, command, on_postgresql, serving
from postgres import program
from stand_in import stand_in_gpu, stand_in_tuner
from support import COMMAND, environment, eventually

from gemmsmith.service.jobs.store import MAX_DEATHS
from gemmsmith.service.store.registry import SILENT_FOR
from gemmsmith.service.store.settings import Settings
from gemmsmith.service.store.tables import JobRow, WorkerRow
from gemmsmith.service.workers.processes import local_workers

ROOT = Path(__file__).parents[2]
PLAIN = {"m": 64, "n": 64, "k": 64, "dtype": "f32"}  # quick to compile


@pytest.fixture
def fleet(api, tmp_path):
    with Fleet(tmp_path, api.database.settings.database_url) as running:
        yield running


def ended(api, job_id):
    return api.http.get(f"/v1/jobs/{job_id}", params={"wait": 150}).json()


def test_a_short_fault_run_loses_nothing(postgres, tmp_path):
    faults = {"kills": 4, "corruptions": 3, "outage_s": 1, "rounds": 0}
    figures = fault_run(tmp_path, postgres, jobs=16, workers=2, **faults, seed=0, seconds_a_trial=0.1)
    assert figures["downloads checked"] > 16


@on_postgresql
def test_a_job_outlives_its_workers_and_keeps_its_trials(api, fleet):
    def trials():
        return api.http.get(f"/v1/jobs/{job_id}/trials").json()["items"]

    def more_trials(than):
        more = eventually(lambda: len(found := trials()) > len(than) and found, 120)
        assert more[: len(than)] == than
        return more

    for model in (H100, H200):
        fleet.add_gpu(model, seconds_a_trial=0.5)
    job_id = api.submit(PLAIN, trials=1000).json()["id"]
    more_trials([])

    fleet.host_of(first := api.job(job_id)["worker"]).kill()  # for good, so a peer of another model must take over
    with api.database.transaction() as session:
        session.get(WorkerRow, first).heartbeat_at -= SILENT_FOR  # which saves the wait
    second = fleet.host_of(eventually(lambda: (worker := api.job(job_id)["worker"]) != first and worker))
    kept = more_trials(trials())

    assert second.terminate() == 0
    assert (api.job(job_id)["state"], api.http.get("/v1/workers").json()["items"]) == ("queued", [])
    assert trials()[: len(kept)] == kept
    messages = [json.loads(line)["message"] for line in second.log.read_text().splitlines()]
    assert {"worker started", "worker is silent", "job started", "worker stopped"} <= set(messages)


@on_postgresql
def test_a_worker_restarts_beside_a_backlog_and_drains_by_finishing_only_its_own_job(api, fleet):
    def workers():
        return api.http.get("/v1/workers").json()["items"]

    first, *backlog = (api.submit(PLAIN | {"m": m}, trials=3).json()["id"] for m in range(64, 70))
    api.register("peer")
    host = fleet.add_gpu(seconds_a_trial=1.5)
    eventually(lambda: api.job(first)["state"] == "running", 120)
    assert host.terminate() == 0
    assert api.job(first)["position"] == 1

    host.start()
    eventually(lambda: api.job(first)["state"] == "running", 120)
    host.process.send_signal(signal.SIGUSR1)
    assert host.process.wait(120) == 0
    assert [api.job(job_id)["state"] for job_id in (first, *backlog)] == ["succeeded", *["queued"] * 5]
    assert {worker["id"] for worker in workers()} <= {"peer"}
    assert host.log.read_text().count("worker started") == 2  # so neither start crashed


@on_postgresql
def test_one_gpu_follows_priority_is_freed_by_a_cancel_and_gives_up_a_job_that_kills_it(api):
    def submit(m, **options):
        return api.submit(PLAIN | {"m": m}, **options).json()["id"]

    def holding_the_gpu():
        return any(children(child.pid) for child in active_children() if child not in others)

    others, stuck = active_children(), submit(1000)
    with local_workers(api.database, [stand_in_gpu()], partial(stand_in_tuner, hangs_at_m=1000, kills_worker_at_m=13)):
        eventually(holding_the_gpu, 120)
        queued = {p: submit(8 + p, priority=p, gpu=gpu) for p, gpu in {-1: None, 1: H100, 0: None, 2: None}.items()}
        fatal, next_in_line = (submit(m, priority=-m) for m in (13, 14))
        with api.database.transaction() as session:
            session.get(JobRow, fatal).deaths = MAX_DEATHS - 2  # each costs a start
        for job_id in (*(submit(m, priority=9) for m in range(20, 25)), stuck):
            api.http.delete(f"/v1/jobs/{job_id}")

        jobs = [ended(api, queued[priority]) for priority in (2, 1, 0, -1)]
        assert [job["state"] for job in jobs] == ["succeeded"] * 4
        assert jobs == sorted(jobs, key=lambda job: job["started_at"])

        assert re.fullmatch("died 5 times in a row; .* was killed by signal 9", ended(api, fatal)["error"])
        assert ended(api, next_in_line)["state"] == "succeeded"


def test_a_backup_restores_kernels_and_the_queue(postgres, tmp_path):
    dump, original, restored = tmp_path / "dump", postgres.migrated_database(), postgres.database()
    with serving(Settings.of(tmp_path, original)) as api:
        api.register("lost with its host")
        kernel_id, queued = api.tune(draft=True)["kernel_id"], api.submit(PLAIN).json()["id"]
        cubin = api.http.get(f"/v1/kernels/{kernel_id}/binary").content
    subprocess.run([program("pg_dump"), "--format=custom", f"--file={dump}", original], check=True)
    subprocess.run([program("pg_restore"), "--no-owner", f"--dbname={restored}", dump], check=True)

    with serving(Settings.of(tmp_path, restored)) as api:
        api.database.migrate()
        assert api.http.get(f"/v1/kernels/{kernel_id}/binary").content == cubin
        with local_workers(api.database, [stand_in_gpu()], stand_in_tuner):
            assert ended(api, queued)["state"] == "succeeded"


def test_compose_needs_a_password_and_is_valid_with_one():
    def config(**variables):
        words = ["docker-compose", "config", "--quiet"]
        return subprocess.run(words, cwd=ROOT, env=environment(**variables), capture_output=True, text=True)

    refused = config(POSTGRES_PASSWORD="")
    assert (refused.returncode != 0, "POSTGRES_PASSWORD" in refused.stderr) == (True, True)
    accepted = config(POSTGRES_PASSWORD="chosen")
    assert accepted.returncode == 0, accepted.stderr


def test_the_commands_of_compose_serve_a_draft_and_stop(postgres, tmp_path):
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    with Fleet(tmp_path, postgres.database()) as fleet:
        settings = Settings.of(tmp_path, fleet.database_url)
        assert command(settings, *services["migrate"]["command"]).exit_code == 0
        token = command(settings, "token", "create", "first", "--scope", "admin").stdout.strip()
        fleet.headers = {"Authorization": f"Bearer {token}"}
        api, worker = fleet.add_api(services["api"]["command"]), fleet.add([*COMMAND, *services["worker"]["command"]])

        assert fleet.ended(fleet.submit(PLAIN, 1, draft=True, arch="sm_86"))["state"] == "succeeded"
        assert fleet.get("/v1/kernels/best", **PLAIN, allow_draft=True)["arch"] == "sm_86"
        assert httpx.get(f"{fleet.urls[0]}/v1/jobs").status_code == 401

        unserved = fleet.submit(PLAIN, 1, gpu="Absent")
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(fleet.get, f"/v1/jobs/{unserved}", wait=600)
            assert worker.terminate() == 0
            assert fleet.get("/v1/workers")["items"] == []
            api.process.send_signal(signal.SIGTERM)
            assert waiting.result(60)["state"] == "queued"
        assert api.process.wait(60) == 0

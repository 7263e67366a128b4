"""Real processes on a real PostgreSQL, with a stand-in for each GPU."""

import json
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import yaml
from fault_run import fault_run
from fleet import Fleet, children
from in_process import serving
from postgres import execute, program
from support import COMMAND, environment, eventually, gemmsmith

from gemmsmith.service.store.settings import Settings

ROOT = Path(__file__).parents[2]
PLAIN = {"m": 64, "n": 64, "k": 64, "dtype": "f32"}  # quick to compile


@pytest.fixture
def fleet(postgres, tmp_path):
    with Fleet(tmp_path, postgres.migrated_database()) as running:
        yield running


def test_a_short_fault_run_loses_nothing(postgres, tmp_path):
    faults = {"kills": 4, "corruptions": 3, "outage_s": 2, "rounds": 0}
    figures = fault_run(tmp_path, postgres, jobs=25, workers=2, **faults, seed=0, seconds_a_trial=0.1)
    assert figures["downloads checked"] > 25


def test_a_job_outlives_its_workers_and_keeps_its_trials(fleet):
    def more_trials(than):
        trials = eventually(lambda: len(found := fleet.trials(job_id)) > len(than) and found, 120)
        assert trials[: len(than)] == than
        return trials

    def holder():
        worker = fleet.get(f"/v1/jobs/{job_id}")["worker"]
        return worker and fleet.host_of(worker)

    fleet.add_api()
    for model in ("Stand-in H100", "Stand-in H200"):
        fleet.add_gpu(model, seconds_a_trial=0.5)
    job_id = fleet.submit(PLAIN, trials=1000)
    more_trials([])

    (first := holder()).kill()  # for good, so a peer of another model must notice and take over
    eventually(lambda: holder() not in (None, first))
    trials = more_trials(fleet.trials(job_id))

    second = holder()
    assert second.terminate() == 0
    job = fleet.get(f"/v1/jobs/{job_id}")
    assert (job["state"], fleet.get("/v1/workers")["items"]) == ("queued", [])
    assert fleet.trials(job_id)[: len(trials)] == trials
    messages = [json.loads(line)["message"] for line in second.log.read_text().splitlines()]
    assert {"worker started", "worker is silent", "job started", "worker stopped"} <= set(messages)


def test_one_gpu_follows_priority_is_freed_by_a_cancel_and_gives_up_a_job_that_kills_it(fleet):
    fleet.add_api()
    host = fleet.add_gpu(hangs_at_m=1000, kills_worker_at_m=13)
    stuck = fleet.submit(PLAIN | {"m": 1000}, trials=1)
    eventually(lambda: any(map(children, host.workers())), 120)
    priorities = {-1: None, 1: "Stand-in H100", 0: None, 2: None}
    queued = {p: fleet.submit(PLAIN | {"m": 8 + p}, 1, priority=p, gpu=gpu) for p, gpu in priorities.items()}
    for job_id in (*(fleet.submit(PLAIN | {"m": m}, 1, priority=9) for m in range(20, 25)), stuck):
        fleet.request("DELETE", f"/v1/jobs/{job_id}")
    jobs = [fleet.ended(queued[priority]) for priority in (2, 1, 0, -1)]
    assert [job["state"] for job in jobs] == ["succeeded"] * 4
    assert jobs == sorted(jobs, key=lambda job: job["started_at"])
    offers = dict(execute(fleet.database_url, "SELECT status, count(*) FROM dbos.workflow_status GROUP BY status"))
    assert offers["CANCELLED"] == 4  # the first void offer swept the others away

    fatal, next_in_line = (fleet.submit(PLAIN | {"m": m}, 1) for m in (13, 14))
    assert re.fullmatch("died 5 times in a row; .* was killed by signal 9", fleet.ended(fatal)["error"])
    assert fleet.ended(next_in_line)["state"] == "succeeded"


def test_a_backup_restores_kernels_and_the_queue(fleet, postgres, tmp_path):
    with serving(Settings.of(tmp_path, fleet.database_url)) as api:
        api.register("lost with its host")
        kernel_id, queued = api.tune(draft=True)["kernel_id"], api.submit(PLAIN).json()["id"]
        cubin = api.http.get(f"/v1/kernels/{kernel_id}/binary").content
    dump, original, fleet.database_url = tmp_path / "dump", fleet.database_url, postgres.database()
    subprocess.run([program("pg_dump"), "--format=custom", f"--file={dump}", original], check=True)
    subprocess.run([program("pg_restore"), "--no-owner", f"--dbname={fleet.database_url}", dump], check=True)

    fleet.add_gpu()
    with serving(Settings.of(tmp_path, fleet.database_url)) as api:
        assert api.http.get(f"/v1/kernels/{kernel_id}/binary").content == cubin
        assert api.http.get(f"/v1/jobs/{queued}", params={"wait": 120}).json()["state"] == "succeeded"


def test_compose_needs_a_password_and_is_valid_with_one():
    def config(**variables):
        command = ["docker-compose", "config", "--quiet"]
        return subprocess.run(command, cwd=ROOT, env=environment(**variables), capture_output=True, text=True)

    refused = config(POSTGRES_PASSWORD="")
    assert (refused.returncode != 0, "POSTGRES_PASSWORD" in refused.stderr) == (True, True)
    accepted = config(POSTGRES_PASSWORD="chosen")
    assert accepted.returncode == 0, accepted.stderr


def test_the_commands_of_compose_serve_a_draft_and_drain(postgres, tmp_path):
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    with Fleet(tmp_path, postgres.database()) as fleet:
        variables = {"GEMMSMITH_DATABASE_URL": fleet.database_url, "GEMMSMITH_DATA_DIR": str(tmp_path)}
        assert gemmsmith(*services["migrate"]["command"], **variables).returncode == 0
        token = gemmsmith("token", "create", "first", "--scope", "admin", **variables).stdout.strip()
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

"""Commands that wait for jobs: beside each other on one data folder, and through a server that falters."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import pytest
from in_process import SMALL, on_sqlite
from releases import SECOND
from support import COMMAND, environment, eventually

from gemmsmith import Client, GemmsmithError, InvalidInput
from gemmsmith.service.cli.jobs import JobOptions
from gemmsmith.service.cli.options import Connection
from gemmsmith.service.client import rest
from gemmsmith.service.server.embedded import embedded
from gemmsmith.service.store.tables import JobRow
from gemmsmith.service.workers.processes import local_workers
from gemmsmith.service.workers.worker import worker_id
from gemmsmith.tuner.workload.spec import Spec


def submit(client, m):
    return client.submit(SMALL | {"m": m}, arch="sm_90", budget={"trials": 1}).id


def test_a_command_that_leaves_cancels_only_the_jobs_that_nobody_else_wants(api):
    def states():
        return [api.job(job_id)["state"] for job_id in (own, shared, from_server, joined_by_server)]

    def give_up(client):
        work = [(Spec.parse(SMALL | {"m": m}), {"arch": "sm_90"}) for m in (1, 2, 3, 4)]
        with pytest.raises(GemmsmithError, match="still queued"):
            JobOptions(trials=1).run(client, work, bundled=False, timeout_s=0)

    from_server = api.submit(SMALL | {"m": 3}).json()["id"]
    with embedded(api.database.settings, workers=False) as staying:
        shared = submit(staying, 2)
        with embedded(api.database.settings, workers=False) as leaving:
            own, joined_by_server = submit(leaving, 1), submit(leaving, 4)
            api.submit(SMALL | {"m": 4})
            give_up(leaving)
        assert states() == ["cancelled", "queued", "queued", "queued"]
    assert states() == ["cancelled", "cancelled", "queued", "queued"]


@on_sqlite
def test_sigterm_cancels_a_commands_jobs(api):
    words = ["tune", "1..4096x72x64", "8x80x64", "8x88x64", "--draft", "--data-dir", api.database.settings.data_dir]
    with subprocess.Popen([*COMMAND, *words], env=environment()) as tune:
        eventually(lambda: api.count(JobRow) == 3)
        tune.terminate()
        tune.wait(60)
    states = {job["state"] for job in api.http.get("/v1/jobs").json()["items"]}
    assert ("cancelled" in states, states & {"queued", "running"}, tune.returncode) == (True, set(), 143)


@on_sqlite
def test_a_stopped_process_that_holds_a_worker_is_named(api):
    holding = "from gemmsmith.service.store.locks import file_lock; import os, pathlib, sys\n"
    holding += f"with file_lock(pathlib.Path(sys.argv[1])): os.kill(os.getpid(), {signal.SIGSTOP})"
    owner = subprocess.Popen(
        [sys.executable, "-c", holding, api.database.settings.data_dir / f"{worker_id(None)}.lock"]
    )
    try:
        os.waitpid(owner.pid, os.WUNTRACED)
        with (
            pytest.raises(GemmsmithError, match=f"process {owner.pid} is stopped"),
            local_workers(api.database, [None]),
        ):
            pass
    finally:
        owner.kill()
        owner.wait()


@on_sqlite
def test_jobs_are_listed_and_cancelled_however_long_tmpdir_is(api, tmp_path, monkeypatch):
    (long := tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    first, second = (api.submit(SMALL | {"m": m, "name": "[b]up"}).json()["id"] for m in (1, 2))
    assert f"{first} cancelled" in api.command("jobs", "cancel", first).stdout
    assert [json.loads(line)["id"] for line in api.command("jobs", "--json").stdout.splitlines()] == [second, first]
    table = api.command("jobs", "--state", "queued").stdout
    assert (first in table, second in table, "[b]up" in table, "none is running" in table) == (False, True, True, True)
    with pytest.raises(InvalidInput, match="no job has the id absent"):
        api.command("jobs", "cancel", second, "absent")
    assert api.job(second)["state"] == "queued"


@pytest.fixture
def faltering(api, monkeypatch):
    """Runs a command through a server that gives `answers` first, on a clock that only sleeping moves."""
    clock = SimpleNamespace(now=0.0, pauses=[])

    def sleep(seconds):
        clock.now += seconds
        clock.pauses += [seconds] if seconds else []

    monkeypatch.setattr(rest, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: clock.now))

    def run(answers, *words):
        def answer(request):
            if (given := next(answers, None)) == "down":
                raise httpx.ConnectError("refused")
            if given:
                return httpx.Response(given[0], headers={"Retry-After": given[1]})
            if request.method == "GET" and request.url.path.startswith("/v1/jobs/"):
                api.run(request.url.path.rpartition("/")[2])
            return api.forward(request)

        @contextmanager
        def opening(self, *, workers):
            yield Client("http://localhost", transport=httpx.MockTransport(answer))

        monkeypatch.setattr(Connection, "open", opening)
        clock.pauses.clear()
        return api.command("tune", "8x72x64", "--draft", "--server=http://localhost", *words)

    clock.run = run
    return clock


@on_sqlite
def test_a_waiting_command_outlasts_a_full_queue_and_an_outage(faltering):
    result = faltering.run(iter([*[(429, "30")] * 5, None, *[(503, "5")] * 9, *["down"] * 9]))
    assert result.exit_code == 0 and "429" in result.stderr
    assert faltering.pauses[:14] == [30] * 5 + [5] * 9


@on_sqlite
def test_waiting_ends_at_the_timeout_and_at_once_for_a_server_that_never_answered(faltering):
    with pytest.raises(GemmsmithError, match="503"):
        faltering.run(iter([(503, "7")] * 99), "--timeout=20")
    assert faltering.pauses == [7, 7, 6]
    with pytest.raises(GemmsmithError, match="cannot reach"):
        faltering.run(iter(["down"] * 99))
    assert sum(faltering.pauses) == 3


def test_a_server_that_hangs_is_not_waited_for_long_past_the_timeout():
    def hang(request):
        limits.append(request.extensions["timeout"]["read"])
        raise httpx.ReadTimeout("timed out")

    limits, client = [], Client("http://localhost", transport=httpx.MockTransport(hang))
    client.keep_trying(0)
    for request in (lambda: submit(client, 1), lambda: client.job("slow", wait=1)):
        with pytest.raises(GemmsmithError, match="timed out"):
            request()
    assert limits == [10, 11]


@on_sqlite
def test_fetch_says_when_no_server_is_set(api, tmp_path, monkeypatch):
    monkeypatch.delenv("GEMMSMITH_SERVER", raising=False)
    lock = SECOND.folder / "sqlite" / "gemmsmith.lock"  # of another store
    with pytest.raises(InvalidInput, match="GEMMSMITH_SERVER"):
        api.command("fetch", f"--lock={lock}", f"--out={tmp_path / 'out'}", f"--cache-dir={tmp_path}")

"""What `tune` says of the time left, and what it leaves when it is stopped."""

import json
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
from in_process import SMALL, on_sqlite
from typer.testing import CliRunner

from gemmsmith import Client, load
from gemmsmith.service.cli import app
from gemmsmith.service.cli.options import Connection
from gemmsmith.service.client import progress
from gemmsmith.service.client.progress import Forecast
from gemmsmith.service.schemas import Job
from gemmsmith.tuner.bundle.index import INDEX

pytestmark = on_sqlite


@pytest.fixture
def tune(api, tmp_path, monkeypatch):
    """Tunes `up` and `down`, of which only those in `finishing` ever run. Then Ctrl-C comes, or nothing."""
    client = Client("http://localhost", transport=api.http._transport)
    look = client.job
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(Connection, "open", lambda self, workers: nullcontext(client))
    Path("layers.csv").write_text("name,m,n,k,dtype\nup,64,64,256,s8\ndown,64,128,256,s8\n")

    def run(finishing, *words, interrupted=False):
        def job(job_id, wait=0):
            if wait and look(job_id).name in finishing:
                api.run(job_id)
            elif wait and interrupted:
                raise KeyboardInterrupt
            return look(job_id)

        monkeypatch.setattr(client, "job", job)
        common = "tune layers.csv --arch sm_90 --trials 1 --json --out kernels --server http://localhost"
        return CliRunner().invoke(app, [*common.split(), *words])

    return run


@pytest.mark.parametrize(("words", "interrupted"), [((), True), (("--timeout", "0"), False)])
def test_a_stopped_tune_prints_and_bundles_what_is_finished_and_names_the_rest(tune, words, interrupted):
    result = tune({"up"}, *words, interrupted=interrupted)
    assert result.exit_code != 0
    assert [json.loads(line)["name"] for line in result.stdout.splitlines()] == ["up"]
    assert "1/2 up: succeeded; about 0:0" in result.stderr and "kernels lacks down." in result.stderr
    assert list(load("kernels")) == ["up"]

    assert tune({"up", "down"}).exit_code == 0
    assert set(load("kernels")) == {"up", "down"}


def test_an_unfinished_bundle_is_never_empty_and_replaces_none(tune):
    assert "would lack up, down" in tune(set(), interrupted=True).stderr
    assert not Path("kernels").exists()
    tune({"up", "down"})
    before = Path("kernels", INDEX).read_bytes()
    assert "kernels was left as it is" in tune({"up"}, "--retune", interrupted=True).stderr
    assert Path("kernels", INDEX).read_bytes() == before


def test_the_time_left_weighs_each_job_by_its_size_and_follows_the_pace(api):
    large = {"m": "1..8192", "n": 128256, "k": 4096}
    small, large = (
        Job.model_validate(api.submit(workload, trials=30).json()) for workload in (large | {"n": 64}, large)
    )
    ended = [job.model_copy(update={"state": "succeeded"}) for job in (small, large)]
    forecast = Forecast([small, large])
    assert forecast.left_s([ended[0], large], 60) > 2 * forecast.left_s([small, ended[1]], 60)
    assert forecast.left_s([ended[0], large], 600) > 5 * forecast.left_s([ended[0], large], 60)
    assert forecast.left_s(ended, 60) == 0
    assert Forecast([ended[1], Job.model_validate(api.submit(SMALL).json())]).total < 2


@pytest.mark.parametrize("state", ["queued", "running"])
def test_with_no_terminal_a_line_comes_at_least_every_ten_seconds(api, monkeypatch, state):
    job, clock, lines = Job.model_validate(api.submit(SMALL).json()), SimpleNamespace(now=0), {0: ""}

    def look(job_id, wait):
        clock.now += 1
        return job.model_copy(update={"state": state if clock.now < 40 else "succeeded", "waiting_for": None})

    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(progress.errors, "print", lambda line: lines.update({clock.now: line}))
    progress.follow(SimpleNamespace(job=look), [job], names=["up"])
    assert all(5 < later - earlier <= 10 for earlier, later in pairwise(list(lines)[:-1]))
    assert lines[36].startswith(f"1/1 up: {state} at 0:00:36")

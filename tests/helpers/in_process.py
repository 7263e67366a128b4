"""The service in the test's own process, with the test in the place of the workers."""

from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass
from functools import cache, lru_cache

import httpx
import pytest
from fastapi.testclient import TestClient
from sqlalchemy import func, select
from stand_in import stand_in_gpu, stand_in_tuner
from typer.testing import CliRunner

from gemmsmith.service.cli import app
from gemmsmith.service.jobs import store
from gemmsmith.service.jobs.run import run_job
from gemmsmith.service.server.app import create_app
from gemmsmith.service.store import tokens
from gemmsmith.service.store.database import Database
from gemmsmith.service.store.tables import JobRow, WorkerRow
from gemmsmith.service.workers import membership
from gemmsmith.tuner.space.legal import build_space

H100, H200 = "Stand-in H100", "Stand-in H200"
SMALL = {"m": 64, "n": 64, "k": 256, "dtype": "s8"}
SLOW = ["*dp4a*"]  # no tensor cores, so any open search beats it

on_sqlite = pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)
on_postgresql = pytest.mark.parametrize("store_settings", ["postgresql"], indirect=True)


_space = cache(build_space)


def remembered_space(workload, target, intrinsics=()):
    """Most tests tune the same few workloads."""
    return copy(_space(workload, target, tuple(intrinsics)))


class Tuners(ExitStack):
    def __init__(self):
        super().__init__()
        self._made = {}

    def of(self, gpu=H100, **runner_options):
        if (key := (gpu, *runner_options.items())) not in self._made:
            self._made[key] = self.enter_context(stand_in_tuner(stand_in_gpu(gpu), **runner_options))
        return self._made[key]


@dataclass
class Api:
    http: TestClient
    database: Database
    tuners: Tuners

    def submit(self, workload=SMALL, trials=1, headers=None, **options):
        body = {"workload": workload, "arch": "sm_90", "budget": {"trials": trials}} | options
        return self.http.post("/v1/jobs", json=body, headers=headers)

    def job(self, job_id):
        return self.http.get(f"/v1/jobs/{job_id}").json()

    def run(self, job_id, tuner=None, worker="worker"):
        """Does what a worker does, if the job is queued, wherever it stands in the queue."""
        with self.database.transaction() as session:
            tuner = None if session.get(JobRow, job_id).draft else tuner or self.tuners.of()
            started = store.start(session, job_id, WorkerRow(id=worker, gpu=tuner and tuner.gpu.name))
            row = store.row_of(session, job_id)
        if started:
            run_job(self.database, row, tuner)
        return self.job(job_id)

    def tune(self, workload=SMALL, tuner=None, **options):
        response = self.submit(workload, **options)
        assert response.status_code == 202, response.text
        job = self.run(response.json()["id"], tuner)
        assert job["state"] == "succeeded", job
        return job

    def best(self, workload=SMALL, **parameters):
        return self.http.get("/v1/kernels/best", params=workload | parameters)

    def register(self, worker_id="worker", gpu=H100, arch="sm_90"):
        with self.database.transaction() as session:
            membership.join(session, WorkerRow(id=worker_id, host="test", gpu=gpu, arch=gpu and arch))

    def token(self, scope, name=None):
        """The headers of a new one."""
        with self.database.transaction() as session:
            return {"Authorization": f"Bearer {tokens.create(session, name or scope, scope)}"}

    def command(self, *words):
        return command(self.database.settings, *words)

    def forward(self, request):
        """For the `httpx.MockTransport` of a client."""
        response = self.http.send(request)
        return httpx.Response(response.status_code, content=response.content)

    def count(self, table):
        with self.database.transaction() as session:
            return session.scalar(select(func.count()).select_from(table))


@lru_cache(8)
def _service(settings, policy):
    """An app keeps no state, and a new one would compile its routes and its SQL again."""
    return create_app(Database(settings), policy)


@contextmanager
def serving(settings, tuners=None, policy=None):
    database = (service := _service(settings, policy)).state.database
    try:
        with TestClient(service, base_url="http://localhost", follow_redirects=False) as http:
            yield Api(http, database, tuners)
    finally:
        database.engine.dispose()


def command(settings, *words):
    """Runs it on that store, in this process, which saves a start-up. Raises what the command does."""
    store = [f"--data-dir={settings.data_dir}", f"--database-url={settings.database_url}"]
    return CliRunner().invoke(app, [*map(str, words), *store], catch_exceptions=False)


def problem(response, status):
    """The body of a refusal, which must be a problem document."""
    assert (response.status_code, response.headers["Content-Type"]) == (status, "application/problem+json")
    assert response.json()["status"] == status
    return response.json()

"""Reads beside a full queue, whose workers start, restart and die. Needs PostgreSQL's server programs.

    PYTHONPATH=tests/helpers python benchmarks/backlog.py

The workers are real processes that join, claim, beat and take over as any does. Their jobs only sleep and write
progress, since compiling would measure the cores. The three conditions take turns, so that noise falls on all.
Exits with 1 if a read failed, a job was lost, or a figure is past its target.
"""

import http.client
import json
import logging
import multiprocessing
import os
import random
import signal
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory
from types import SimpleNamespace

from fleet import Fleet
from load import fill
from postgres import Postgres, execute
from sqlalchemy import insert
from sqlalchemy.orm import configure_mappers
from stand_in import stand_in_gpu
from support import eventually

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.service.jobs import store
from gemmsmith.service.jobs.submit import submit
from gemmsmith.service.kernels import store as kernels
from gemmsmith.service.schemas import JobRequest
from gemmsmith.service.store import tokens
from gemmsmith.service.store.database import Database
from gemmsmith.service.store.settings import Settings
from gemmsmith.service.store.tables import JobRow, RequestRow, now
from gemmsmith.service.workers import processes, worker
from gemmsmith.tuner.space.draft import draft
from gemmsmith.tuner.workload.fields import Workload

JOBS, TOKENS, WORKERS, KERNELS = 21_500, 50, 16, 5_000  # so that over 20,000 stay queued
ROUNDS, SECONDS = 5, 8
READERS, READS_A_SECOND = 4, 50
SUBMISSIONS_A_SECOND = 4
JOB_S, FAULT_EVERY_S = 1.0, 0.5
FAULTS = {"kill": signal.SIGKILL, "restart": signal.SIGTERM, "drain": signal.SIGUSR1, "lose host": signal.SIGKILL}
CONDITIONS = "idle", "workers", "workers and submissions"
MAX_SLOWDOWN, MAX_IDLE_TRANSACTIONS = 5, 3

FORKS = multiprocessing.get_context("forkserver")  # a start then costs the database's work, and no imports
configure_mappers()


def sleep_through(database, job, _tuner):
    """In place of `run_job`."""
    ours = JobRow.attempt == job.attempt
    for trials in range(4):
        time.sleep(JOB_S / 4)
        with database.transaction() as session:
            store.change(session, job.id, ours, trials_done=trials, deaths=0)
    with database.transaction() as session:
        store.end(session, job.id, "succeeded", ours)


def work(settings, index):
    os.nice(10)  # a fleet's workers have cores of their own
    worker.run_job = sleep_through
    processes._work(settings, stand_in_gpu(index=index), lambda gpu: SimpleNamespace(gpu=gpu), "died", logging.ERROR)


class Workers:
    def __init__(self, settings):
        self._settings, self._running, self._chance = settings, {}, random.Random(1)
        self._indices, self._new_indices = list(range(WORKERS)), count(WORKERS)
        self.faults = Counter()

    def keep_up(self):
        for index in self._indices:
            if index not in self._running or not self._running[index].is_alive():
                self._running[index] = FORKS.Process(target=work, args=(self._settings, index))
                self._running[index].start()

    def disturb(self, seconds):
        """A lost host never comes back, so a peer must free its job. A new one takes its place."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.keep_up()
            time.sleep(FAULT_EVERY_S)
            index, fault = self._chance.choice(self._indices), self._chance.choice(list(FAULTS))
            if self._running[index].is_alive():
                os.kill(self._running[index].pid, FAULTS[fault])
                self.faults[fault] += 1
                if fault == "lose host":
                    self._indices[self._indices.index(index)] = next(self._new_indices)

    def stop(self):
        for process in self._running.values():
            process.terminate()
        for process in self._running.values():
            process.join()


def queue_jobs(database):
    """Copies of one job, with the turns that TOKENS tokens would get."""
    request = JobRequest(workload={"m": 1, "n": 64, "k": 64}, arch="sm_90")
    first = submit(database, request, tokens.Caller("first", "tune"))
    with database.transaction() as session:
        model = {column.name: getattr(store.row_of(session, first.id), column.name) for column in JobRow.__table__.c}
        asked = [
            {"requester": f"token {number % TOKENS}", "turn": 1 + number // TOKENS, "priority": 0, "created_at": now()}
            for number in range(JOBS - 1)
        ]
        session.execute(
            insert(JobRow), [model | own | {"id": f"j{n}", "open_key": None} for n, own in enumerate(asked)]
        )
        session.execute(insert(RequestRow), [own | {"job_id": f"j{n}", "command": ""} for n, own in enumerate(asked)])


def paced(url, headers, connections, rate, request):
    """Gives the kind, status and milliseconds of each request. Its time runs from when it was due, not sent."""

    def send(first):
        with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)) as connection:
            for number in range(first, rate * SECONDS, connections):
                time.sleep(max(0, (due := began + number / rate) - time.monotonic()))
                kind, *message = request(number)
                connection.request(*message, headers | {"Content-Type": "application/json"})
                (response := connection.getresponse()).read()
                yield kind, response.status, 1000 * (time.monotonic() - due)

    began = time.monotonic() + 0.05
    with ThreadPoolExecutor(connections) as pool:
        return [sample for share in pool.map(lambda first: list(send(first)), range(connections)) for sample in share]


def read(blob, number):
    if number % 2:
        return "blob", "GET", f"/v1/blobs/{blob}", None
    return "best", "GET", f"/v1/kernels/best?n=4096&k=4096&dtype=bf16&arch=sm_90&m={random.randint(1, KERNELS)}", None


def submission(round_number, number):
    body = {"workload": {"m": 1 + number, "n": 192 + 64 * round_number, "k": 64}, "arch": "sm_90"}
    return "submit", "POST", "/v1/jobs", json.dumps(body)


def states(url):
    return dict(execute(url, "SELECT state, count(*) FROM jobs GROUP BY state"))


def lost_jobs(url, workers, accepted):
    """Lets the workers finish every job that has started. Any other must then still be queued."""
    unfinished = f"SELECT 1 FROM jobs WHERE started_at < '{now()}' AND finished_at IS NULL"
    workers.keep_up()
    eventually(lambda: time.sleep(1) or not execute(url, unfinished), 120)
    held = "state = 'running' AND worker_id IN (SELECT id FROM workers)"
    return accepted - execute(url, f"SELECT count(*) FROM jobs WHERE state IN ('queued', 'succeeded') OR {held}")[0][0]


def idle_transactions(url, seconds=20):
    """Of one worker in a second, as PostgreSQL counts them."""
    server, _, name = url.rpartition("/")
    query = f"SELECT xact_commit + xact_rollback FROM pg_stat_database WHERE datname = '{name}'"
    time.sleep(12)  # for polling to slow down, and for every connection to report its past
    before = execute(f"{server}/postgres", query)[0][0]
    time.sleep(seconds)
    return (execute(f"{server}/postgres", query)[0][0] - before) / seconds / WORKERS


def measure(fleet, blob, workers, clients):
    """Gives the times by condition and kind of request, and the count of each status."""
    drive = partial(clients.submit, paced, fleet.urls[0], fleet.headers)
    times, statuses = defaultdict(list), Counter()
    for round_number in range(-1, ROUNDS):
        for condition in CONDITIONS if round_number >= 0 else CONDITIONS[2:]:  # one warms every process up
            running = [drive(READERS, READS_A_SECOND, partial(read, blob))]
            if "submissions" in condition:
                running.append(drive(4, SUBMISSIONS_A_SECOND, partial(submission, round_number)))
            if "workers" in condition:
                workers.disturb(SECONDS)
            for kind, status, milliseconds in (sample for future in running for sample in future.result()):
                statuses[status] += 1
                times[condition, kind] += [milliseconds] * (round_number >= 0)
            workers.stop()
    return times, statuses


def report(times):
    """Gives the greatest slowdown of a read's p99."""
    p99 = {key: quantiles(samples, n=100)[-1] for key, samples in times.items()}
    slowdowns = {
        (condition, kind): p99[condition, kind] / p99["idle", kind] for condition, kind in p99 if kind != "submit"
    }
    for key, samples in sorted(times.items()):
        against = f", {slowdowns[key]:.1f} times idle" if key in slowdowns else ""
        print(f"{', '.join(key)}: {len(samples)} sent, median {median(samples):.1f} ms, p99 {p99[key]:.1f} ms{against}")
    return max(slowdowns.values())


def main():
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # by which the fork server finds this module
    FORKS.set_forkserver_preload([Path(__file__).stem, "psycopg", "sqlalchemy.dialects.postgresql.psycopg"])
    with ExitStack() as stack:
        scratch, postgres = Path(stack.enter_context(TemporaryDirectory())), stack.enter_context(Postgres())
        database = Database(Settings.of(scratch, url := postgres.migrated_database()))
        fill(database, KERNELS)
        queue_jobs(database)
        execute(url, "VACUUM ANALYZE")
        fleet = stack.enter_context(Fleet(scratch, url))
        with database.transaction() as session:
            blob = kernels.save(
                session, draft(Workload.parse({"m": 64, "n": 64, "k": 64}), ARCHS["sm_90"])
            ).cubin_sha256
            fleet.headers = {"Authorization": f"Bearer {tokens.create(session, 'benchmark', 'tune')}"}
        fleet.add_api(["serve", "--no-workers", f"--max-queued={2 * JOBS}"])
        fleet.get("/healthz")
        stack.callback((workers := Workers(database.settings)).stop)

        times, statuses = measure(fleet, blob, workers, stack.enter_context(ProcessPoolExecutor(2, FORKS)))
        slowdown = report(times)
        print(f"statuses: {dict(statuses)}; faults: {dict(workers.faults)}; jobs: {states(url)}", flush=True)

        lost = lost_jobs(url, workers, JOBS + statuses[202])
        ((again,),) = execute(url, "SELECT sum(attempt) FROM jobs")
        print(f"jobs were queued again {again} times, and {lost} were lost")
        execute(url, "UPDATE jobs SET arch = 'sm_80' WHERE state = 'queued'")  # which leaves the workers idle
        print(f"an idle worker makes {(rate := idle_transactions(url)):.2f} transactions a second")
        print(f"load average: {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores")
    whole = statuses.keys() == {200, 202} and not lost
    sys.exit(not (whole and slowdown < MAX_SLOWDOWN and rate < MAX_IDLE_TRANSACTIONS))


if __name__ == "__main__":
    main()

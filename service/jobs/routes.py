"""/v1/jobs"""

import asyncio
import time
from collections.abc import Collection
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from sqlalchemy import select

from gemmsmith.service.http.requester import Requester
from gemmsmith.service.http.web import Cursor, Db, Limit, page
from gemmsmith.service.jobs import requesters, store
from gemmsmith.service.jobs.submit import submit
from gemmsmith.service.schemas import OPEN_STATES, Job, JobRequest, JobTrial, Page, State, Text
from gemmsmith.service.store.batching import Batcher
from gemmsmith.service.store.database import Database
from gemmsmith.service.store.tables import JobRow

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

MAX_WAIT_S = 600


def openness_reader(database: Database) -> Batcher[str, bool]:
    """However many callers are waiting, they cost one query at a time."""

    def load(job_ids: Collection[str]) -> dict[str, bool]:
        with database.reading() as connection:
            query = select(JobRow.id).where(JobRow.id.in_(job_ids), JobRow.state.in_(OPEN_STATES))
            still_open = set(connection.scalars(query))
        return {job_id: job_id in still_open for job_id in job_ids}

    return Batcher(load)


@router.post("", status_code=202, responses={200: {"model": Job, "description": "Already tuned"}})
def submit_job(body: JobRequest, request: Request, response: Response, database: Db, caller: Requester) -> Job:
    """The same request joins the open job."""
    job = submit(database, body, caller, request.app.state.command)
    response.status_code = 202 if job.state in OPEN_STATES else 200
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return job


@router.get("")
def list_jobs(
    database: Db, state: State | None = None, requester: Text | None = None, limit: Limit = 100, cursor: Cursor = None
) -> Page[Job]:
    """Newest first."""
    filters = {name: value for name, value in (("state", state), ("requester", requester)) if value}
    with database.transaction() as session:
        jobs = store.newest(session, limit + 1, cursor, **filters)
        return page(jobs, limit, lambda job: job.id)


@router.get("/{job_id}")
async def get_job(
    job_id: Text, request: Request, database: Db, wait: Annotated[float, Query(ge=0, le=MAX_WAIT_S)] = 0
) -> Job:
    """Answers when the job ends, after `wait` seconds, or when the server is told to stop."""

    def read() -> Job:
        with database.transaction() as session:
            return store.present(session, store.row_of(session, job_id))

    state, deadline = request.app.state, time.monotonic() + wait
    while time.monotonic() < deadline and not state.stopping() and await state.open_jobs.get(job_id):
        await asyncio.sleep(0.1)
    return await run_in_threadpool(read)


@router.delete("/{job_id}")
def cancel_job(job_id: Text, database: Db, caller: Requester) -> Job:
    """Withdraws the caller's request, and cancels the job if that was the last. An admin cancels it for everyone."""
    return requesters.cancel(database, job_id, caller)


@router.get("/{job_id}/trials")
def list_trials(job_id: Text, database: Db, limit: Limit = 1000, cursor: Cursor = None) -> Page[JobTrial]:
    with database.transaction() as session:
        store.row_of(session, job_id)
        return page(store.trials(session, job_id, limit + 1, cursor), limit, lambda t: f"{t.m}-{t.number}")

"""/v1/jobs"""

import asyncio
import time
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from gemmsmith.service.jobs import store
from gemmsmith.service.jobs.submit import submit
from gemmsmith.service.schemas import OPEN_STATES, Job, JobRequest, JobTrial, Page, State, Text
from gemmsmith.service.web import Cursor, Db, Limit, page

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

MAX_WAIT_S = 600


@router.post("", status_code=202, responses={200: {"model": Job, "description": "Already tuned"}})
def submit_job(body: JobRequest, request: Request, response: Response, database: Db) -> Job:
    """The same request joins the open job."""
    job = submit(database, request.app.state.queue, body)
    response.status_code = 202 if job.state in OPEN_STATES else 200
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return job


@router.get("")
def list_jobs(database: Db, state: State | None = None, limit: Limit = 100, cursor: Cursor = None) -> Page[Job]:
    """Newest first."""
    with database.transaction() as session:
        jobs = store.newest(session, limit + 1, cursor, **({"state": state} if state else {}))
        return page(jobs, limit, lambda job: job.id)


@router.get("/{job_id}")
async def get_job(job_id: Text, database: Db, wait: Annotated[float, Query(ge=0, le=MAX_WAIT_S)] = 0) -> Job:
    """Answers when the job ends, or after `wait` seconds."""

    def read() -> Job:
        with database.transaction() as session:
            return store.present(session, store.row_of(session, job_id))

    deadline = time.monotonic() + wait
    while (job := await run_in_threadpool(read)).state in OPEN_STATES and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    return job


@router.delete("/{job_id}")
def cancel_job(job_id: Text, database: Db) -> Job:
    """Cancels it for all who joined it. A job that has ended stays as it is."""
    with database.transaction() as session:
        store.end(session, job_id, "cancelled")
        return store.present(session, store.row_of(session, job_id))


@router.get("/{job_id}/trials")
def list_trials(job_id: Text, database: Db, limit: Limit = 1000, cursor: Cursor = None) -> Page[JobTrial]:
    with database.transaction() as session:
        store.row_of(session, job_id)
        return page(store.trials(session, job_id, limit + 1, cursor), limit, lambda t: f"{t.m}-{t.number}")

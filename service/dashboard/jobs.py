"""The list of jobs, and the page of one."""

from collections.abc import Callable
from math import inf
from typing import Any, get_args

from fastapi import APIRouter, Request, Response

from gemmsmith.service.dashboard.pages import Paged, PageNumber, PageRoute, check_sort, redirect, render
from gemmsmith.service.dashboard.trials import TrialAnalysis
from gemmsmith.service.errors import NotFound
from gemmsmith.service.http.requester import Requester
from gemmsmith.service.http.web import Db
from gemmsmith.service.jobs import finals, outcomes, queries, requesters, store
from gemmsmith.service.jobs.submit import submit
from gemmsmith.service.kernels import results
from gemmsmith.service.schemas import OPEN_STATES, Filter, JobRequest, JobTrial, State, Text
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.fields import Workload

router = APIRouter(prefix="/jobs", route_class=PageRoute)

TRIAL_ORDERS: dict[str, Callable[[JobTrial], Any]] = {
    "number": lambda trial: trial.number,
    "time": lambda trial: trial.time_us or inf,
    "outcome": lambda trial: (trial.outcome == "ok", trial.outcome),
    "intrinsic": lambda trial: trial.schedule.intrinsic,
    "block": lambda trial: (trial.schedule.block_m, trial.schedule.block_n, trial.schedule.block_k),
    "warp": lambda trial: (trial.schedule.warp_m, trial.schedule.warp_n),
    "stages": lambda trial: trial.schedule.stages,
    "offsets": lambda trial: (trial.schedule.a_offset_factor, trial.schedule.b_offset_factor),
}


@router.get("")
def jobs_page(request: Request, database: Db, state: Filter = "", page: PageNumber = 1) -> Response:
    if state not in ("", *get_args(State)):
        raise InvalidInput("state", f"should be one of {', '.join(get_args(State))}")
    filters = {"state": state} if state else {}
    with database.transaction() as session:
        paged = Paged.fetch(
            page, lambda offset, limit: outcomes.listed(session, queries.newest(session, offset, limit, **filters))
        )
    return render(request, "jobs.html", paged=paged, state=state)


@router.get("/{job_id}")
def job_page(
    request: Request, database: Db, job_id: Text, m: int | None = None, sort: Text = "time", page: PageNumber = 1
) -> Response:
    check_sort(sort, TRIAL_ORDERS)
    with database.transaction() as session:
        row = store.row_of(session, job_id)
        job, gpu = store.present(session, row), outcomes.gpu_of(row)
        fields = {name: value for name, value in job.workload.items() if name != "name"}
        values = fields["m"] if isinstance(fields["m"], list) else [fields["m"]]
        if m is None:  # follows the search while it runs
            m = next((value for value in values if str(value) not in row.kernel_ids), values[0])
        if m not in values:
            raise NotFound(f"this job does not tune m = {m}")
        trials, final_us = store.trials(session, job_id, m=m), finals.times(session, job_id, m)
        kernels = results.by_id(session, [*row.kernel_ids.values(), *(span.kernel_id for span in job.spans)], gpu)
        winner = kernels.get(row.kernel_ids.get(str(m), ""))
        # The baseline runs after the search. Until then, its time is known only from an earlier race on this model.
        raced = winner or results.best_of(session, Workload.parse(fields | {"m": m}), row.arch, gpu)
        revoked = [kernel for kernel in kernels.values() if kernel.status == "revoked"]
        replacements = [
            (result, results.best_of(session, result.workload, result.arch, result.gpu)) for result in revoked
        ]
    study = TrialAnalysis(trials, winner.schedule if winner else None, final_us)
    return render(
        request,
        "job.html",
        job=job,
        function_id=row.function_id,
        gpus=sorted({kernel.gpu for kernel in kernels.values() if kernel.gpu}) or list(filter(None, [gpu])),
        kernels=kernels,
        replacements=replacements,
        live=job.state in OPEN_STATES,
        m=m,
        by_m={value: kernels.get(row.kernel_ids.get(str(value), "")) for value in values},
        limits={entry.kernel_id: entry.max_m for entry in job.dispatch},
        winner=winner,
        study=study,
        history=study.timed and study.history(raced),
        raced=raced,
        sort=sort,
        paged=Paged.cut(page, sorted(trials, key=TRIAL_ORDERS[sort.removeprefix("-")], reverse=sort.startswith("-"))),
    )


@router.post("/{job_id}/cancel")
def cancel(request: Request, database: Db, job_id: Text, caller: Requester) -> Response:
    goes_on = requesters.cancel(database, job_id, caller).state in OPEN_STATES
    return redirect(request, f"/jobs/{job_id}" + "?withdrawn=true" * goes_on)


@router.post("/{job_id}/retune")
def retune(request: Request, database: Db, job_id: Text, caller: Requester) -> Response:
    """The same request again, on a GPU even if it was a draft."""
    with database.transaction() as session:
        again = JobRequest.model_validate(store.row_of(session, job_id).request | {"retune": True, "draft": False})
    return redirect(request, f"/jobs/{submit(database, again, caller).id}")

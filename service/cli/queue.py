"""gemmsmith jobs"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from gemmsmith.service.cli.options import Connection, Json, option_groups
from gemmsmith.service.cli.output import print_table
from gemmsmith.service.console import errors
from gemmsmith.service.errors import ServiceError
from gemmsmith.service.schemas import OPEN_STATES, Job, State
from gemmsmith.tuner.errors import InvalidInput

if TYPE_CHECKING:
    from gemmsmith.service.client.rest import Client


@option_groups(connection=Connection)
def jobs(
    connection: Connection,
    action: Annotated[Literal["cancel"] | None, Argument(metavar="cancel", show_default=False)] = None,
    ids: Annotated[list[str] | None, Argument(metavar="ID...", show_default=False)] = None,
    state: Annotated[State | None, Option(help="List only these")] = None,
    requester: Annotated[str | None, Option(help="List only those of the token with this name")] = None,
    as_json: Json = False,
) -> None:
    """List the jobs, newest first. `jobs cancel ID...` withdraws your requests for those."""
    if action and (state or requester or not ids):
        raise InvalidInput(
            "cancel", "takes the ids of jobs, which `gemmsmith jobs` lists, and no --state or --requester"
        )
    with connection.open(workers=False) as client:
        found = _cancel(client, ids) if ids else list(client.jobs(state=state, requester=requester))
    if as_json or ids:
        for job in found:
            print(job.model_dump_json() if as_json else f"{job.id} {job.state}")
            if ids and job.state in OPEN_STATES:
                errors.print(f"Your request is withdrawn, but others still want {job.name}.")
    else:
        print_table(("id", "name", "requester", "state", "where", "trials", "created", "detail"), map(_cells, found))


def _cancel(client: "Client", ids: Sequence[str]) -> list[Job]:
    """Cancels none if one is unknown."""
    try:
        known = [client.job(job_id.strip().lower()) for job_id in ids]
    except ServiceError as error:
        if error.status == 404:
            raise InvalidInput("id", str(error)) from None
        raise
    return [client.cancel(job.id) for job in known]


def _cells(job: Job) -> list[str]:
    done, planned = job.progress.trials_done, job.progress.trials_planned
    return [
        job.id,
        job.name,
        job.requester or "–",
        f"queued, number {job.position}" if job.position else job.state,
        job.gpu or job.arch,
        "draft" if job.draft else f"{done}/{planned}" if planned else str(done),
        job.created_at.astimezone().strftime("%Y-%m-%d %H:%M"),
        job.error or (f"waiting for {job.waiting_for}" if job.waiting_for else ""),
    ]

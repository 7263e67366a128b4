"""Submits jobs and follows them, for the commands that tune."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Annotated

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from typer import Option

from gemmsmith.service.cli.options import Intrinsics
from gemmsmith.service.cli.output import errors
from gemmsmith.service.schemas import OPEN_STATES, Job
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.spec import Spec

if TYPE_CHECKING:
    from gemmsmith.service.client import Client


@dataclass(frozen=True)
class JobOptions:
    intrinsic: Intrinsics = None
    arch: Annotated[list[str] | None, Option(help="Such as sm_90; repeats")] = None
    gpu: Annotated[list[str] | None, Option(help="A model, as the workers spell it; repeats")] = None
    trials: Annotated[int | None, Option(help="Candidates for each M")] = None
    seconds: Annotated[float | None, Option(help="Search time for each M")] = None
    draft: Annotated[bool, Option("--draft", help="Compile a best guess, with no GPU")] = False
    retune: Annotated[bool, Option("--retune", help="Search even if a kernel is stored")] = False

    def submit(self, client: "Client", specs: Sequence[Spec], *, cancel_on_error: bool) -> list[tuple[Spec, Job]]:
        """A job for each function on each architecture and GPU that is named."""
        places = [*({"arch": each} for each in self.arch or ()), *({"gpu": each} for each in self.gpu or ())]
        if self.arch and self.gpu and len(self.arch) == 1:
            places = [{"arch": self.arch[0], "gpu": each} for each in self.gpu]
        options = {"intrinsics": self.intrinsic or [], "draft": self.draft, "retune": self.retune}
        budget = {"trials": self.trials, "seconds": self.seconds}
        submitted: list[tuple[Spec, Job]] = []
        try:
            for spec, place in product(specs, places or [{}]):
                submitted.append((spec, client.submit(spec.fields(), budget=budget, **place, **options)))
        except BaseException:
            for _, job in submitted if cancel_on_error else ():
                client.cancel(job.id)
            raise
        return submitted


def follow(client: "Client", jobs: Sequence[Job], timeout_s: float | None = None) -> list[Job]:
    """Shows progress until every job has ended, and returns them as they ended."""
    began, ended, told = time.monotonic(), [], set()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as progress:
        bar = progress.add_task("")
        for number, job in enumerate(jobs, 1):
            while job.state in OPEN_STATES:
                if timeout_s is not None and time.monotonic() - began > timeout_s:
                    raise GemmsmithError(f"{job.name} is still {job.state} after {timeout_s:g} s")
                if job.waiting_for and "none is running" in job.waiting_for and job.waiting_for not in told:
                    told.add(job.waiting_for)
                    errors.print(f"{job.name} is waiting for {job.waiting_for}")
                done, planned = job.progress.trials_done, job.progress.trials_planned or None
                progress.update(bar, description=f"{number}/{len(jobs)} {job.name}", completed=done, total=planned)
                job = client.job(job.id, wait=0.3)
            errors.print(f"{number}/{len(jobs)} {job.name}: {job.state}" + (f": {job.error}" if job.error else ""))
            ended.append(job)
    return ended

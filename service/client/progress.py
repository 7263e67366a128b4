"""Waits for jobs, and shows how far they are and how long they may yet take."""

import time
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from gemmsmith.service.console import errors
from gemmsmith.service.jobs.effort import expected_s, share_done
from gemmsmith.service.schemas import OPEN_STATES, Job
from gemmsmith.tuner.errors import GemmsmithError

if TYPE_CHECKING:
    from gemmsmith.service.client.rest import Client

TRUSTED_S = 5  # of work, that the expected pace counts for beside the pace so far
LOOK_AHEAD_S = 3  # between looks at the later jobs, which other GPUs may be running
QUIET_S = 8  # between lines, where there is no terminal to draw a bar on


class TimedOut(GemmsmithError):
    pass


class Forecast:
    def __init__(self, jobs: Sequence[Job]) -> None:
        self._expected = [expected_s(job) for job in jobs]
        self._before = self._done(jobs)
        self.total = sum(self._expected) - self._before

    def done(self, jobs: Sequence[Job]) -> float:
        """Of `total`."""
        return self._done(jobs) - self._before

    def left_s(self, jobs: Sequence[Job], elapsed_s: float) -> float:
        done = self.done(jobs)
        return (self.total - done) * (elapsed_s + TRUSTED_S) / (max(0, done) + TRUSTED_S)

    def _done(self, jobs: Sequence[Job]) -> float:
        return sum(seconds * share_done(job) for seconds, job in zip(self._expected, jobs, strict=True))


def follow(
    client: "Client",
    jobs: Sequence[Job],
    timeout_s: float | None = None,
    names: Sequence[str] = (),
    began: float | None = None,
) -> list[Job]:
    """Shows progress until every job has ended, and returns them as they ended. A joined job has another's name."""
    jobs, told, forecast = list(jobs), set(), Forecast(jobs)
    printed = time.monotonic()
    began = looked = began or printed

    def left() -> str:
        if not any(job.state in OPEN_STATES and not job.draft for job in jobs):
            return ""
        return f"about {timedelta(seconds=round(forecast.left_s(jobs, time.monotonic() - began)))} left"

    hidden = not (errors.is_terminal or errors.is_jupyter)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(
        *columns, TextColumn("{task.fields[left]}"), console=errors, transient=True, disable=hidden
    ) as progress:
        bar = progress.add_task("", total=forecast.total, left="")
        for index, name in enumerate(names or [job.name for job in jobs]):
            label = f"{index + 1}/{len(jobs)} {name}"
            while (job := jobs[index]).state in OPEN_STATES:
                if job.waiting_for and not job.waiting_for.startswith("its turn") and job.waiting_for not in told:
                    told.add(job.waiting_for)
                    errors.print(f"{name} is waiting for {job.waiting_for}")
                place = f"number {job.position} in the queue" if job.position else ""
                outlook = left() if job.state == "running" else place
                progress.update(bar, description=label, completed=forecast.done(jobs), left=outlook)
                if hidden and time.monotonic() - printed > QUIET_S:
                    printed = time.monotonic()
                    elapsed = timedelta(seconds=round(printed - began))
                    errors.print(f"{label}: {job.state} at {elapsed}" + (outlook and f"; {outlook}"))
                job = jobs[index] = client.job(job.id, wait=0.3)
                if job.state in OPEN_STATES and timeout_s is not None and time.monotonic() - began > timeout_s:
                    raise TimedOut(f"{name} is still {job.state} after {timeout_s:g} s")
                if time.monotonic() - looked > LOOK_AHEAD_S:
                    looked = time.monotonic()
                    _look_ahead(client, jobs, index + 1)
            errors.print(f"{label}: {job.state}" + (f": {job.error}" if job.error else left() and f"; {left()}"))
    return jobs


def _look_ahead(client: "Client", jobs: list[Job], first: int) -> None:
    """Jobs start in order, so those after a queued one have no news."""
    for index in range(first, len(jobs)):
        if jobs[index].state in OPEN_STATES:
            jobs[index] = client.job(jobs[index].id)
            if jobs[index].state == "queued":
                return

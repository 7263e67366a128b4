"""How long jobs take, for estimates of the time left."""

from contextlib import suppress

from gemmsmith.service.schemas import OPEN_STATES, Job
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.measure.pace import perfect_us
from gemmsmith.tuner.workload.spec import Spec

# Fitted on an H200 with 16 cores.
SECONDS_FOR_A_TRIAL = 0.02
SECONDS_FOR_AN_M = 0.55
LAUNCHES_FOR_AN_M = 500
SEARCH_SHARE = 0.5  # the rest is finals, certification and the sweep over M


def expected_s(job: Job) -> float:
    """On that machine. Scale it by the pace so far."""
    progress = job.progress
    seconds = SECONDS_FOR_AN_M * progress.workloads + SECONDS_FOR_A_TRIAL * (progress.trials_planned or 0)
    if not progress.trials_planned:
        seconds += (job.budget.seconds or 0) * progress.workloads
    with suppress(InvalidInput):  # a newer server's workload
        seconds += LAUNCHES_FOR_AN_M * sum(map(perfect_us, Spec.parse(job.workload).workloads)) / 1e6
    return seconds


def share_done(job: Job) -> float:
    """From 0 to 1. An M that was already stored takes no trials."""
    if job.state not in OPEN_STATES:
        return 1
    progress = job.progress
    concluded = progress.workloads_done / progress.workloads
    searched = min(1, progress.trials_done / progress.trials_planned) if progress.trials_planned else 0
    return SEARCH_SHARE * max(searched, concluded) + (1 - SEARCH_SHARE) * concluded

"""How long jobs take, for estimates of the time left and for tokens' limits."""

from collections.abc import Sequence
from math import inf

from gemmsmith.service.schemas import OPEN_STATES, Job, JobBudget
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.measure.pace import perfect_us
from gemmsmith.tuner.search.task import Budget
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.spec import Spec

# Fitted on an H200 with 16 cores.
SECONDS_FOR_A_TRIAL = 0.02
SECONDS_FOR_AN_M = 0.55
LAUNCHES_FOR_AN_M = 500
SEARCH_SHARE = 0.5  # the rest is finals, certification and the sweep over M


def tuning_s(workloads: Sequence[Workload], budget: JobBudget) -> float:
    """On that machine, for a function's values of M."""
    trials = Budget(**budget.model_dump()).trials_in_all([workload.m for workload in workloads])
    search_s = min(SECONDS_FOR_A_TRIAL * (trials or inf), (budget.seconds or inf) * len(workloads))
    return search_s + sum(SECONDS_FOR_AN_M + LAUNCHES_FOR_AN_M * perfect_us(workload) / 1e6 for workload in workloads)


def expected_s(job: Job) -> float:
    """Scale it by the pace so far."""
    try:
        return tuning_s(Spec.parse(job.workload).workloads, job.budget)
    except InvalidInput:  # a newer server's workload
        return SECONDS_FOR_AN_M * job.progress.workloads + SECONDS_FOR_A_TRIAL * (job.progress.trials_planned or 0)


def share_done(job: Job) -> float:
    """From 0 to 1. An M that was already stored takes no trials."""
    if job.state not in OPEN_STATES:
        return 1
    progress = job.progress
    concluded = progress.workloads_done / progress.workloads
    searched = min(1, progress.trials_done / progress.trials_planned) if progress.trials_planned else 0
    return SEARCH_SHARE * max(searched, concluded) + (1 - SEARCH_SHARE) * concluded

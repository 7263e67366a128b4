"""Runs the current certification on a kernel that was verified before, and acts on what it finds."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from gemmsmith.service.jobs.verdicts import judge, reason_for
from gemmsmith.service.workers.recheck_state import RecheckState
from gemmsmith.tuner.errors import Cancelled, GemmsmithError
from gemmsmith.tuner.manifest.format import Manifest
from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.search.tuning import Tuner


@dataclass
class Finding:
    outcome: Literal["passed", "failed", "unchecked"]
    reason: str = ""
    revoked: list[str] = field(default_factory=list)  # the ids of kernels
    retunes: list[str] = field(default_factory=list)  # the ids of jobs
    refusals: list[str] = field(default_factory=list)  # what the store should have done, and why it did not


def recheck(
    recheck_state: RecheckState, tuner: Tuner, kernel: Kernel, cancelled: Callable[[], bool] = lambda: False
) -> Finding:
    """Raises Cancelled, having recorded nothing."""
    try:
        verdict = judge(tuner, kernel, cancelled)
    except Cancelled:
        raise
    except GemmsmithError as error:
        return Finding("unchecked", str(error))
    if verdict.fault:
        return _revoke_and_retune(recheck_state, kernel.manifest, verdict.fault)
    recheck_state.record_pass(kernel.manifest, verdict.checks)
    return Finding("passed")


def _revoke_and_retune(recheck_state: RecheckState, failed: Manifest, fault: str) -> Finding:
    """Revokes every kernel with this cubin, since one compilation serves many values of M."""
    finding, reason, unserved = Finding("failed", fault), reason_for(fault), []
    try:
        if sharing := sorted(recheck_state.with_cubin_of(failed), key=lambda manifest: manifest.id == failed.id):
            named = sharing[-1].id  # the failed one itself, unless it came in a bundle that the store never saw
            recheck_state.revoke(
                named, reason if named == failed.id else f"has the cubin of {failed.id}, which {reason}"
            )
        finding.revoked = [manifest.id for manifest in sharing]
        unserved = [manifest for manifest in sharing if manifest.status == "verified"]
    except GemmsmithError as error:
        finding.refusals.append(f"not revoked: {error}")
    try:
        for workload in unserved:
            finding.retunes += [job_id for job_id in recheck_state.retune(workload) if job_id not in finding.retunes]
    except GemmsmithError as error:
        finding.refusals.append(f"no retune is queued: {error}")
    return finding

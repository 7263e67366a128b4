"""Runs today's certification on a kernel that was verified before, and acts on what it finds."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.service.workers.ledgers import Ledger
from gemmsmith.tuner.errors import Cancelled, GemmsmithError
from gemmsmith.tuner.manifest.format import CERTIFICATION, Manifest
from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.measure.sandbox import ChildLost
from gemmsmith.tuner.measure.trial import Verdict
from gemmsmith.tuner.search.tuning import Tuner
from gemmsmith.tuner.space.draft import draft

_OUT_OF_MEMORY = re.compile("out.?of.?memory", re.IGNORECASE)  # as CuPy and the driver spell it
_FAULT_CHARACTERS = 800  # leaves a reason within what a server accepts


@dataclass
class Finding:
    outcome: Literal["passed", "failed", "unchecked"]
    reason: str = ""
    revoked: list[str] = field(default_factory=list)  # the ids of kernels
    retunes: list[str] = field(default_factory=list)  # the ids of jobs
    refusals: list[str] = field(default_factory=list)  # what the store should have done, and why it did not


def recheck(ledger: Ledger, tuner: Tuner, kernel: Kernel, cancelled: Callable[[], bool] = lambda: False) -> Finding:
    """Raises Cancelled, having recorded nothing."""
    try:
        verdict = _judge(tuner, kernel, cancelled)
    except Cancelled:
        raise
    except GemmsmithError as error:
        return Finding("unchecked", str(error))
    if verdict.fault:
        return _condemn(ledger, kernel.manifest, verdict.fault)
    ledger.record_pass(kernel.manifest, verdict.checks)
    return Finding("passed")


def _judge(tuner: Tuner, kernel: Kernel, cancelled: Callable[[], bool]) -> Verdict:
    """A revocation is for good, so a crash or a hang counts only if it repeats and another kernel has neither."""
    with suppress(ChildLost):
        return tuner.certify(kernel, cancelled)
    try:
        return tuner.certify(kernel, cancelled)
    except ChildLost as loss:
        if _OUT_OF_MEMORY.search(str(loss)):
            raise
        if not _is_healthy(tuner, kernel.manifest, cancelled):
            raise GemmsmithError(f"{tuner.gpu.name} fails a new kernel too, so this proves nothing: {loss}") from None
        return Verdict(f"it {'hung' if loss.outcome == 'timeout' else 'crashed'} twice: {loss}")


def _is_healthy(tuner: Tuner, suspect: Manifest, cancelled: Callable[[], bool]) -> bool:
    """Asks with the suspect's own workload, since making its inputs may be what fails."""
    try:
        return not tuner.certify(draft(suspect.workload, ARCHS[suspect.arch]), cancelled).fault
    except ChildLost:
        return False


def _condemn(ledger: Ledger, failed: Manifest, fault: str) -> Finding:
    """Revokes every kernel with this cubin, since one compilation serves many values of M."""
    finding, unserved = Finding("failed", fault), []
    reason = f"failed certification {CERTIFICATION}: {fault[:_FAULT_CHARACTERS]}"
    try:
        # The failed one goes last: if this is cut short, it is still due, and the others are found again.
        for each in sorted(ledger.with_cubin_of(failed), key=lambda each: each.id == failed.id):
            ledger.revoke(each.id, reason if each.id == failed.id else f"has the cubin of {failed.id}, which {reason}")
            finding.revoked.append(each.id)
            unserved += [each] if each.status == "verified" else []
    except GemmsmithError as error:
        finding.refusals.append(f"not revoked: {error}")
    try:
        for each in unserved:
            finding.retunes += [job_id for job_id in ledger.retune(each) if job_id not in finding.retunes]
    except GemmsmithError as error:
        finding.refusals.append(f"no retune is queued: {error}")
    return finding

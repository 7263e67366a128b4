"""The current certification of a stored kernel, as a job and a recheck both run it."""

import re
from collections.abc import Callable
from contextlib import suppress

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.manifest.format import CERTIFICATION, Manifest
from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.measure.sandbox import ChildLost
from gemmsmith.tuner.measure.trial import Verdict
from gemmsmith.tuner.search.tuning import Tuner
from gemmsmith.tuner.space.draft import draft

_OUT_OF_MEMORY = re.compile("out.?of.?memory", re.IGNORECASE)  # as CuPy and the driver spell it
_FAULT_CHARACTERS = 800  # leaves a reason within what a server accepts


def judge(tuner: Tuner, kernel: Kernel, cancelled: Callable[[], bool]) -> Verdict:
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


def reason_for(fault: str) -> str:
    """Of the revocation of a kernel that failed."""
    return f"failed certification {CERTIFICATION}: {fault[:_FAULT_CHARACTERS]}"

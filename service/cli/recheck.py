"""gemmsmith recheck"""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit

from gemmsmith.service.cli.options import Connection, Json, option_groups
from gemmsmith.service.cli.serve import migrated
from gemmsmith.service.console import errors
from gemmsmith.service.store.settings import Settings
from gemmsmith.tuner.bundle.verify import kernels_in, read_bundle
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.manifest.format import Manifest
from gemmsmith.tuner.manifest.kernel import Kernel

if TYPE_CHECKING:
    from gemmsmith.service.workers.recheck import Finding
    from gemmsmith.service.workers.recheck_state import RecheckState
    from gemmsmith.tuner.search.tuning import Tuner

Subjects = dict[str, Kernel | None]  # by id, with the kernel itself if it came in a bundle
Tuners = dict[str, "Tuner | None"]  # by architecture; None if other processes own all such GPUs here


@option_groups(connection=Connection)
def recheck(
    connection: Connection,
    targets: Annotated[list[str] | None, Argument(metavar="ID|BUNDLE")] = None,
    as_json: Json = False,
) -> None:
    """Certify again the kernels that passed an older certification, or those named. Revokes those that fail."""
    tally: Counter[str] = Counter()
    with _state(connection) as state:
        subjects: Subjects = _named(state, targets) if targets else dict.fromkeys(state.older())
        if connection.server and not targets:
            count = len(subjects)
            summary = f"{count} kernels have yet to pass the current certification; idle workers run it."
            print(json.dumps({"outstanding": count}) if as_json else summary)
            return
        with _free_gpus(connection.settings()) as tuners:
            for manifest, finding in _findings(state, tuners, subjects):
                tally[finding.outcome] += 1
                print(_json(manifest, finding) if as_json else _line(manifest, finding), flush=True)
    errors.print(f"{tally['passed']} passed, {tally['failed']} failed, {tally['unchecked']} could not be checked here.")
    if tally["failed"]:
        raise Exit(1)


@contextmanager
def _state(connection: Connection) -> Iterator["RecheckState"]:
    from gemmsmith.service.client.recheck_state import ServerRecheckState
    from gemmsmith.service.workers.recheck_state import DatabaseRecheckState

    if connection.server:
        with connection.open(workers=False) as client:
            yield ServerRecheckState(client)
    else:
        database = migrated(connection.settings())
        yield DatabaseRecheckState(database)


def _named(state: "RecheckState", targets: Sequence[str]) -> Subjects:
    subjects: Subjects = {}
    for target in targets:
        if os.path.exists(target):  # noqa: PTH110  Path's raises for a name that is too long
            subjects |= kernels_in(target, read_bundle(Path(target)))
        elif re.fullmatch("[0-9a-f]+", kernel_id := target.strip().lower()) and state.manifest(kernel_id):
            subjects.setdefault(kernel_id)
        else:
            raise InvalidInput(target, "is neither the id of a stored kernel nor a bundle's folder or archive")
    return subjects


@contextmanager
def _free_gpus(settings: Settings) -> Iterator[Tuners]:
    """Owns one GPU of each architecture, as a worker would."""
    from gemmsmith.service.workers.processes import owning, usable_gpus
    from gemmsmith.tuner.search.tuning import Tuner

    tuners: Tuners = {}
    with ExitStack() as stack:
        for gpu in usable_gpus():
            if not tuners.setdefault(gpu.arch):
                try:
                    stack.enter_context(owning(settings, gpu, wait=False))
                except BlockingIOError:
                    continue
                tuners[gpu.arch] = stack.enter_context(Tuner(gpu))
        yield tuners


def _findings(state: "RecheckState", tuners: Tuners, subjects: Subjects) -> Iterator[tuple[Manifest, "Finding"]]:
    from gemmsmith.service.workers.recheck import Finding, recheck

    for kernel_id, bundled in subjects.items():
        stored = state.manifest(kernel_id)  # only now, since it may share the cubin of one that has just failed
        if not (manifest := bundled.manifest if bundled else stored):
            continue  # it has just been collected, or revoked for a lost manifest
        if stored and stored.status == "revoked":
            yield manifest, Finding("failed", stored.notes[0])
        elif manifest.status == "draft":
            yield manifest, Finding("unchecked", "it is a draft; tune its workload to get a verified kernel")
        elif manifest.arch not in tuners:
            yield manifest, Finding("unchecked", f"this machine has no GPU of {manifest.arch}")
        elif tuner := tuners[manifest.arch]:
            yield manifest, recheck(state, tuner, bundled or state.kernel(manifest))
        else:
            yield manifest, Finding("unchecked", "a worker owns the GPU; it rechecks older stored kernels when idle")


def _json(manifest: Manifest, finding: "Finding") -> str:
    subject = {"id": manifest.id, "arch": manifest.arch, "workload": manifest.workload.fields()}
    return json.dumps(subject | asdict(finding))


def _line(manifest: Manifest, finding: "Finding") -> str:
    w = manifest.workload
    return "\n  ".join(
        [
            f"{finding.outcome:9} {manifest.id} {w.m}×{w.n}×{w.k}" + (f": {finding.reason}" if finding.reason else ""),
            *(f"revoked {kernel_id}" for kernel_id in finding.revoked),
            *(f"queued a retune, job {job_id}" for job_id in finding.retunes),
            *finding.refusals,
        ]
    )

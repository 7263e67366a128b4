"""Submits jobs, for the commands that tune."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Annotated

from typer import Option

from gemmsmith.service.cli.options import Intrinsics
from gemmsmith.service.client.pinning import Place
from gemmsmith.service.client.progress import follow
from gemmsmith.service.console import errors
from gemmsmith.service.schemas import Job
from gemmsmith.tuner.errors import GemmsmithError, InvalidInput
from gemmsmith.tuner.workload.spec import Spec

if TYPE_CHECKING:
    from gemmsmith.service.client.rest import Client

Submitted = list[tuple[Spec, Job]]
Timeout = Annotated[float | None, Option(min=0, help="Seconds to wait for tuning, and for a server that falters")]


@dataclass(frozen=True)
class JobOptions:
    intrinsic: Intrinsics = None
    arch: Annotated[list[str] | None, Option(help="Such as sm_90; repeats")] = None
    gpu: Annotated[list[str] | None, Option(help="A model, as the workers spell it; repeats")] = None
    trials: Annotated[int | None, Option(help="Candidates for each M")] = None
    seconds: Annotated[float | None, Option(help="Search time for each M")] = None
    draft: Annotated[bool, Option("--draft", help="Compile a best guess, with no GPU")] = False
    retune: Annotated[bool, Option("--retune", help="Search even if a kernel is stored")] = False

    def places(self) -> list[Place]:
        """Each architecture and GPU that is named. A lone architecture is that of the GPUs."""
        from gemmsmith.service.catalogue import checked_arch

        archs = [{"arch": name} for name in dict.fromkeys(checked_arch(name).name for name in self.arch or ())]
        gpus = [{"gpu": name} for name in dict.fromkeys(self.gpu or ())]
        return [archs[0] | gpu for gpu in gpus] if gpus and len(archs) == 1 else [*archs, *gpus]

    def run(
        self,
        client: "Client",
        work: Iterable[tuple[Spec, Place]],
        *,
        bundled: bool,
        timeout_s: float | None = None,
        on_submit: Callable[[Submitted], None] = lambda submitted: None,
    ) -> Submitted:
        """Returns the jobs as they ended. If it gives up, jobs on a server go on, since others may have joined them."""
        began, tell = time.monotonic(), cache(errors.print)  # each message once
        client.keep_trying(timeout_s, lambda failure: tell(f"Waiting for the server: {failure}"))
        submitted = [(spec, self._submit(client, spec, place)) for spec, place in work]
        jobs, names = [job for _, job in submitted], [spec.name for spec, _ in submitted]
        if bundled:
            _refuse_shared_arch(jobs)
        on_submit(submitted)
        ended = follow(client, jobs, timeout_s, names, began)
        return [(spec, job) for (spec, _), job in zip(submitted, ended, strict=True)]

    def _submit(self, client: "Client", spec: Spec, place: Place) -> Job:
        return client.submit(
            spec.fields(),
            arch=place.get("arch"),
            gpu=place.get("gpu"),
            intrinsics=self.intrinsic or (),
            budget={"trials": self.trials, "seconds": self.seconds},
            draft=self.draft,
            retune=self.retune,
        )


def attached(places: Sequence[Place]) -> bool:
    """Whether this machine has a GPU, and one for each place."""
    from gemmsmith.service.workers.processes import usable_gpus

    here = [{"arch": gpu.arch, "gpu": gpu.name} for gpu in usable_gpus()]
    return all(any(place.items() <= place_here.items() for place_here in here) for place in places or [{}])


def check_succeeded(ended: Submitted) -> None:
    if failed := [spec.name for spec, job in ended if job.state != "succeeded"]:
        raise GemmsmithError(f"{len(failed)} of {len(ended)} jobs did not succeed: {', '.join(failed)}")


def _refuse_shared_arch(jobs: Sequence[Job]) -> None:
    gpus: dict[str, str | None] = {}
    for job in jobs:
        if gpus.setdefault(job.arch, job.gpu) != job.gpu:
            raise InvalidInput("--gpu", f"a bundle picks kernels by architecture, so name only one GPU of {job.arch}")

"""From workloads to loaded functions, through the local store or a server. Only tuning imports this."""

import os
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

from gemmsmith.service.bundles.limits import check_bundle
from gemmsmith.service.bundles.lines import lines_of_job
from gemmsmith.service.client.models import ModelOutline, add_pages, whereabouts
from gemmsmith.service.client.progress import follow
from gemmsmith.service.client.rest import Client
from gemmsmith.service.console import errors
from gemmsmith.service.schemas import OPEN_STATES, Job
from gemmsmith.service.server.embedded import embedded
from gemmsmith.service.store.settings import Settings
from gemmsmith.service.workers.processes import usable_gpus
from gemmsmith.service.workers.subprocesses import subprocess_workers
from gemmsmith.tuner.bundle.load import load
from gemmsmith.tuner.bundle.names import DEFAULT_PREFIX
from gemmsmith.tuner.bundle.write import check_destination, holds_bundle, write_bundle
from gemmsmith.tuner.errors import GemmsmithError, InvalidInput
from gemmsmith.tuner.runtime.driver import Gpu
from gemmsmith.tuner.runtime.function import Function
from gemmsmith.tuner.workload.spec import Spec

Work = list[tuple[Spec, str | None]]  # each with an architecture, or None for the server's


class Obtained(NamedTuple):
    functions: dict[str, Function]  # by their specs' names
    failures: dict[str, str]  # why each other is missing


def obtain(
    specs: Sequence[Spec],
    devices: Collection[int] = (),
    *,
    out: str | PathLike[str] | None = None,
    server: str | None = None,
    trials: int | None = None,
    seconds: float | None = None,
    model: ModelOutline | None = None,
) -> Obtained:
    """For the GPUs with these indices, or else the first. Raises if every job fails.

    With a `model`, the jobs take the names of its layers, and it gets a page in the dashboard.
    """
    if not specs:
        if out is not None:
            raise InvalidInput("out", "the model has no layer that a kernel can serve, so there is no bundle to write")
        return Obtained({}, {})
    server, gpus = server or _variable("SERVER"), _gpus(devices)
    if not gpus and not server:
        raise GemmsmithError("tuning needs an NVIDIA GPU, and there is none here; pass server=, or swap in a bundle")
    archs: list[str | None] = [*sorted({gpu.arch for gpu in gpus})] or [None]
    check_bundle(specs, len(archs), DEFAULT_PREFIX)
    if out is not None:
        check_destination(Path(out))
    work: Work = [(spec, arch) for spec in specs for arch in archs]

    with ExitStack() as stack:
        opened = Client(server, _variable("TOKEN")) if server else embedded(local_settings(), workers=False)
        client = stack.enter_context(opened)
        client.keep_trying(on_wait=lambda failure: errors.print(f"Waiting for the server: {failure}"))
        fields_of = model.job_fields if model else Spec.fields
        budget = {"trials": trials, "seconds": seconds}
        jobs = [client.submit(fields_of(spec), arch=arch, budget=budget) for spec, arch in work]
        if not server and not all(job.spans for job in jobs):
            torch.cuda.empty_cache()  # the workers need room beside the model
            stack.enter_context(subprocess_workers(local_settings(), gpus))
            # With no worker alive, the store answers with kernels whose spans were never raced.
            jobs = [client.submit(fields_of(spec), arch=arch, budget=budget) for spec, arch in work]
        if model:
            for path in add_pages(client, model, ((spec, job) for (spec, _), job in zip(work, jobs, strict=True))):
                errors.print(f"The model's page is {whereabouts(path, server)}")
        return _download(client, work, _ended(client, jobs), out)


def _variable(name: str) -> str | None:
    """The commands read the same ones."""
    return os.environ.get(f"GEMMSMITH_{name}") or None


def local_settings() -> Settings:
    data_dir = _variable("DATA_DIR")
    return Settings.of(Path(data_dir) if data_dir else None, _variable("DATABASE_URL"))


def _gpus(devices: Collection[int]) -> list[Gpu]:
    usable = usable_gpus()
    return [gpu for gpu in usable if gpu.index in devices] if devices else usable[:1]


def _ended(client: Client, jobs: list[Job]) -> list[Job]:
    running = [job for job in jobs if job.state in OPEN_STATES]
    ended = {job.id: job for job in follow(client, running)} if running else {}
    return [ended.get(job.id, job) for job in jobs]


def _download(client: Client, work: Work, jobs: list[Job], out: str | PathLike[str] | None) -> Obtained:
    ended = [(spec, job) for (spec, _), job in zip(work, jobs, strict=True)]
    failures = {
        spec.name: f"tuning {spec.name} {job.state}" + (f": {job.error}" if job.error else "")
        for spec, job in ended
        if job.state != "succeeded"
    }
    kernels = [line for spec, job in ended if spec.name not in failures for line in lines_of_job(spec, job)]
    if not kernels:
        raise GemmsmithError(next(iter(failures.values())))
    archive = client.blob(client.bundle(kernels=kernels, temporary=True).sha256)
    if out is not None:
        _keep(archive, Path(out), failures)
    with TemporaryDirectory(prefix="gemmsmith-") as folder:
        (path := Path(folder, "bundle.tar.gz")).write_bytes(archive)
        return Obtained(dict(load(path)), failures)


def _keep(archive: bytes, out: Path, missing: Collection[str]) -> None:
    """A bundle that lacks some functions never replaces one that may be in use."""
    if written := not (missing and holds_bundle(out)):
        write_bundle(archive, out)
    if missing:
        outcome = "lacks" if written else "was left as it is, since a new bundle would lack"
        errors.print(f"{out} {outcome} {', '.join(missing)}. What was finished is stored, and is not tuned again.")

"""gemmsmith tune"""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gemmsmith.service.cli.jobs import JobOptions, follow
from gemmsmith.service.cli.options import Connection, Json, option_groups, workload_fields
from gemmsmith.service.cli.output import errors, figure, print_table
from gemmsmith.service.imports.targets import read_targets
from gemmsmith.service.schemas import Job
from gemmsmith.tuner.bundle.files import bundle_files
from gemmsmith.tuner.errors import GemmsmithError, InvalidInput
from gemmsmith.tuner.kernel import Entry
from gemmsmith.tuner.manifest import Manifest

if TYPE_CHECKING:
    from gemmsmith.service.client import Client


@option_groups(options=JobOptions, fields=workload_fields, connection=Connection)
def tune(
    targets: Annotated[list[str], Argument(metavar="MxNxK|FILE...")],
    options: JobOptions,
    fields: dict[str, str],
    connection: Connection,
    out: Annotated[Path | None, Option(help="Write a bundle folder")] = None,
    as_json: Json = False,
) -> None:
    """Tune shapes or files of workloads, store the winners and print them."""
    specs, local = read_targets(targets, fields), not connection.server
    if local and not options.draft and not _has_gpu(options):
        if out:
            raise InvalidInput("--out", "there is no such GPU here, so kernels would be unverified; add --draft")
        errors.print("There is no such GPU here and no --server, so these are drafts: compiled, but never run.")
        options = replace(options, draft=True)

    with connection.open(workers=True) as client:
        submitted = options.submit(client, specs, cancel_on_error=local)
        try:
            jobs = follow(client, [job for _, job in submitted])
        except KeyboardInterrupt:
            for _, job in submitted if local else ():  # on a server, others may have joined them
                client.cancel(job.id)
            raise
        named = [(spec.name, job) for (spec, _), job in zip(submitted, jobs, strict=True)]
        _print(
            [(name, client.manifest(line.kernel_id), line.max_m) for name, job in named for line in job.dispatch],
            as_json,
        )
        if failed := [name for name, job in named if job.state != "succeeded"]:
            raise GemmsmithError(f"{len(failed)} of {len(jobs)} jobs did not succeed: {', '.join(failed)}")
        if out:
            _write_bundle(client, named, out)


def _has_gpu(options: JobOptions) -> bool:
    """Whether this machine has all that the options name."""
    from gemmsmith.service.catalogue import checked_arch
    from gemmsmith.tuner.driver import attached_gpus

    gpus, archs = attached_gpus(), {checked_arch(each).name for each in options.arch or ()}
    return bool(gpus) and archs <= {gpu.arch for gpu in gpus} and set(options.gpu or ()) <= {gpu.name for gpu in gpus}


def _print(results: list[tuple[str, Manifest, int]], as_json: bool) -> None:
    if as_json:
        for name, manifest, max_m in results:
            print(json.dumps({"name": name, "dispatch_max_m": max_m} | manifest.model_dump(mode="json")))
    elif results:
        headings = "name", "M×N×K", "arch", "status", "µs", "cuBLASLt µs", "speedup", "schedule", "id"
        print_table(headings, (_row(name, manifest) for name, manifest, _ in results))


def _row(name: str, manifest: Manifest) -> list[str]:
    w, speedup = manifest.workload, manifest.speedup
    return [
        name,
        f"{w.m}×{w.n}×{w.k}",
        manifest.arch,
        manifest.status + (", stale" if manifest.stale else ""),
        figure(manifest.time_us),
        figure(manifest.baseline_us),
        figure(speedup, "{:.2f}×") + (" (cuBLASLt is faster)" if speedup and speedup < 1 else ""),
        manifest.schedule.describe(),
        manifest.id,
    ]


def _write_bundle(client: "Client", named: list[tuple[str, Job]], out: Path) -> None:
    functions: dict[str, list[Entry]] = {}
    for name, job in named:
        entries = [Entry(client.kernel(client.manifest(line.kernel_id)), line.max_m) for line in job.dispatch]
        functions.setdefault(name, []).extend(entries)
    for path, data in bundle_files(functions).items():
        (out / path).parent.mkdir(parents=True, exist_ok=True)
        (out / path).write_bytes(data)

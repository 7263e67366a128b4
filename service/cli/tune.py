"""gemmsmith tune"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gemmsmith.service.bundles.limits import check_bundle
from gemmsmith.service.bundles.lines import lines_of_job
from gemmsmith.service.cli.imports import ModelOptions
from gemmsmith.service.cli.jobs import JobOptions, Submitted, Timeout, attached, check_succeeded
from gemmsmith.service.cli.lock import Prefix
from gemmsmith.service.cli.models import add_pages
from gemmsmith.service.cli.options import Connection, Json, option_groups, workload_fields
from gemmsmith.service.cli.output import figure, print_table
from gemmsmith.service.cli.spans import name_losses, print_spans, verdict
from gemmsmith.service.client.progress import TimedOut
from gemmsmith.service.console import errors
from gemmsmith.service.imports.files import Imported
from gemmsmith.service.models.schemas import Engine
from gemmsmith.tuner.bundle.names import DEFAULT_PREFIX
from gemmsmith.tuner.bundle.write import check_destination, holds_bundle, write_bundle
from gemmsmith.tuner.errors import GemmsmithError, InvalidInput
from gemmsmith.tuner.manifest.format import Manifest
from gemmsmith.tuner.manifest.span import between

if TYPE_CHECKING:
    from gemmsmith.service.client.rest import Client


@option_groups(options=JobOptions, model=ModelOptions, fields=workload_fields, connection=Connection)
def tune(
    targets: Annotated[list[str], Argument(metavar="MxNxK|FILE...")],
    options: JobOptions,
    model: ModelOptions,
    fields: dict[str, str],
    connection: Connection,
    out: Annotated[Path | None, Option(help="Write a bundle: a folder, or a file named *.tar.gz")] = None,
    prefix: Prefix = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Tune shapes or files of workloads, store the winners and print them."""
    files: dict[str, Imported] = {}
    specs, places, local = model.read(targets, fields, into=files), options.places(), not connection.server
    prefix = prefix or DEFAULT_PREFIX
    if out:
        check_destination(out)
        check_bundle(specs, len(places), prefix)
    if local and not options.draft and not attached(places):
        if out:
            raise InvalidInput("--out", "there is no such GPU here, so kernels would be unverified; add --draft")
        errors.print("There is no such GPU here and no --server, so these are drafts: compiled, but never run.")
        options = replace(options, draft=True)

    with connection.open(workers=True) as client:
        submitted: Submitted = []

        def note(jobs: Submitted) -> None:
            submitted.extend(jobs)
            add_pages(client, connection.server, files, Engine.of(model.engine, model.tp, model.ep), jobs)

        def finish(ended: Submitted) -> None:
            _print(ended, client.manifest, as_json)
            if out:
                _write(client, ended, out, prefix)

        work = product(specs, places or [{}])
        try:
            ended = options.run(client, work, bundled=bool(out), timeout_s=timeout, on_submit=note)
        except (KeyboardInterrupt, TimedOut):
            client.keep_trying(0)
            with suppress(GemmsmithError):  # why it stopped matters more
                finish([(spec, client.job(job.id)) for spec, job in submitted])
            raise
        finish(ended)
        check_succeeded(ended)


def _write(client: "Client", ended: Submitted, out: Path, prefix: str) -> None:
    """The functions that are finished. A bundle that lacks some never replaces one that a build may be using."""
    missing = dict.fromkeys(spec.name for spec, job in ended if job.state != "succeeded")
    kernels = [line for spec, job in ended if spec.name not in missing for line in lines_of_job(spec, job)]
    written = kernels and not (missing and holds_bundle(out))
    if written:
        write_bundle(client.blob(client.bundle(kernels=kernels, prefix=prefix, temporary=True).sha256), out)
    if missing:
        outcome = "lacks" if written else "was left as it is, since a new bundle would lack"
        errors.print(f"{out} {outcome} {', '.join(missing)}. What was finished is stored, and is not tuned again.")


def _print(ended: Submitted, manifest_of: Callable[[str], Manifest], as_json: bool) -> None:
    rows = []
    for spec, job in ended:
        above = 0
        for line in job.dispatch:
            manifest = manifest_of(line.kernel_id)
            spans = [span.model_dump() for span in between(job.spans, above, manifest.workload.m)]
            above = manifest.workload.m
            if as_json:
                own = {"name": spec.name, "dispatch_max_m": line.max_m, "spans": spans}
                print(json.dumps(own | manifest.model_dump(mode="json")))
            else:
                rows.append(_row(spec.name, manifest))
    if rows:
        print_table(("name", "M×N×K", "arch", "status", "µs", "cuBLASLt µs", "speedup", "schedule", "id"), rows)
        print_spans((spec.name, job.spans) for spec, job in ended)
    for spec, job in ended:
        name_losses(spec.name, job.spans, [workload.m for workload in spec.workloads])


def _row(name: str, manifest: Manifest) -> list[str]:
    w = manifest.workload
    return [
        name,
        f"{w.m}×{w.n}×{w.k}",
        manifest.arch,
        manifest.status + (", stale" if manifest.stale else ""),
        figure(manifest.time_us),
        figure(manifest.baseline_us),
        verdict(manifest.speedup),
        manifest.schedule.describe(),
        manifest.id,
    ]

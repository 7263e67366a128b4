"""gemmsmith tune"""

import json
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gemmsmith.service.cli.bundles import Prefix, check_bundle
from gemmsmith.service.cli.imports import ModelOptions
from gemmsmith.service.cli.jobs import JobOptions, attached, check_succeeded
from gemmsmith.service.cli.options import Connection, Json, option_groups, workload_fields
from gemmsmith.service.cli.output import errors, figure, print_table
from gemmsmith.tuner.bundle.names import DEFAULT_PREFIX
from gemmsmith.tuner.bundle.write import check_destination, write_bundle
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.manifest import Manifest


@option_groups(options=JobOptions, model=ModelOptions, fields=workload_fields, connection=Connection)
def tune(
    targets: Annotated[list[str], Argument(metavar="MxNxK|FILE...")],
    options: JobOptions,
    model: ModelOptions,
    fields: dict[str, str],
    connection: Connection,
    out: Annotated[Path | None, Option(help="Write a bundle: a folder, or a file named *.tar.gz")] = None,
    prefix: Prefix = None,
    as_json: Json = False,
) -> None:
    """Tune shapes or files of workloads, store the winners and print them."""
    specs, places, local = model.read(targets, fields), options.places(), not connection.server
    prefix = prefix or DEFAULT_PREFIX
    if out:
        check_destination(out)
        check_bundle(specs, places, prefix)
    if local and not options.draft and not attached(places):
        if out:
            raise InvalidInput("--out", "there is no such GPU here, so kernels would be unverified; add --draft")
        errors.print("There is no such GPU here and no --server, so these are drafts: compiled, but never run.")
        options = replace(options, draft=True)

    with connection.open(workers=True) as client:
        ended = options.run(client, product(specs, places or [{}]), local=local, bundled=bool(out))
        lines = [(spec.name, line) for spec, job in ended for line in job.dispatch]
        _print([(name, client.manifest(line.kernel_id), line.max_m) for name, line in lines], as_json)
        check_succeeded(ended)
        if out:
            kernels = [{"name": name, "id": line.kernel_id, "max_m": line.max_m} for name, line in lines]
            write_bundle(client.blob(client.bundle(kernels=kernels, prefix=prefix).sha256), out)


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

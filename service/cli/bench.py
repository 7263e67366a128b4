"""gemmsmith bench"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gemmsmith.service.cli.jobs import JobOptions
from gemmsmith.service.cli.options import Connection, Intrinsics, Json, option_groups, workload_fields
from gemmsmith.service.cli.output import figure, print_table
from gemmsmith.service.console import errors
from gemmsmith.service.imports.targets import read_targets
from gemmsmith.tuner.bench.rows import Row, summary
from gemmsmith.tuner.errors import GemmsmithError, GpuError


@option_groups(fields=workload_fields, connection=Connection)
def bench(
    targets: Annotated[list[str], Argument(metavar="MxNxK|FILE...")],
    fields: dict[str, str],
    connection: Connection,
    intrinsic: Intrinsics = None,
    peers: Annotated[bool, Option(help="Also race Triton and other libraries, if PyTorch is installed")] = True,
    rival: Annotated[
        Path | None,
        Option(exists=True, dir_okay=False, help="A Python file whose moe(x, w1, w2, weights, ids) also races"),
    ] = None,
    chart: Annotated[Path | None, Option(help="Draw the speedups into this SVG file")] = None,
    as_json: Json = False,
) -> None:
    """Race the stored kernels afresh on this machine's first GPU. Tunes those that are missing."""
    from gemmsmith.service.workers.processes import usable_gpus
    from gemmsmith.tuner.bench.chart import speedup_chart
    from gemmsmith.tuner.bench.rows import measure
    from gemmsmith.tuner.search.tuning import Tuner

    specs, gpus = read_targets(targets, fields), usable_gpus()
    if not gpus:
        raise GpuError("bench needs a GPU on this machine; `gemmsmith doctor` checks the set-up")
    with connection.open(workers=True) as client:
        work = [(spec, {"arch": gpus[0].arch}) for spec in specs]
        jobs = [job for _, job in JobOptions(intrinsic).run(client, work, bundled=False)]
        if failed := [job for job in jobs if job.state != "succeeded"]:
            raise GemmsmithError(f"{failed[0].name} could not be tuned: {failed[0].error or failed[0].state}")
        kernels = [
            (spec.name, client.kernel(client.manifest(line.kernel_id)))
            for spec, job in zip(specs, jobs, strict=True)
            for line in job.dispatch
        ]

    rows: list[Row] = []
    with Tuner(gpus[0]) as tuner:
        for name, kernel in kernels:
            rows.append(measure(tuner, name, kernel, peers=peers, rival=rival))
            if as_json:
                print(rows[-1].model_dump_json(), flush=True)
    if not as_json:
        headings = "name", "M×N×K", "µs", "cuBLASLt µs", "speedup", "kernel between", "TFLOP/s", "of roofline", "notes"
        print_table(headings, map(_cells, rows))
    errors.print(f"{gpus[0].name}: {summary(rows)}")
    if chart:
        chart.write_text(speedup_chart(rows), encoding="utf-8")


def _cells(row: Row) -> list[str]:
    notes = [f"{name} {time:.1f} µs" for name, time in row.peers_us.items()]
    notes += [f"against {row.baseline}"] if row.baseline not in (None, "cuBLASLt") else []
    notes += ["cuBLASLt is faster"] if row.speedup and row.speedup < 1 else []
    notes += ["another process was using the GPU"] if row.contended else []
    return [
        row.name,
        f"{row.m}×{row.n}×{row.k}",
        figure(row.time_us),
        figure(row.baseline_us),
        figure(row.speedup, "{:.2f}×"),
        figure(row.spaced_speedup, "{:.2f}×"),
        figure(row.tflops),
        figure(row.roofline_share, "{:.0%}"),
        "; ".join(notes),
    ]

"""The command line. A command imports what is slow to load only when it runs."""

import sys

import typer

from gemmsmith.service.cli import bench, bundles, doctor, gc, imports, intrinsics, recheck, serve, token, tune
from gemmsmith.tuner.errors import GemmsmithError, InvalidInput

app = typer.Typer(help="Tune GEMM kernels, and serve them.", no_args_is_help=True, add_completion=False)
app.command()(serve.serve)
app.command()(tune.tune)
app.command("import")(imports.import_)
app.command()(bundles.lock)
app.command()(bundles.fetch)
app.command()(intrinsics.intrinsics)
app.command()(bench.bench)
app.command()(recheck.recheck)
app.command()(doctor.doctor)
app.command()(serve.worker)
app.add_typer(token.app, name="token")
app.command()(gc.gc)
app.command()(serve.migrate)


def main() -> None:
    """Exits with 0, 1 for a failure, or 2 for bad input."""
    try:
        app(prog_name="gemmsmith")
    except GemmsmithError as error:
        print(f"gemmsmith: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidInput) else 1)

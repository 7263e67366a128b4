"""The command line. A command imports what is slow to load only when it runs."""

import atexit
import signal
import sys
from gc import freeze
from typing import Annotated

import typer

from gemmsmith.service.cli import (
    bench,
    copy,
    doctor,
    fetch,
    gc,
    imports,
    intrinsics,
    lock,
    queue,
    recheck,
    serve,
    token,
    tune,
)
from gemmsmith.service.cli.output import write_utf8
from gemmsmith.tuner.errors import GemmsmithError, InvalidInput

app = typer.Typer(
    help="Tune GEMM kernels, and serve them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_show_locals=False,  # which hold passwords and tokens
)
app.command()(serve.serve)
app.command()(tune.tune)
app.command("import")(imports.import_)
app.command()(lock.lock)
app.command()(fetch.fetch)
app.command()(fetch.push)
app.command()(queue.jobs)
app.command()(intrinsics.intrinsics)
app.command()(bench.bench)
app.command()(recheck.recheck)
app.command()(doctor.doctor)
app.command()(serve.worker)
app.add_typer(token.app, name="token")
app.command()(gc.gc)
app.command()(copy.copy)
app.command()(serve.migrate)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        from gemmsmith.tuner.manifest.versions import FORMAT

        print(f"gemmsmith {version('gemmsmith')}")
        print(f"manifests, bundles and locks: reads formats 1 to {FORMAT}; writes {FORMAT}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and its formats")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Exits with 0, 1 for a failure, or 2 for bad input."""
    write_utf8()
    atexit.register(freeze)  # or the last collections would walk every imported module, for most of a second
    for stop_signal in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop_signal) == signal.SIG_DFL:  # which it is not under nohup
            signal.signal(stop_signal, lambda number, _: sys.exit(128 + number))  # unwinds, as Ctrl-C does
    try:
        app(prog_name="gemmsmith")
    except GemmsmithError as error:
        print(f"gemmsmith: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidInput) else 1)

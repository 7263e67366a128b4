"""gemmsmith doctor"""

import json
from collections.abc import Callable

import typer

from gemmsmith.service.cli.options import Connection, Json, option_groups
from gemmsmith.service.cli.output import print_table
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.workload.fields import Workload

_PROBE = {"m": 64, "n": 64, "k": 64}


@option_groups(connection=Connection)
def doctor(connection: Connection, as_json: Json = False) -> None:
    """Check the compiler, the store or server, and each GPU. Having no GPU is not a failure."""

    def store() -> str:
        with connection.open(workers=False) as client:
            return (
                f"{connection.server or connection.settings().data_dir}, with {len(client.workers())} workers running"
            )

    checks: dict[str, Callable[[], str]] = {
        "compiler": _compiler,
        "server" if connection.server else "store": store,
        "gpu": _gpus,
    }
    results = []
    for name, check in checks.items():
        try:
            results.append((name, True, check()))
        except GemmsmithError as error:
            results.append((name, False, str(error)))
    if as_json:
        for name, passed, detail in results:
            print(json.dumps({"check": name, "ok": passed, "detail": detail}))
    else:
        print_table(
            ("check", "result", "detail"), ([name, "ok" if ok else "FAILED", text] for name, ok, text in results)
        )
    raise typer.Exit(0 if all(passed for _, passed, _ in results) else 1)


def _compiler() -> str:
    from gemmsmith.intrins.arch import ARCHS
    from gemmsmith.tuner.space.draft import draft

    return f"{draft(Workload.parse(_PROBE), ARCHS['sm_90']).manifest.provenance.compiler} built a kernel"


def _gpus() -> str:
    from gemmsmith.intrins.arch import ARCHS
    from gemmsmith.tuner.runtime.driver import attached_gpus, initialise
    from gemmsmith.tuner.search.tuning import Budget, Task, Tuner

    try:
        initialise()
    except GemmsmithError as error:
        return f"none ({error}): drafts, serving and fetching work, but measuring does not"
    for gpu in attached_gpus():
        if gpu.arch not in ARCHS:
            raise GemmsmithError(f"{gpu.name} is {gpu.arch}; the supported architectures are {', '.join(ARCHS)}")
        with Tuner(gpu) as tuner:
            tuner.tune(Task(Workload.parse(_PROBE), budget=Budget(trials=1)))
    return "verified a kernel on " + ", ".join(f"{gpu.name} ({gpu.arch})" for gpu in attached_gpus())

"""gemmsmith doctor"""

import json
from collections.abc import Callable, Sequence

import typer

from gemmsmith.service.cli.options import Connection, Json, option_groups
from gemmsmith.service.cli.output import print_table
from gemmsmith.service.cli.serve import migrated
from gemmsmith.service.client.urls import without_secrets
from gemmsmith.service.schemas import Worker
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.workload.fields import Workload

_PROBE = {"m": 64, "n": 64, "k": 64}


@option_groups(connection=Connection)
def doctor(connection: Connection, as_json: Json = False) -> None:
    """Check the compiler, each GPU, and the server or all of the store, which it mends. Having no GPU is no failure."""
    place, examine = ("server", _server) if connection.server else ("store", _store)
    checks: dict[str, Callable[[], str]] = {"compiler": _compiler, place: lambda: examine(connection), "gpu": _gpus}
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


def _server(connection: Connection) -> str:
    with connection.open(workers=False) as client:
        return f"{without_secrets(str(connection.server))}, with {_working(client.workers())}"


def _store(connection: Connection) -> str:
    from gemmsmith.service.server.audit import audit
    from gemmsmith.service.store import registry

    database = migrated(connection.settings())
    found = audit(database)
    faults = [f"{len(found.manifests)} manifests are damaged: {'; '.join(found.manifests)}"] * bool(found.manifests)
    if found.damaged:
        faults.append(f"{len(found.damaged)} of {found.blobs} blobs are damaged: {'; '.join(found.damaged)}")
    if faults:
        raise GemmsmithError(". ".join(faults))
    with database.transaction() as session:
        return f"{database.settings.data_dir}, with {_working(registry.alive(session))} and {found.blobs} blobs checked"


def _working(workers: Sequence[Worker]) -> str:
    if faults := [f"{worker.id} on {worker.host} cannot work: {worker.fault}" for worker in workers if worker.fault]:
        raise GemmsmithError("; ".join(faults))
    return f"{len(workers)} workers running"


def _compiler() -> str:
    from gemmsmith.intrins.arch import ARCHS
    from gemmsmith.tuner.space.draft import draft

    return f"{draft(Workload.parse(_PROBE), ARCHS['sm_90']).manifest.provenance.compiler} built a kernel"


def _gpus() -> str:
    from gemmsmith.intrins.arch import ARCHS, compatible_archs
    from gemmsmith.service.workers.processes import usable_gpus
    from gemmsmith.tuner.runtime.driver import attached_gpus, initialise
    from gemmsmith.tuner.search.task import Budget, Task
    from gemmsmith.tuner.search.tuning import Tuner

    try:
        initialise()
    except GemmsmithError as error:
        return f"none ({error}): drafts, serving and fetching work, but measuring does not"
    for gpu in attached_gpus():
        if not compatible_archs(gpu.arch):
            raise GemmsmithError(f"{gpu.name} is {gpu.arch}; the supported architectures are {', '.join(ARCHS)}")
    for gpu in usable_gpus():
        with Tuner(gpu) as tuner:
            tuner.tune(Task(Workload.parse(_PROBE), budget=Budget(trials=1)))
    return "verified a kernel on " + ", ".join(f"{gpu.name} ({gpu.arch})" for gpu in attached_gpus())

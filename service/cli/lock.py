"""gemmsmith lock"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gemmsmith.service.bundles.limits import check_bundle
from gemmsmith.service.cli.imports import ModelOptions
from gemmsmith.service.cli.jobs import JobOptions, Timeout, attached, check_succeeded
from gemmsmith.service.cli.lock_options import given_source, read_with_options, refuse_forgotten_options
from gemmsmith.service.cli.options import Connection, Json, option_groups, workload_fields
from gemmsmith.service.cli.spans import name_losses
from gemmsmith.service.client.lock import DEFAULT_PATH, Lock
from gemmsmith.service.client.pinned_bundle import (
    LostBundle,
    MissingKernel,
    restore,
    warn_if_temporary,
    warn_of_unusable_pins,
)
from gemmsmith.service.client.pinning import Pinning
from gemmsmith.service.console import errors
from gemmsmith.tuner.bundle.names import DEFAULT_PREFIX
from gemmsmith.tuner.bundle.verify import read_archive
from gemmsmith.tuner.errors import GemmsmithError, InvalidInput

LockPath = Annotated[Path, Option("--lock", help="The lock file")]
Prefix = Annotated[str | None, Option(help="Of the bundle's C names and files", show_default=DEFAULT_PREFIX)]


@option_groups(options=JobOptions, model=ModelOptions, fields=workload_fields, connection=Connection)
def lock(
    targets: Annotated[list[str], Argument(metavar="FILE...")],
    options: JobOptions,
    model: ModelOptions,
    fields: dict[str, str],
    connection: Connection,
    path: LockPath = DEFAULT_PATH,
    prefix: Prefix = None,
    update: Annotated[bool, Option("--update", help="Move every pin to the current best kernel")] = False,
    check: Annotated[bool, Option("--check", help="Only fail if the lock does not cover the files")] = False,
    forget: Annotated[bool, Option("--forget", help="Drop the options of import that the lock remembers")] = False,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Pin a kernel for each workload, tuning those that are missing, and write the lock file."""
    if check and update:
        raise InvalidInput("--check", "changes nothing, so it cannot go with --update")
    earlier = Lock.read(path) if path.exists() else None
    remembered = earlier.source if earlier and not forget else None
    specs, source = read_with_options(targets, given_source(targets, fields, model), remembered)
    if earlier and not (check or forget):
        refuse_forgotten_options(earlier, specs, source)
    places = options.places() or (list(earlier.places()) if earlier else [])
    prefix = prefix or (earlier.prefix if earlier else DEFAULT_PREFIX)
    check_bundle(specs, len(places), prefix)
    pinning = Pinning(specs, places, None if update else earlier)
    edited = bool(earlier and not update and _was_edited(earlier, connection))
    current = bool(earlier and earlier.prefix == prefix and not edited and pinning.is_current())

    if check:
        if edited:
            raise GemmsmithError(f"{path} was edited or merged; run `gemmsmith lock` without --check")
        if not earlier or earlier.prefix != prefix:
            raise GemmsmithError(f"there is no {path} with the prefix {prefix}; run `gemmsmith lock` without --check")
        if uncovered := pinning.uncovered():
            raise GemmsmithError(f"{path} does not cover {', '.join(uncovered)}; run `gemmsmith lock` without --check")
        locked = earlier
    elif earlier and current and not _bundle_is_lost(earlier, connection):
        locked = earlier
    else:
        if earlier and (changed := earlier.changed_by(specs)):
            errors.print(f"These now stand for other workloads than they did in the lock: {', '.join(changed)}")
        if earlier and not update and (current or earlier.checksum != earlier.actual_checksum()):
            with connection.open(workers=False) as client:
                pinning.drop_false_pins(client)
        work, local = list(pinning.work()), not connection.server
        if work and local and not options.draft and not attached([place for _, place in work]):
            raise InvalidInput("--server", "is needed, since there is no such GPU here; or pin drafts with --draft")
        with connection.open(workers=bool(work)) as client:
            ended = options.run(client, work, bundled=True, timeout_s=timeout)
            check_succeeded(ended)
            for spec, job in ended:
                pinning.add(client, spec, job)
            locked = pinning.finish(client, prefix)
    if not check:
        locked = locked.model_copy(update={"source": source if source.files and source.flags else None})
        if locked != earlier:
            locked.write(path)
    for name, function in locked.functions.items():
        name_losses(name, function.spans, [pin.m for pin in function.dispatch if not pin.filler])
    if bare := [
        name for name, function in locked.functions.items() if not function.spans and name not in locked.drafts()
    ]:
        errors.print(f"These have no spans, which `gemmsmith lock --update` adds: {', '.join(bare)}")
    report(locked, path, as_json)


def _was_edited(locked: Lock, connection: Connection) -> bool:
    """With no checksum only its bundle can tell. That is no reason to need a server, since `fetch` tells too."""
    if locked.checksum:
        return locked.checksum != locked.actual_checksum()
    if connection.server:
        with suppress(GemmsmithError), connection.open(workers=False) as client:
            return not locked.matches(read_archive(locked.sha256, client.blob(locked.sha256)))
    return False


def _bundle_is_lost(locked: Lock, connection: Connection) -> bool:
    """Has the store keep it, and make it again if need be. A lock that needs no work needs no server either."""
    try:
        with connection.open(workers=False) as client:
            client.keep_trying(0)
            warn_if_temporary(restore(client, locked))
            warn_of_unusable_pins(client, locked)
    except LostBundle:
        errors.print("The store has lost the lock's bundle, so the lock gets a new one of the same kernels.")
        return True
    except GemmsmithError as error:
        if connection.server and isinstance(error, MissingKernel):
            raise
        errors.print(f"Could not make sure that the lock's bundle is stored: {error}")
    return False


def report(locked: Lock, path: Path, as_json: bool) -> None:
    if drafts := locked.drafts():
        errors.print(f"These have drafts, which were compiled but never run: {', '.join(drafts)}")
    if as_json:
        print(json.dumps({"path": str(path), "sha256": locked.sha256, "functions": list(locked.functions)}))
    else:
        print(f"{path}: {len(locked.functions)} functions in the bundle {locked.sha256}")

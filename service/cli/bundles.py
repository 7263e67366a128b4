"""gemmsmith lock, gemmsmith fetch"""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from platformdirs import user_cache_path
from typer import Argument, Option

from gemmsmith.service.bundles.limits import check_bundle
from gemmsmith.service.cli.imports import ModelOptions
from gemmsmith.service.cli.jobs import JobOptions, Timeout, attached, check_succeeded
from gemmsmith.service.cli.lock_options import given_source, read_with_options, refuse_forgotten_options
from gemmsmith.service.cli.options import Connection, Json, option_groups, workload_fields
from gemmsmith.service.cli.spans import name_losses
from gemmsmith.service.client.cache import Cache
from gemmsmith.service.client.lock import DEFAULT_PATH, Lock
from gemmsmith.service.client.pinning import Pinning
from gemmsmith.service.console import errors
from gemmsmith.service.errors import ServiceError
from gemmsmith.tuner.bundle.names import DEFAULT_PREFIX
from gemmsmith.tuner.bundle.verify import read_archive
from gemmsmith.tuner.bundle.write import check_destination, write_bundle
from gemmsmith.tuner.errors import GemmsmithError, InvalidInput

if TYPE_CHECKING:
    from gemmsmith.service.client.rest import Client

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

    if check:
        if edited:
            raise GemmsmithError(f"{path} was edited or merged; run `gemmsmith lock` without --check")
        if not earlier or earlier.prefix != prefix:
            raise GemmsmithError(f"there is no {path} with the prefix {prefix}; run `gemmsmith lock` without --check")
        if uncovered := pinning.uncovered():
            raise GemmsmithError(f"{path} does not cover {', '.join(uncovered)}; run `gemmsmith lock` without --check")
        locked = earlier
    elif earlier and earlier.prefix == prefix and not edited and pinning.is_current():
        locked = earlier
    else:
        if earlier and (changed := earlier.changed_by(specs)):
            errors.print(f"These now stand for other workloads than they did in the lock: {', '.join(changed)}")
        if earlier and not update and earlier.checksum != earlier.actual_checksum():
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
    _report(locked, path, as_json)


def _was_edited(locked: Lock, connection: Connection) -> bool:
    """With no checksum only its bundle can tell. That is no reason to need a server, since `fetch` tells too."""
    if locked.checksum:
        return locked.checksum != locked.actual_checksum()
    if connection.server:
        with suppress(GemmsmithError), connection.open(workers=False) as client:
            return not locked.matches(read_archive(locked.sha256, client.blob(locked.sha256)))
    return False


@option_groups(connection=Connection)
def fetch(
    connection: Connection,
    path: LockPath = DEFAULT_PATH,
    out: Annotated[Path, Option(help="A folder, or a file named *.tar.gz")] = Path("kernels"),
    cache_dir: Annotated[Path | None, Option(envvar="GEMMSMITH_CACHE_DIR", help="Default: your cache folder")] = None,
    offline: Annotated[bool, Option("--offline", help="Use the cache alone, which knows of no revocation")] = False,
    allow_revoked: Annotated[bool, Option("--allow-revoked", help="Only warn of a revoked pin")] = False,
    as_json: Json = False,
) -> None:
    """Get exactly the bundle that the lock file pins."""
    check_destination(out)
    locked, cache = Lock.read(path), Cache(cache_dir or user_cache_path("gemmsmith"))
    archive = cache.get(locked.sha256)
    if not offline:
        with connection.open(workers=False) as client:
            try:
                archive = archive or client.blob(locked.sha256)
                _check_revocations(client, locked, allow_revoked)
            except ServiceError as error:
                if error.status != 404 or connection.server:
                    raise
                fault = f"or GEMMSMITH_SERVER is needed, since this machine's own store lacks what {path} pins"
                raise InvalidInput("--server", fault) from None
        try:
            cache.put(archive)
        except GemmsmithError as error:
            errors.print(f"The bundle is not cached: {error}")
    elif not archive:
        raise GemmsmithError(f"{cache.folder} has no whole copy of {locked.sha256}; fetch once without --offline")
    if not locked.matches(read_archive(locked.sha256, archive)):
        raise InvalidInput(str(path), "its pins are not those of its bundle; restore it, or run `gemmsmith lock FILE`")
    write_bundle(archive, out)
    _report(locked, out, as_json)


def _check_revocations(client: "Client", locked: Lock, allowed: bool) -> None:
    names = {pin.kernel_id: name for name, function in locked.functions.items() for pin in function.dispatch}
    revoked = [manifest for manifest in map(client.manifest, names) if manifest.status == "revoked"]
    for manifest in revoked:
        errors.print(f"{names[manifest.id]} pins {manifest.id}. {manifest.notes[0]}")
    if revoked and not allowed:
        raise GemmsmithError("a pin is revoked; replace it with `gemmsmith lock --update`, or add --allow-revoked")


def _report(locked: Lock, path: Path, as_json: bool) -> None:
    if drafts := locked.drafts():
        errors.print(f"These have drafts, which were compiled but never run: {', '.join(drafts)}")
    if as_json:
        print(json.dumps({"path": str(path), "sha256": locked.sha256, "functions": list(locked.functions)}))
    else:
        print(f"{path}: {len(locked.functions)} functions in the bundle {locked.sha256}")

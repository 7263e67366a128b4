"""gemmsmith fetch, gemmsmith push"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from platformdirs import user_cache_path
from typer import Argument, Option

from gemmsmith.service.cli.lock import LockPath, report
from gemmsmith.service.cli.options import Connection, Json, option_groups
from gemmsmith.service.client.cache import Cache
from gemmsmith.service.client.lock import DEFAULT_PATH, Lock
from gemmsmith.service.client.pinned_bundle import MissingKernel, download, revoked_pins
from gemmsmith.service.console import errors
from gemmsmith.tuner.bundle.index import INDEX, Index
from gemmsmith.tuner.bundle.verify import kernels_in, read_archive, refuse_suspects
from gemmsmith.tuner.bundle.write import check_destination, write_bundle
from gemmsmith.tuner.errors import GemmsmithError, InvalidInput

if TYPE_CHECKING:
    from gemmsmith.service.client.mirror import Mirror
    from gemmsmith.service.client.oci import Repository


@dataclass(frozen=True)
class FetchOptions:
    path: LockPath = DEFAULT_PATH
    origin: Annotated[
        str | None, Option("--from", metavar="URL", help="Take it from oci://, https:// or file://, with no server")
    ] = None
    cache_dir: Annotated[Path | None, Option(envvar="GEMMSMITH_CACHE_DIR", help="Default: your cache folder")] = None
    offline: Annotated[bool, Option("--offline", help="Use the cache alone, which knows of no revocation")] = False
    allow_revoked: Annotated[bool, Option("--allow-revoked", help="Only warn of a revoked pin")] = False

    def archive(self, locked: Lock, connection: Connection) -> bytes:
        """Has passed every check that can be made."""
        cache = Cache(self.cache_dir or user_cache_path("gemmsmith"))
        archive, revoked = cache.get(locked.sha256), list[str]()
        if self.offline:
            if not archive:
                fault = f"has no whole copy of {locked.sha256}; fetch once without --offline"
                raise GemmsmithError(f"{cache.folder} {fault}")
        elif self.origin is not None:
            origin = _origin(self.origin.strip())
            archive, revoked = archive or origin.pull(locked.sha256), _revoked_if_known(locked, connection)
        else:
            archive, revoked = self._from_service(locked, connection, archive)
        for message in revoked:
            errors.print(message)
        if revoked and not self.allow_revoked:
            raise GemmsmithError("a pin is revoked; replace it with `gemmsmith lock --update`, or add --allow-revoked")
        try:
            cache.put(archive)
        except GemmsmithError as error:
            errors.print(f"The bundle is not cached: {error}")
        if not locked.matches(files := read_archive(locked.sha256, archive)):
            fault = "its pins are not those of its bundle; restore it, or run `gemmsmith lock FILE`"
            raise InvalidInput(str(self.path), fault)
        refuse_suspects("bundle", Index.model_validate_json(files[INDEX]), kernels_in("bundle", files))
        return archive

    def _from_service(self, locked: Lock, connection: Connection, cached: bytes | None) -> tuple[bytes, list[str]]:
        try:
            with connection.open(workers=False) as client:
                return cached or download(client, locked), list(revoked_pins(client, locked))
        except MissingKernel:
            if connection.server:
                raise
            fault = f"or GEMMSMITH_SERVER is needed, or --from, since this machine's store lacks what {self.path} pins"
            raise InvalidInput("--server", fault) from None


@option_groups(options=FetchOptions, connection=Connection)
def fetch(
    options: FetchOptions,
    connection: Connection,
    out: Annotated[Path, Option(help="A folder, or a file named *.tar.gz")] = Path("kernels"),
    as_json: Json = False,
) -> None:
    """Get exactly the bundle that the lock file pins."""
    check_destination(out)
    locked = Lock.read(options.path)
    write_bundle(options.archive(locked, connection), out)
    report(locked, out, as_json)


@option_groups(options=FetchOptions, connection=Connection)
def push(
    url: Annotated[str, Argument(metavar="oci://REGISTRY/NAME[:TAG]")],
    options: FetchOptions,
    connection: Connection,
    as_json: Json = False,
) -> None:
    """Put the lock's bundle in an OCI registry, with Docker's credentials, for `fetch --from`."""
    from gemmsmith.service.client.oci import Repository

    repository, locked = Repository(url.strip()), Lock.read(options.path)
    reference = repository.push(options.archive(locked, connection), f"{locked.prefix}.tar.gz")
    print(json.dumps({"reference": reference, "sha256": locked.sha256}) if as_json else reference)


def _origin(url: str) -> "Repository | Mirror":
    match url.partition("://")[0]:
        case "oci":
            from gemmsmith.service.client.oci import Repository

            return Repository(url)
        case "https" | "http" | "file":
            from gemmsmith.service.client.mirror import Mirror

            return Mirror(url)
    raise InvalidInput("--from", "should start with oci://, https://, http:// or file://")


def _revoked_if_known(locked: Lock, connection: Connection) -> list[str]:
    """A build from a registry or a mirror must not need the server, but heeds one that answers."""
    if not connection.server:
        errors.print("Revocations were not checked, since no server is set.")
        return []
    revoked: list[str] = []
    try:
        with connection.open(workers=False) as client:
            for message in revoked_pins(client, locked):  # those found before a failure still count
                revoked.append(message)
    except GemmsmithError as error:
        errors.print(f"Revocations were not checked: {error}")
    return revoked

"""gemmsmith copy"""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit

from gemmsmith.service.cli.options import Json, Storage, option_groups
from gemmsmith.service.cli.serve import migrated
from gemmsmith.service.console import errors
from gemmsmith.service.store.settings import URL_FORMS, Settings
from gemmsmith.tuner.errors import GemmsmithError, InvalidInput

if TYPE_CHECKING:
    from gemmsmith.service.store.database import Database


@option_groups(storage=Storage)
def copy(
    url: Annotated[str, Argument(metavar="DATABASE_URL", help="Of the store to copy to")],
    storage: Storage,
    as_json: Json = False,
) -> None:
    """Merge this store's kernels, spans, bundles and revocations into another. It can be run again."""
    from gemmsmith.service.server.copying import copy_store

    source = storage.settings()
    if not url.strip():  # as from a variable that is not set
        raise InvalidInput("DATABASE_URL", f"should be {URL_FORMS}")
    try:
        target = Settings.of(source.data_dir, url.strip())
    except InvalidInput as error:
        raise InvalidInput("DATABASE_URL", error.problem) from None
    if target == source:
        raise InvalidInput("DATABASE_URL", "is the store to copy from; name that with --data-dir or --database-url")
    if (file := source.sqlite_file) and not file.exists():
        raise InvalidInput(str(file), "does not exist; name the store to copy from with --data-dir or --database-url")
    copied = copy_store(_opened("from", source), _opened("to", target))
    for reason in copied.left_out:
        errors.print(f"Left out: {reason}")
    if as_json:
        print(json.dumps(asdict(copied)))
    else:
        added = f"{copied.kernels} kernels, {copied.measurements} measurements, {copied.spans} spans"
        print(f"Added {added} and {copied.bundles} bundles, and revoked {copied.revocations} kernels.")
    if copied.left_out:
        raise Exit(1)


def _opened(direction: str, settings: Settings) -> "Database":
    try:
        return migrated(settings)
    except InvalidInput:
        raise
    except GemmsmithError as error:
        raise GemmsmithError(f"in the store to copy {direction}, {error}") from None

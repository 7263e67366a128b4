"""gemmsmith copy"""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Exit

from gemmsmith.service.cli.options import Json, Storage, option_groups
from gemmsmith.service.cli.serve import migrated
from gemmsmith.service.console import errors
from gemmsmith.service.store.settings import URL_FORMS, Settings
from gemmsmith.tuner.errors import InvalidInput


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
    copied = copy_store(migrated(source), migrated(target))
    for reason in copied.left_out:
        errors.print(f"Left out: {reason}")
    if as_json:
        print(json.dumps(asdict(copied)))
    else:
        added = f"{copied.kernels} kernels, {copied.measurements} measurements, {copied.spans} spans"
        print(f"Added {added} and {copied.bundles} bundles, and revoked {copied.revocations} kernels.")
    if copied.left_out:
        raise Exit(1)

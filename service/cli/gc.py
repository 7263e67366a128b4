"""gemmsmith gc"""

import json
from datetime import UTC, datetime, timedelta
from typing import Annotated

from typer import Option

from gemmsmith.service.cli.options import Json, Storage, option_groups
from gemmsmith.service.cli.serve import migrated


@option_groups(storage=Storage)
def gc(
    storage: Storage,
    days: Annotated[int, Option(min=0, max=36500, help="Keep whatever is younger than this")] = 30,
    as_json: Json = False,
) -> None:
    """Delete old trials, jobs and temporary bundles, and kernels that were never used. Print the store's size."""
    from gemmsmith.service.store.gc import collect
    from gemmsmith.service.store.size import Size

    database = migrated(storage.settings())
    collected = collect(database, datetime.now(UTC) - timedelta(days))
    with database.transaction() as session:
        size = Size.of(session)
    if as_json:
        print(json.dumps(collected._asdict() | size._asdict()))
    else:
        trials, kernels, jobs, bundles = collected
        print(f"Deleted {trials} trials, {kernels} kernels, {jobs} jobs and {bundles} temporary bundles.\n{size}")

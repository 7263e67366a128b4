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
    """Delete old trials, and kernels that lost their race. Never one that was served or bundled."""
    from gemmsmith.service.store.gc import collect

    collected = collect(migrated(storage.settings()), datetime.now(UTC) - timedelta(days))
    summary = f"Deleted {collected.trials} trials and {collected.kernels} kernels."
    print(json.dumps(collected._asdict()) if as_json else summary)

"""gemmsmith token"""

import json
from datetime import UTC, datetime, timedelta
from typing import Annotated

from typer import Argument, Option, Typer

from gemmsmith.service.cli.options import Json, Storage, option_groups
from gemmsmith.service.cli.output import print_table
from gemmsmith.service.cli.serve import migrated
from gemmsmith.service.console import errors
from gemmsmith.service.schemas import MAX_PRIORITY, Scope
from gemmsmith.tuner.errors import InvalidInput

app = Typer(help="Manage access. These work on the database, not through a server.", no_args_is_help=True)

Name = Annotated[str, Argument(help="Who or what holds it; jobs, logs and revocations show this")]
MaxPriority = Annotated[
    int | None, Option(min=-MAX_PRIORITY, max=MAX_PRIORITY, help="Lower any higher priority that it asks for to this")
]
GpuHours = Annotated[float | None, Option(help="The GPU time that its jobs may take in a day; inf for no limit")]


@app.command()
@option_groups(storage=Storage)
def create(
    name: Name,
    storage: Storage,
    scope: Annotated[Scope, Option(help="Each includes those before it")] = "read",
    days: Annotated[int | None, Option(min=1, max=36500, help="Expire after this many; by default never")] = None,
    max_priority: MaxPriority = None,
    gpu_hours: GpuHours = None,
    as_json: Json = False,
) -> None:
    """Make a token and print it, once. From the first on, every request needs one."""
    from gemmsmith.service.store import tokens

    with migrated(storage.settings()).transaction(lock="tokens") as session:
        secret = tokens.create(session, name, scope, datetime.now(UTC) + timedelta(days) if days else None)
        tokens.limit(session, name, max_priority, gpu_hours)
    print(json.dumps({"name": name, "scope": scope, "token": secret}) if as_json else secret)
    errors.print("Keep it now: only its hash is stored.")


@app.command("list")
@option_groups(storage=Storage)
def list_(storage: Storage, as_json: Json = False) -> None:
    """List the tokens, without their secrets."""
    from gemmsmith.service.store import tokens

    with migrated(storage.settings()).transaction() as session:
        entries = tokens.listing(session)
    if as_json:
        for entry in entries:
            print(json.dumps(entry))
    else:
        headings = ("name", "scope", "max priority", "GPU hours", "created", "expires", "revoked")
        print_table(headings, (["–" if value is None else str(value) for value in entry.values()] for entry in entries))


@app.command()
@option_groups(storage=Storage)
def limit(name: Name, storage: Storage, max_priority: MaxPriority = None, gpu_hours: GpuHours = None) -> None:
    """Change a token's limits, from its next request. Its open jobs stay as they are."""
    from gemmsmith.service.store import tokens

    if max_priority is None and gpu_hours is None:
        raise InvalidInput("limit", "needs --max-priority, --gpu-hours or both")
    with migrated(storage.settings()).transaction() as session:
        tokens.limit(session, name, max_priority, gpu_hours)


@app.command()
@option_groups(storage=Storage)
def revoke(name: Name, storage: Storage) -> None:
    """Revoke a token. Every server refuses it from its next request."""
    from gemmsmith.service.store import tokens

    with migrated(storage.settings()).transaction() as session:
        tokens.revoke(session, name)

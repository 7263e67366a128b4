"""gemmsmith token"""

import json
from typing import Annotated

from typer import Argument, Option, Typer

from gemmsmith.service.cli.options import Json, Storage, option_groups
from gemmsmith.service.cli.output import print_table
from gemmsmith.service.cli.serve import migrated
from gemmsmith.service.console import errors
from gemmsmith.service.schemas import Scope

app = Typer(help="Manage access. These work on the database, not through a server.", no_args_is_help=True)

Name = Annotated[str, Argument(help="Who or what holds it; logs and revocations show this")]


@app.command()
@option_groups(storage=Storage)
def create(
    name: Name,
    storage: Storage,
    scope: Annotated[Scope, Option(help="Each includes those before it")] = "read",
    as_json: Json = False,
) -> None:
    """Make a token and print it, once. From the first on, every request needs one."""
    from gemmsmith.service.store import tokens

    with migrated(storage.settings()).transaction(lock="tokens") as session:
        secret = tokens.create(session, name, scope)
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
        print_table(("name", "scope", "created", "revoked"), ([v or "–" for v in entry.values()] for entry in entries))


@app.command()
@option_groups(storage=Storage)
def revoke(name: Name, storage: Storage) -> None:
    """Revoke a token. Every server refuses it from its next request."""
    from gemmsmith.service.store import tokens

    with migrated(storage.settings()).transaction() as session:
        tokens.revoke(session, name)

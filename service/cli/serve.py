"""gemmsmith serve"""

from typing import Annotated

from typer import Option

from gemmsmith.service.cli.options import Storage, option_groups
from gemmsmith.tuner.errors import InvalidInput


@option_groups(storage=Storage)
def serve(
    storage: Storage,
    host: Annotated[str, Option(help="The address to listen on")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
) -> None:
    """Serve the API, with a worker for each attached GPU. Migrates the database first."""
    import uvicorn

    from gemmsmith.service.app import create_app
    from gemmsmith.service.database import Database
    from gemmsmith.service.workers.processes import local_workers

    if host not in ("127.0.0.1", "::1", "localhost"):
        raise InvalidInput("--host", "the server has no access control, so it listens on loopback only")
    database = Database(storage.settings())
    database.migrate()
    with local_workers(database):
        uvicorn.run(create_app(database), host=host, port=port)

"""The options that commands share."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from gemmsmith.service.imports.targets import as_text
from gemmsmith.service.store.settings import Settings
from gemmsmith.tuner.workload.fields import FIELDS, Workload

if TYPE_CHECKING:
    from gemmsmith.service.client.rest import Client

Command = Callable[..., None]
Json = Annotated[bool, Option("--json", help="Print one JSON object a line")]
Intrinsics = Annotated[list[str] | None, Option("--intrinsic", metavar="GLOB", help="Only these intrinsics; repeats")]


@dataclass(frozen=True)
class Storage:
    data_dir: Annotated[Path | None, Option(envvar="GEMMSMITH_DATA_DIR", help="Default: your data folder")] = None
    database_url: Annotated[str | None, Option(envvar="GEMMSMITH_DATABASE_URL", help="Default: SQLite there")] = None

    def settings(self) -> Settings:
        return Settings.of(self.data_dir, self.database_url)


@dataclass(frozen=True)
class Connection(Storage):
    server: Annotated[str | None, Option(envvar="GEMMSMITH_SERVER", help="Work through this server")] = None
    token: Annotated[str | None, Option(envvar="GEMMSMITH_TOKEN", help="The server's bearer token")] = None

    def open(self, *, workers: bool) -> "AbstractContextManager[Client]":
        """Without a server, runs the service here for as long as the client is open."""
        if self.server:
            from gemmsmith.service.client.rest import Client

            return Client(self.server, self.token)
        from gemmsmith.service.server.embedded import embedded

        return embedded(self.settings(), workers=workers)


def workload_fields(**given: str | bool | None) -> dict[str, str]:
    """An option for each field of a workload. Gives those that were set, as text."""
    return {name: as_text(str(value)) for name, value in given.items() if value not in (None, False)}


def _field_option(name: str) -> inspect.Parameter:
    option = Option(f"--{name.replace('_', '-')}", rich_help_panel="Workload fields (docs/workloads.md)")
    flag = name in Workload.model_fields and Workload.model_fields[name].annotation is bool
    annotation: Any = Annotated[bool, option] if flag else Annotated[str | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=False if flag else None, annotation=annotation
    )


workload_fields.__signature__ = inspect.Signature([_field_option(name) for name in FIELDS])  # type: ignore[attr-defined]


def option_groups(**groups: Callable[..., object]) -> Callable[[Command], Command]:
    """Replaces each named parameter of a command by the options of a group, and passes it what the group returns."""
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**options: object) -> None:
            made = {name: groups[name](**{key: options.pop(key) for key in keys}) for name, keys in members.items()}
            command(**options, **made)

        own = [
            parameter for parameter in inspect.signature(command).parameters.values() if parameter.name not in groups
        ]
        every = [*own, *(parameter for parameters in members.values() for parameter in parameters.values())]
        run.__signature__ = inspect.Signature([parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in every])  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in every}
        return run

    return decorate

"""Gives each file that a command tunes its page in the dashboard."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from gemmsmith.service.cli.jobs import Submitted
from gemmsmith.service.client import models
from gemmsmith.service.client.models import LayerOutline, ModelOutline
from gemmsmith.service.console import errors
from gemmsmith.service.imports.files import Imported
from gemmsmith.service.imports.folders import CONFIG
from gemmsmith.service.imports.targets import as_text
from gemmsmith.service.models.schemas import Engine

if TYPE_CHECKING:
    from gemmsmith.service.client.rest import Client


def add_pages(
    client: "Client", server: str | None, files: Mapping[str, Imported], engine: Engine | None, submitted: Submitted
) -> None:
    """One for each file in each place."""
    for target, imported in files.items():
        layers = [LayerOutline(spec.name, spec.name, imported.counts.get(spec.name)) for spec in imported.specs]
        outline = ModelOutline(_title(target), layers, imported.reasons, engine)
        for path in models.add_pages(client, outline, submitted):
            errors.print(f"{target}: its page is {models.whereabouts(path, server)}")


def _title(target: str) -> str:
    """Every checkpoint's config has the same name, so it takes its folder's."""
    path = Path(as_text(str(Path(target).absolute())))
    return "standard input" if target == "-" else path.parent.name if path.name == CONFIG else path.name

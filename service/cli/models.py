"""Gives each file that a command tunes its page in the dashboard."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from gemmsmith.service.cli.jobs import Submitted
from gemmsmith.service.console import errors
from gemmsmith.service.imports.files import Imported
from gemmsmith.service.imports.folders import CONFIG
from gemmsmith.service.imports.targets import as_text
from gemmsmith.service.models.schemas import Layer, ModelRequest

if TYPE_CHECKING:
    from gemmsmith.service.client.rest import Client


def add_pages(client: "Client", server: str | None, files: Mapping[str, Imported], submitted: Submitted) -> None:
    """One for each file in each place."""
    job_ids: dict[object, dict[str, str]] = defaultdict(dict)
    for spec, job in submitted:
        job_ids[job.arch, job.gpu][spec.name] = job.id
    for target, imported in files.items():
        for by_name in job_ids.values():
            names = [spec.name for spec in imported.specs]
            layers = [Layer(name=name, job_id=by_name[name], count=imported.counts.get(name)) for name in names]
            page = client.add_model(**ModelRequest.of(_title(target), layers, imported.reasons).model_dump())
            where = server.rstrip("/") + page if server else f"{page} of `gemmsmith serve`"
            errors.print(f"{target}: its page is {where}")


def _title(target: str) -> str:
    """Every checkpoint's config has the same name, so it takes its folder's."""
    path = Path(as_text(str(Path(target).absolute())))
    return "standard input" if target == "-" else path.parent.name if path.name == CONFIG else path.name

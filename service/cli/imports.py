"""gemmsmith import"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from typer import Argument, Option

from gemmsmith.models.reader import ENGINES
from gemmsmith.service.cli.options import Json, option_groups, workload_fields
from gemmsmith.service.imports import workload_csv
from gemmsmith.service.imports.targets import read_targets
from gemmsmith.tuner.workload.spec import Spec


@dataclass(frozen=True)
class ModelOptions:
    engine: Annotated[
        str | None, Option("--for", metavar="|".join(ENGINES), help="A model's functions, as this engine calls them")
    ] = None
    tp: Annotated[int, Option(min=1, help="Divide a model's layers among this many GPUs")] = 1
    fuse: Annotated[bool, Option("--fuse", help="Join a model's q, k and v, and its gate and up")] = False
    experts: Annotated[bool, Option("--experts", help="Make a model's experts one top_k workload")] = False
    ep: Annotated[int | None, Option(min=1, help="Divide its experts among this many GPUs; implies --experts")] = None

    def read(self, targets: Sequence[str], fields: Mapping[str, str], **how: Any) -> list[Spec]:
        """Takes the options of `read_targets`."""
        return read_targets(targets, fields, **how, **asdict(self))


@option_groups(model=ModelOptions, fields=workload_fields)
def import_(
    files: Annotated[list[str], Argument(metavar="FILE|FOLDER...")],
    model: ModelOptions,
    fields: dict[str, str],
    as_json: Json = False,
) -> None:
    """Print the workloads of a model, a trace or a table as workload CSV, and list the rows left out."""
    specs = model.read(files, fields, lenient=True)
    if as_json:
        for row in workload_csv.flat(specs):
            print(json.dumps(row))
    else:
        print(workload_csv.write(specs), end="")

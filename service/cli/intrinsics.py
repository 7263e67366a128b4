"""gemmsmith intrinsics"""

from typing import Annotated

from typer import Argument, Option

from gemmsmith.service.cli.options import Intrinsics, Json, option_groups, workload_fields
from gemmsmith.service.cli.output import print_table
from gemmsmith.service.imports.targets import read_targets


@option_groups(fields=workload_fields)
def intrinsics(
    fields: dict[str, str],
    shape: Annotated[str | None, Argument(metavar="[MxNxK]", help="Say which apply to this workload")] = None,
    arch: Annotated[str | None, Option(help="Such as sm_90")] = None,
    intrinsic: Intrinsics = None,
    as_json: Json = False,
) -> None:
    """List the instructions: all, those of a --dtype or --arch, or for a workload with why each does not apply."""
    from gemmsmith.service.catalogue import entries

    found = entries(read_targets([shape], fields)[0].workloads[0].fields() if shape else fields, arch, intrinsic or ())
    if as_json:
        for entry in found:
            print(entry.model_dump_json())
        return
    rows = (
        [
            entry.name,
            entry.min_arch,
            " ".join(f"{operand}={factor}" for operand, factor in entry.offset_factors.items()),
            entry.note if entry.applies is None else f"no: {entry.reason}" if entry.reason else "applies",
        ]
        for entry in found
    )
    print_table(("name", "from", "offset factors", "note"), rows)

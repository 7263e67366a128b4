"""What a command is asked to work on: shapes and files."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from gemmsmith.service.imports.files import Imported, read_file
from gemmsmith.service.imports.rows import Options
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.spec import Spec, merge

_SHAPE = re.compile(r"(-?[\d.,]+)\s*[xX×]\s*(-?\d+)\s*[xX×]\s*(-?\d+)")


def read_targets(
    targets: Sequence[str], fields: Mapping[str, str], *, tp: int = 1, fuse: bool = False, lenient: bool = False
) -> list[Spec]:
    """Each target is MxNxK, a file, or - for standard input. `fields`, from the command line, override a file's own.

    Rows left out are listed on standard error. In a workload CSV or JSON file they are mistakes that the user can
    mend, so there they are an error too, unless `lenient`.
    """
    specs = []
    for target in targets:
        if shape := _SHAPE.fullmatch(target):
            if (tp != 1 or fuse) and len(targets) == 1:
                raise InvalidInput("fuse" if fuse else "tp", "applies only to a model's config.json")
            specs.append(Spec.parse(dict(zip("mnk", shape.groups(), strict=True)) | dict(fields)))
            continue
        imported = _read(target, Options(fields, tp, fuse))
        for row in imported.left_out:
            print(f"{target}: left out {row}", file=sys.stderr)
        if not imported.specs:
            raise InvalidInput(target, "none of its rows can be served")
        if imported.left_out and imported.format in ("csv", "json") and not lenient:
            raise InvalidInput(target, "mend or remove the rows above; `gemmsmith import` prints the file without them")
        specs += imported.specs
    return merge(specs)


def _read(target: str, options: Options) -> Imported:
    try:
        data = sys.stdin.buffer.read() if target == "-" else Path(target).read_bytes()
    except OSError as error:
        raise InvalidInput(target, f"is neither a shape such as 16x4096x4096 nor a file: {error.strerror}") from None
    try:
        return read_file(data, options)
    except InvalidInput as error:
        raise InvalidInput(target if error.field == "file" else error.field, error.problem) from None

"""What a command is asked to work on: shapes and files."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gemmsmith.models.rows import Options
from gemmsmith.service.imports.files import Imported, read_path, read_stream
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.spec import Spec, merge

SHAPE = re.compile(r"(-?[\d.,]+)\s*[xX×]\s*(-?\d+)\s*[xX×]\s*(-?\d+)")


def as_text(argument: str) -> str:
    """In the C locale, Python hands over each byte of a non-ASCII argument as a surrogate, which JSON cannot hold."""
    return argument.encode(errors="surrogateescape").decode(errors="replace")


def read_targets(
    targets: Sequence[str],
    fields: Mapping[str, str],
    *,
    lenient: bool = False,
    into: dict[str, Imported] | None = None,
    **model: Any,
) -> list[Spec]:
    """Each target is MxNxK, a file, a folder, or - for standard input. `fields` and `model` are `Options`.

    Notes and rows left out are listed on standard error. In a workload CSV or JSON file such rows are mistakes that the
    user can mend, so there they are an error too, unless `lenient`. `into` gets what was read of each file.
    """
    specs, options = [], Options(fields, **model)
    for target in targets:
        if shape := SHAPE.fullmatch(target):
            if len(targets) == 1:
                options.check_unused()
            specs.append(Spec.parse(dict(zip("mnk", shape.groups(), strict=True)) | dict(fields)))
            continue
        imported = _read(target, options)
        for reason in imported.reasons:
            print(f"{as_text(target)}: left out {reason}", file=sys.stderr)
        for note in imported.notes:
            print(f"{as_text(target)}: note: {note}", file=sys.stderr)
        if not imported.specs:
            raise InvalidInput(target, "none of its rows can be served")
        if imported.left_out and imported.format in ("csv", "json") and not lenient:
            raise InvalidInput(target, "mend or remove the rows above; `gemmsmith import` prints the file without them")
        specs += imported.specs
        if into is not None:
            into[target] = imported
    return [spec.thinned() for spec in merge(specs)]


def _read(target: str, options: Options) -> Imported:
    try:
        return read_stream(sys.stdin.buffer, options) if target == "-" else read_path(Path(target), options)
    except OSError as error:
        raise InvalidInput(target, f"is neither a shape such as 16x4096x4096 nor a file: {error.strerror}") from None
    except InvalidInput as error:
        raise InvalidInput(target if error.field == "file" else error.field, error.problem) from None

"""What a command is asked to work on: shapes and files."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.spec import Spec, merge


def read_targets(targets: Sequence[str], fields: Mapping[str, str]) -> list[Spec]:
    """Each target is MxNxK or a workload CSV. `fields`, from the command line, override a file's own."""
    return merge(spec for target in targets for spec in _read(target, fields))


def _read(target: str, fields: Mapping[str, str]) -> list[Spec]:
    if shape := re.fullmatch(r"(-?[\d.,]+)[xX×](-?\d+)[xX×](-?\d+)", target):
        return [Spec.parse(dict(zip("mnk", shape.groups(), strict=True)) | dict(fields))]
    try:
        rows = csv.DictReader(Path(target).read_text(encoding="utf-8-sig").splitlines())
    except OSError as error:
        raise InvalidInput(target, f"is neither a shape such as 16x4096x4096 nor a file: {error.strerror}") from None
    return [Spec.parse(row | dict(fields)) for row in rows]

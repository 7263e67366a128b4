"""The catalogue of intrinsics, as users see it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from gemmsmith.intrins.arch import ARCHS, Arch, compatible_archs, parse_arch
from gemmsmith.intrins.catalogue import CATALOGUE, matching
from gemmsmith.intrins.dtype import DTYPES, parse_type
from gemmsmith.intrins.intrinsic import Multiply
from gemmsmith.intrins.ptx import opcode
from gemmsmith.service.schemas import IntrinsicEntry
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.space.legal import explain
from gemmsmith.tuner.workload.fields import Workload

DEFAULT_ARCH = "sm_90"


def checked_arch(text: str) -> Arch:
    try:
        return parse_arch(text)
    except ValueError as error:
        raise InvalidInput("arch", str(error)) from None


def checked_device(text: str) -> Arch:
    """Also one that nothing is built for but that runs an earlier one's kernels, with its family's least memory."""
    match = re.fullmatch(r"(?:sm_?)?([0-9]{1,2})\.?([0-9])", text.strip().lower())
    if match and (name := f"sm_{match[1]}{match[2]}") not in ARCHS and (runs := compatible_archs(name)):
        return replace(min((ARCHS[run] for run in runs), key=lambda arch: arch.shared_bytes), number=int(name[3:]))
    return checked_arch(text)


def types_named(word: str) -> set[str]:
    """In any spelling. `int4`, `fp8` and `4-bit` are each a family, of every such narrow type."""
    named: set[str] = set()
    for name, dtype in DTYPES.items():
        families = f"{'int' if dtype.integer else 'fp'}{dtype.bits}" * (dtype.bits <= 8), f"{dtype.bits}bit"
        if word.lower().replace("-bit", "bit") in filter(None, families):
            named.add(name)
    with suppress(ValueError):
        named.add(parse_type(word))
    return named


def described_by(word: str, among: Sequence[IntrinsicEntry]) -> list[IntrinsicEntry]:
    """A word is an input type, a shape such as 16x8x16, or a glob for part of the name or of the PTX instruction."""
    if named := types_named(word):
        only_inputs = "bit" in word.lower()  # or every multiply would be of 32 bits
        return [entry for entry in among if named.intersection(entry.types[:2] if only_inputs else entry.types)]
    pattern = f"*{word.lower().rstrip(';')}*"
    if shape := re.fullmatch(r"(\d+)x(\d+)x(\d+)", word):
        pattern = "*_m{}n{}k{}_*".format(*shape.groups())
    return [entry for entry in among if fnmatchcase(entry.name, pattern) or fnmatchcase(entry.ptx, pattern)]


def entries(fields: Mapping[str, Any], arch: str | None = None, globs: Sequence[str] = ()) -> list[IntrinsicEntry]:
    """A lone `dtype` filters by input type. A whole workload keeps every entry, and says whether it applies."""
    intrinsics = matching(globs) if globs else list(CATALOGUE.values())
    workload, reasons = None, {}
    if fields.keys() - {"dtype"}:
        workload = Workload.parse({key: value for key, value in fields.items() if key != "name"})
        reasons = explain(workload, checked_arch(arch or DEFAULT_ARCH))
    else:
        if arch:
            target = checked_arch(arch)
            intrinsics = [intrinsic for intrinsic in intrinsics if intrinsic.exists_on(target)]
        if "dtype" in fields:
            try:
                dtype = parse_type(fields["dtype"])
            except ValueError as error:
                raise InvalidInput("dtype", str(error)) from None
            intrinsics = [intrinsic for intrinsic in intrinsics if dtype in intrinsic.types[:2]]
    return [
        IntrinsicEntry(
            name=intrinsic.name,
            family=intrinsic.family,
            min_arch=f"sm_{intrinsic.min_arch}",
            types=list(intrinsic.types),
            offset_factors=intrinsic.offset_factors_for(workload.a_layout, workload.b_layout)
            if workload and isinstance(intrinsic, Multiply)
            else intrinsic.offset_factors,
            ptx=opcode(intrinsic),
            note=intrinsic.note,
            applies=not reasons[intrinsic.name] if workload else None,
            reason=reasons.get(intrinsic.name),
        )
        for intrinsic in intrinsics
    ]

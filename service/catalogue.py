"""The catalogue of intrinsics, as users see it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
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

_FAMILIES = {
    name: f"{'int' if element_type.integer else 'fp'}{element_type.bits}"
    for name, element_type in DTYPES.items()
    if element_type.bits <= 8
}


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
    """In any spelling. `int4` and `fp8` are each a family, of every narrow type of that kind and width."""
    named: set[str] = {name for name, family in _FAMILIES.items() if family == word.lower()}
    with suppress(ValueError):
        named.add(parse_type(word))
    return named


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

"""What a user asks for under one name: workloads that differ only in M, and so become one function."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.fields import Workload

MAX_NAME_LENGTH = 200
MAX_VALUES_OF_M = 256
# Up to 8 rows fill one instruction, so they tune alike. Above 64, whole waves of tiles matter, and the values lie
# closer: at powers of two and halfway between.
LADDER = (8, 16, 32, *(factor << shift for shift in range(5, 30) for factor in (2, 3)))


@dataclass(frozen=True)
class Spec:
    name: str
    workloads: tuple[Workload, ...]  # by rising M

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> "Spec":
        """Takes the fields of a workload with its `name`, where `m` may be a list, "1,16" or a range "1..8192"."""
        rest = {key: value for key, value in fields.items() if key != "name"}
        values = _values_of_m(rest)
        workloads = [Workload.parse(rest | {"m": m}) for m in values]
        name = fields.get("name")
        if not isinstance(name, str | None) or (name and (len(name) > MAX_NAME_LENGTH or not name.isprintable())):
            raise InvalidInput("name", f"should be printable text of at most {MAX_NAME_LENGTH} characters")
        return cls.of((name or "").strip() or workloads[0].default_name, workloads)

    @classmethod
    def of(cls, name: str, workloads: Iterable[Workload]) -> "Spec":
        ordered = sorted({workload.id: workload for workload in workloads}.values(), key=lambda workload: workload.m)
        first = ordered[0].model_dump()
        for other in ordered[1:]:
            if differing := [key for key, value in other.model_dump().items() if key != "m" and value != first[key]]:
                raise InvalidInput("name", f"workloads named {name!r} may differ only in m, not in {differing[0]}")
        return cls(name, tuple(ordered))

    def thinned(self) -> "Spec":
        """Itself or, if it has more values of M than one job takes, the range that covers them."""
        if len(self.workloads) <= MAX_VALUES_OF_M:
            return self
        return self.parse(self.fields() | {"m": f"{self.workloads[0].m}..{self.workloads[-1].m}"})

    def fields(self) -> dict[str, Any]:
        """What `parse` needs to give this back."""
        values = [workload.m for workload in self.workloads]
        return {"name": self.name} | self.workloads[0].fields() | {"m": values if len(values) > 1 else values[0]}


def merge(specs: Iterable[Spec]) -> list[Spec]:
    """One spec for each name, in the order of first appearance."""
    by_name: dict[str, list[Workload]] = {}
    for spec in specs:
        by_name.setdefault(spec.name, []).extend(spec.workloads)
    return [Spec.of(name, workloads) for name, workloads in by_name.items()]


def _values_of_m(fields: Mapping[str, Any]) -> list[object]:
    m = fields.get("m")
    if isinstance(m, str) and re.search(r",0\d", m):
        raise InvalidInput("m", f"{m!r} looks like one number with separators; commas divide values of M")
    items = m.split(",") if isinstance(m, str) else m if isinstance(m, list | tuple) and m else [m]
    values: list[object] = []
    for item in items:
        if isinstance(item, str) and ".." in item:
            low, high = (Workload.parse({**fields, "m": end}).m for end in _ends(item))
            if low > high:
                raise InvalidInput("m", f"the range {item.strip()} runs backward; write {high}..{low}")
            values += _points(low, high)
        else:
            values.append(item)
        if len(values) > MAX_VALUES_OF_M:
            raise InvalidInput("m", f"has more than the limit of {MAX_VALUES_OF_M} values; use one range")
    return values


def _ends(text: str) -> list[str]:
    ends = text.split("..", 1)
    if not all(re.fullmatch(r"\s*[+-]?\d[\d_]*(\.0+)?\s*", end) for end in ends):
        raise InvalidInput("m", f"the range {text.strip()!r:.50} needs a whole number at each end, as in 1..8192")
    return ends


def _points(low: int, high: int) -> list[int]:
    """The values of M worth tuning in a range."""
    return [m for m in LADDER if low <= m < high] + [high]

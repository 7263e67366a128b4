"""Numbers and workloads as the pages write them."""

import dataclasses
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from textwrap import shorten
from typing import Any

from markupsafe import Markup

from gemmsmith.intrins.catalogue import MULTIPLY
from gemmsmith.service.store.tables import now
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.workload.fields import Workload

ABSENT = "–"


def microseconds(time_us: float | None) -> str:
    if time_us is None:
        return ABSENT
    return f"{time_us:,.{2 if time_us < 100 else 1 if time_us < 1000 else 0}f} µs"


def long_time(time_us: float) -> str:
    return microseconds(time_us) if time_us < 1000 else f"{time_us / 1000:,.2f} ms"


def ratio(speedup: float | None) -> str:
    """A loss never rounds up to 1."""
    if speedup is None:
        return ABSENT
    return f"{min(speedup, 0.999):.3f}×" if 0.99 < speedup < 1 else f"{speedup:.2f}×"


def rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def size(count: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= scale:
            return f"{round(count / scale, 1):g} {unit}"
    return f"{count} B"


def duration(seconds: float) -> str:
    for unit, scale in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:.0f} {unit}"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"


def ago(moment: datetime) -> str:
    seconds = (now() - moment).total_seconds()
    return "just now" if seconds < 120 else f"{duration(seconds)} ago"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listing(items: Iterable[object], most: int = 8) -> str:
    names = list(map(str, items))
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def shape(workload: Workload | Mapping[str, Any]) -> str:
    """Takes a job's fields too, where M may be a list."""
    fields = dict(workload)
    m = fields["m"]
    if isinstance(m, list):
        m = ", ".join(map(str, m)).join("{}") if len(m) <= 4 else f"{{{m[0]} … {m[-1]}}}"
    return f"{m} × {fields['n']} × {fields['k']}"


def traits(workload: Workload | Mapping[str, Any]) -> str:
    """The types, and whatever else differs from a plain GEMM."""
    fields = workload.fields() if isinstance(workload, Workload) else workload
    a, b = fields.get("a_dtype", "f16"), fields.get("b_dtype", "f16")
    shown = ("name", "m", "n", "k", "a_dtype", "b_dtype")
    rest = {name: value for name, value in fields.items() if name not in shown}
    if "epilogue" in rest:
        rest["epilogue"] = shorten(rest["epilogue"], 60, placeholder=" …")
    return _listed({a if a == b else f"{a} × {b}": True} | rest)


def in_lines(epilogue: str) -> str:
    """A workload's, with a statement on each."""
    return epilogue.replace("; ", "\n")


def brief(choice: object) -> str:
    """A value of a schedule. An intrinsic loses its types, which are the workload's."""
    if isinstance(choice, bool):
        return "yes" if choice else "no"
    return f"{multiply.family} {multiply.shape}" if (multiply := MULTIPLY.get(str(choice))) else str(choice)


def departures(schedule: Schedule) -> str:
    """The optional choices that are not at their defaults."""
    optional = (field for field in dataclasses.fields(schedule) if field.default is not dataclasses.MISSING)
    return _listed({f.name: value for f in optional if (value := getattr(schedule, f.name)) != f.default})


def prose(text: str) -> Markup:
    """Sets what is between backticks as code."""
    return Markup().join(Markup("<code>%s</code>") % part if i % 2 else part for i, part in enumerate(text.split("`")))


def unflagged(error: object) -> str:
    """An error may suggest options as a command takes them, such as --b-dtype, which a form calls b_dtype."""
    return re.sub(r"(?<= )--([a-z][a-z-]*)", lambda flag: flag[1].replace("-", "_"), str(error))


def _listed(values: Mapping[str, object]) -> str:
    return ", ".join(name if value is True else f"{name}={value}" for name, value in values.items())


FILTERS: dict[str, Callable[..., str]] = {"quoted": shlex.quote} | {
    function.__name__: function
    for function in (
        *(microseconds, long_time, ratio, rounded, size, duration, ago, counted, listing),
        *(shape, traits, in_lines, brief, departures, prose, unflagged),
    )
}

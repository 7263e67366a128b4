"""Which `format` a manifest, bundle or lock gets, and what a reader refuses. docs/formats.md gives the rule."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.workload.fields import FIELDS, Workload

FIRST_FORMAT = 1
FORMAT = 2  # the highest that is read

# All that the first release knows of a workload, so these never grow. It would drop any other field unread.
_TYPES = {"f64", "f32", "tf32", "f16", "bf16", "e4m3", "e5m2", "s32", "u32", "s8", "u8", "s4", "u4"}
_FIRST_CHOICES = {
    **dict.fromkeys(("a_dtype", "b_dtype", "out_dtype"), _TYPES),
    **dict.fromkeys(("a_layout", "b_layout"), frozenset({"row", "col"})),
    "accumulate": {"exact", "fast"},
    "activation": {"none", "relu", "gelu", "gelu_tanh", "silu"},
    "scale": {"none", "tensor", "row"},
    "sparse": {"none", "a", "b"},
}
_FIRST_FIELDS = {
    *_FIRST_CHOICES,
    *("m", "n", "k", "lda", "ldb", "ldd", "a_offset_factor", "b_offset_factor", "d_offset_factor"),
    *("batch", "stride_a", "stride_b", "stride_d", "bias", "add_c", "group_size", "zero_point"),
}


class TooNew(GemmsmithError):
    """Takes the thing that is unknown. Not a ValueError, which pydantic would turn into a report of damage."""

    def __str__(self) -> str:
        return f"{self.args[0]} is from a newer gemmsmith than this one; upgrade it"


def format_of(*workloads: Workload) -> int:
    """The lowest whose readers understand all of these."""
    first = all(_in_first_format(*field) for workload in workloads for field in workload.fields().items())
    return FIRST_FORMAT if first else FORMAT


def unwritten(workload: Workload) -> set[str]:
    """The later fields that are at their defaults. Writing one would make every reader that lacks it refuse."""
    return type(workload).model_fields.keys() - _FIRST_FIELDS - workload.fields().keys()


def readable(fields: Any) -> Any:
    """Gives back a stored workload's fields, unless one of them, or its choice, is unknown here."""
    for name, value in fields.items() if isinstance(fields, Mapping) else ():
        if name not in FIELDS:
            raise TooNew(f"the workload field {name!r}")
        chosen = isinstance(value, str) and value and (name in _FIRST_CHOICES or name not in _FIRST_FIELDS)
        if chosen and not _in_first_format(name, value):
            try:
                Workload.model_validate({"m": 1, "n": 1, "k": 1, name: value})
            except ValidationError:
                raise TooNew(f"the workload's {name} {value!r}") from None
    return fields


def _in_first_format(name: str, value: object) -> bool:
    return value in _FIRST_CHOICES[name] if name in _FIRST_CHOICES else name in _FIRST_FIELDS

"""The `format` of manifests, bundles and locks, and what a reader refuses. docs/formats.md gives the rule."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from pydantic import ValidationError

from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.workload.fields import FIELDS, Workload

FORMAT = 2  # that is written. Every lower one is read too

# A manifest has these even at their defaults. The store hashes a manifest's text, and mends a damaged one by writing it
# again. So this set never changes, and a new workload field leaves the text of every stored manifest as it was.
_ALWAYS_WRITTEN = {
    *("m", "n", "k", "a_dtype", "b_dtype", "out_dtype", "accumulate", "a_layout", "b_layout", "lda", "ldb", "ldd"),
    *("a_offset_factor", "b_offset_factor", "d_offset_factor", "batch", "stride_a", "stride_b", "stride_d"),
    *("bias", "add_c", "activation", "scale", "group_size", "zero_point", "sparse"),
}


class TooNew(GemmsmithError):
    """Takes the thing that is unknown. Not a ValueError, which pydantic would turn into a report of damage."""

    def __str__(self) -> str:
        return f"{self.args[0]} is from a newer gemmsmith than this one; upgrade it"


def unwritten(workload: Workload) -> set[str]:
    """The fields that its manifest leaves out."""
    return type(workload).model_fields.keys() - _ALWAYS_WRITTEN - workload.fields().keys()


def readable(fields: Any) -> Any:
    """Gives back a stored workload's fields, unless one of them, or its choice, is unknown here."""
    for name, value in fields.items() if isinstance(fields, Mapping) else ():
        if name not in FIELDS:
            raise TooNew(f"the workload field {name!r}")
        if isinstance(value, str) and value and _is_unknown_choice(name, value):
            raise TooNew(f"the workload's {name} {value!r}")
    return fields


@lru_cache
def _is_unknown_choice(name: str, value: str) -> bool:
    """Text in a field for a number is no choice, but damage."""
    try:
        Workload.model_validate({"m": 1, "n": 1, "k": 1, name: value})
    except ValidationError as error:
        return error.errors()[0]["type"] in ("literal_error", "value_error")
    return False

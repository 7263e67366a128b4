"""`struct Call`, a kernel's parameter. Its C++ declaration and its words in a manifest both come from here, by name."""

from collections.abc import Sequence
from typing import TypeVar

from gemmsmith.tuner.workload.arguments import EXTRAS

T = TypeVar("T")

# Each member's type. No pointer is __restrict__: see wait_for_previous_kernel.
MEMBERS = {
    "m": "i64 ",
    "x": "Source ",
    "y": "Source ",
    "d": "Out *",
    "d_batch_stride": "i64 ",
    **{argument.name: f"const {argument.kernel_type} *" for argument in EXTRAS},
    "partials": "Sum *",  # [slice][batch][m][n]
    "alpha": "double ",
    "beta": "double ",
}
_SOURCE_WORDS = 3

DECLARATION = "struct Call {\n" + "".join(f"  {kind}{name};\n" for name, kind in MEMBERS.items()) + "};\n"


def call_words(absent: T, **values: T | Sequence[T]) -> tuple[T, ...]:
    """Puts values of 8 bytes in the struct's order, with `absent` for each that is not given."""
    assert values.keys() <= MEMBERS.keys()
    words: list[T] = []
    for name, kind in MEMBERS.items():
        value = values.get(name, [absent] * (_SOURCE_WORDS if kind == "Source " else 1))
        words += value if isinstance(value, Sequence) else [value]
    return tuple(words)

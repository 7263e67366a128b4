"""The structs that kernels take. A struct's C++ declaration and its words in a manifest both come from here, by name.

No pointer is __restrict__: see wait_for_previous_kernel.
"""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from gemmsmith.tuner.workload.arguments import EXTRAS, Argument, epilogue_arguments
from gemmsmith.tuner.workload.fields import Workload

T = TypeVar("T")

_WORDS = {"Source": 3}  # of a member that is more than one


class Struct:
    def __init__(self, name: str, /, **members: str) -> None:
        """Takes each member's type."""
        self.members = members
        lines = (f"  {kind}{'' if kind.endswith('*') else ' '}{member};\n" for member, kind in members.items())
        self.declaration = f"struct {name} {{\n{''.join(lines)}}};\n"

    def words(self, absent: T, /, **values: T | Sequence[T]) -> tuple[T, ...]:
        """Puts values of 8 bytes in the struct's order, with `absent` for each that is not given."""
        assert values.keys() <= self.members.keys()
        words: list[T] = []
        for member, kind in self.members.items():
            value = values.get(member, [absent] * _WORDS.get(kind, 1))
            words += value if isinstance(value, Sequence) else [value]
        return tuple(words)


def _pointers(arguments: Iterable[Argument]) -> dict[str, str]:
    return {argument.name: f"{'' if argument.output else 'const '}{argument.kernel_type} *" for argument in arguments}


def call_of(workload: Workload) -> Struct:
    """`CALL`, with its epilogue's own arrays and numbers."""
    epilogue = workload.epilogue_graph
    numbers = dict.fromkeys(epilogue.number_slots.values(), "double")
    return Struct("Call", **CALL.members, **_pointers(epilogue_arguments(epilogue)), **numbers)


CALL = Struct(
    "Call",
    m="i64",
    x="Source",
    y="Source",
    d="Out *",
    d_batch_stride="i64",
    partials="Accumulator *",  # [slice][batch][m][n]
    row_parts="Real *",  # [batch][m][reduction][segment]; or the scales of a quantised output
    tokens="const u32 *",  # of each row of A, in a layer of experts
    alpha="double",
    beta="double",
    types="u64",
    **_pointers(EXTRAS),
)
LAYER = Struct(
    "Layer",
    pairs="u64",
    ids="const void *",
    weights="const void *",
    types="u64",
    offsets="int *",
    tokens="u32 *",  # of each row
    rows="u32 *",  # of each pair
    results="const Out *",
    d="Out *",
)
PREPARING = Struct(
    "Preparing",
    rows="u64",
    source="const char *",
    to="char *",
    scales="float *",  # which it writes; or the one that it is given
    order="const u32 *",
)
PACKER = Struct(
    "Packer",
    source="const char *",
    row_stride="i64",
    k_stride="i64",
    rows="i64",
    scales="const char *",
    zeros="const char *",
    order="const u32 *",
    packed="char *",
    fault="u64 *",
)

"""How Python calls a workload's function: the arrays that it takes, and the lines that pass them."""

from collections.abc import Iterator
from typing import NamedTuple

from gemmsmith.tuner.runtime.packing import pack_signature
from gemmsmith.tuner.runtime.signature import Expected, expected_of, packed_operands
from gemmsmith.tuner.workload.arguments import Argument, arguments_of, extras_of, output_arguments
from gemmsmith.tuner.workload.fields import Workload


class Variable(NamedTuple):
    name: str
    expected: Expected
    meaning: str

    @property
    def transposed(self) -> bool:
        return bool(self.expected.strides and self.expected.strides[-1] != 1)


def variables(w: Workload) -> Iterator[Variable]:
    """By the names that `python` gives them. A packed operand is listed as `pack` takes it."""
    for argument in arguments_of(w):
        if argument.name in packed_operands(w):
            yield from _to_pack(w, argument.name).values()
        else:
            yield Variable(_variable(argument), expected_of(argument.array(w)), argument.meaning)


def python(w: Workload) -> str:
    """The function is `gemm`."""
    lines = []
    for operand in packed_operands(w):
        given = [
            array.name if key == "values" else f"{key}={array.name}" for key, array in _to_pack(w, operand).items()
        ]
        given += ['operand="down"'] * (operand == "down")
        lines.append(f"{operand} = gemm.pack({', '.join(given)})  # once")
    given = ["a", "b", *(f"{extra.keyword}={extra.keyword}" for extra in extras_of(w) if not extra.output)]
    given += [f"{name}={name}" for name in w.epilogue_graph.number_slots]
    if w.scale_dtype == "e4m3" and w.scale == "none" and not w.top_k:  # NVFP4, which is wrong without it
        given.append("alpha=global_scale")
    return "\n".join([*lines, f"{', '.join(map(_variable, output_arguments(w)))} = gemm({', '.join(given)})"])


def _variable(argument: Argument) -> str:
    return argument.keyword if argument.tensor else argument.name


def _to_pack(w: Workload, operand: str) -> dict[str, Variable]:
    """By `pack`'s names for them. It takes values in either layout, so none is said to be transposed."""
    part, prefix = (w.down, "down_") if operand == "down" else (w, "")
    return {
        key: Variable(prefix + key, expected, f"{_meaning(w, key)}, for pack to make {operand}")
        for key, expected in pack_signature(part, w.m, k_major=False).items()
    }


def _meaning(w: Workload, key: str) -> str:
    if key == "order":
        return "the rows sorted by their group"
    if key != "values":
        return f"one for every {w.group_size} along K" + " and laid out like the values" * bool(w.scale_dtype)
    if w.b_dtype == "e2m1":
        return "two along K to a byte"
    return "one to an element" + " and already pruned" * (w.sparse != "none")

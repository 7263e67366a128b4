"""How Python and C call a workload's function: the arguments that it takes, and the lines that pass them."""

from collections.abc import Iterator
from typing import NamedTuple

from gemmsmith.tuner.runtime.packing import pack_signature
from gemmsmith.tuner.runtime.signature import Expected, expected_of, packed_operands
from gemmsmith.tuner.workload.arguments import NAMED_EXTRAS, Argument, arguments_of, extras_of, output_arguments
from gemmsmith.tuner.workload.fields import Workload

_OF_SNIPPETS = ("gemmsmith", "gemm", "operator", "global_scale")


class Variable(NamedTuple):
    name: str
    expected: Expected | None  # None for a number
    meaning: str

    @property
    def transposed(self) -> bool:
        return bool(self.expected and self.expected.strides and self.expected.strides[-1] != 1)


def variables(w: Workload) -> Iterator[Variable]:
    """By the names that `python` gives them. A packed operand is listed as `pack` takes it."""
    for argument in arguments_of(w):
        if argument.name in packed_operands(w):
            yield from _to_pack(w, argument.name).values()
        else:
            yield Variable(_variable(w, argument), expected_of(argument.array(w)), argument.meaning)
    for name in w.epilogue_graph.number_slots:
        yield Variable(_free_name(w, name), None, "the epilogue's input")


def python(w: Workload, called: str = "gemm") -> str:
    """The function is `gemm`. `called` may be an operator of it."""
    lines = []
    for operand in packed_operands(w):
        given = [
            array.name if key == "values" else f"{key}={array.name}" for key, array in _to_pack(w, operand).items()
        ]
        given += ['operand="down"'] * (operand == "down")
        lines.append(f"{operand} = gemm.pack({', '.join(given)})  # once")
    given = ["a", "b", *(f"{extra.keyword}={_variable(w, extra)}" for extra in extras_of(w) if not extra.output)]
    given += [f"{name}={_free_name(w, name)}" for name in w.epilogue_graph.number_slots]
    given += ["alpha=global_scale"] * _has_global_scale(w)
    outputs = ", ".join(_variable(w, output) for output in output_arguments(w))
    return "\n".join([*lines, f"{outputs} = {called}({', '.join(given)})"])


def c(w: Workload, symbol: str) -> str:
    """A function that passes its parameters on. An epilogue's names get a prefix, since they may be words of C."""
    parameters, statements, tensors = ["int64_t m"], ["args.m = m;"], []
    for argument in arguments_of(w):
        name = f"{'out' if argument.output else 'in'}_{argument.keyword}" if argument.tensor else argument.name
        parameters.append(f"{'const ' * (not argument.output)}void *{name}")
        if argument.tensor or argument in NAMED_EXTRAS:
            tensors.append(f'{{"{argument.keyword}", {name}}}')
        else:
            statements.append(f"args.{name} = {name};")
    parameters += [f"double in_{name}" for name in w.epilogue_graph.number_slots]
    numbers = [f'{{"{name}", in_{name}}}' for name in w.epilogue_graph.number_slots]
    for kind, lines in (("tensor", tensors), ("number", numbers)):
        if lines:
            statements.append(f"const gemmsmith_{kind} {kind}s[] = {{{', '.join(lines)}}};")
            statements.append(f"args.{kind}s = {kind}s, args.{kind}s_count = {len(lines)};")
    if _has_global_scale(w):
        parameters.append("double global_scale")
        statements.append("args.alpha = global_scale;")
    statements += ["args.beta = 1;"] * w.add_c
    body = (
        "gemmsmith_args args = GEMMSMITH_ARGS_INIT;",
        *statements,
        f"args.workspace = workspace, args.workspace_bytes = {symbol}_workspace_bytes(m);",
        "args.stream = stream;",
        f"return {symbol}(&args);",
    )
    packs = (f"/* {name} comes from {symbol}_pack{'_down' * (name == 'down')}. */" for name in packed_operands(w))
    parameters += ["void *workspace", "void *stream"]
    listed = ",\n    ".join(", ".join(parameters[first : first + 4]) for first in range(0, len(parameters), 4))
    head = f"gemmsmith_status call_{symbol}(\n    {listed}) {{"
    return "\n".join([*packs, head, *(f"  {statement}" for statement in body), "}"])


def _has_global_scale(w: Workload) -> bool:
    """NVFP4 is wrong without it."""
    return w.scale_dtype == "e4m3" and w.scale == "none" and not w.top_k


def _variable(w: Workload, argument: Argument) -> str:
    return _free_name(w, argument.keyword) if argument.tensor else argument.name


def _free_name(w: Workload, name: str) -> str:
    """An epilogue's name, with underscores after it if a snippet has another use for it."""
    taken = {*_OF_SNIPPETS, *(array.name for operand in packed_operands(w) for array in _to_pack(w, operand).values())}
    if name in taken:
        taken |= {*(argument.keyword for argument in arguments_of(w)), *w.epilogue_graph.number_slots}
    while name in taken:
        name += "_"
    return name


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

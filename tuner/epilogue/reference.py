"""An epilogue in f64 with a bound on the kernel's error, as the `evaluate` of measure/kernels/comparison.cu.

Each node gives a `Truth`: its value, and how far from that a right kernel may be.
"""

from gemmsmith.tuner.epilogue.graph import (
    Accumulator,
    AcrossColumns,
    Apply,
    Constant,
    Epilogue,
    Fold,
    Function,
    Load,
    Node,
    Number,
    Position,
    Scalar,
    in_order,
)


def roots_of(epilogue: Epilogue) -> list[Node]:
    """What `evaluate` gives, by its index: the operand of each function across columns, and then each output."""
    return [*(node.operands[0] for node in epilogue.across_columns), *(store.value for store in epilogue.stores)]


def reference_source(epilogue: Epilogue) -> str:
    """It reads the epilogue's inputs, numbers and functions across columns from `Finishing`, each in order."""
    names = {node: f"v{index}" for index, node in enumerate(epilogue.nodes)}
    cases = []
    for index, root in enumerate(roots_of(epilogue)):
        nodes = in_order([root], lambda node: isinstance(node, AcrossColumns))
        steps = "".join(f"    const Truth {names[node]} = {_truth(node, names, epilogue)};\n" for node in nodes)
        cases.append(f"  if (root == {index}) {{\n{steps}    return {names[root]};\n  }}\n")
    definitions = "".join(map(_definition, epilogue.functions))
    header = "LARGE __device__ Truth evaluate(const Finishing &f, i64 root, Output at)"
    return f"{definitions}{header} {{\n{''.join(cases)}  return {{}};\n}}\n"


def _definition(function: Function) -> str:
    operands = "xyz"[: function.arity]
    parameters = "".join(f", Truth given_{name}" for name in operands)
    values = "".join(f", {name} = given_{name}.value, d{name} = given_{name}.error" for name in operands)
    defined = " && ".join(f"given_{name}.defined()" for name in operands[: 1 if function.selects else None])
    result = f"Truth{{{function.reference}, {function.error}}}"
    return (
        f"__device__ Truth apply_{function.name}(const Finishing &f{parameters}) {{\n"
        f"  const double FINE = f.fine(){values};\n"
        f"  return {defined} ? {f'f.rounded({result})' if function.rounds else result} : Truth{{0, UNDEFINED}};\n}}\n"
    )


def _truth(node: Node, names: dict[Node, str], epilogue: Epilogue) -> str:
    match node:
        case Accumulator(half):
            return f"f.accumulator(at, {half.upper()})"
        case Constant(value):
            return f"f.rounded({{{float(value)!r}, 0}})"
        case Scalar(name):
            return f"f.rounded({{f.{name}, 0}})"
        case Number(name):
            return f"f.rounded({{f.numbers[{list(epilogue.number_slots).index(name)}], 0}})"
        case Position(axis, fold):
            return f"f.rounded({{double({_fold(fold)}({'f.row_of_call(at)' if axis == 'm' else 'at.column'})), 0}})"
        case Apply(function, operands):
            return f"apply_{function.name}(f, {', '.join(names[operand] for operand in operands)})"
        case AcrossColumns():
            return f"f.across[{epilogue.across_columns.index(node)}].at(f.d, at)"
        case Load(tensor, half):
            column = f"f.column_of_b(at, {half.upper()})" if tensor.standard and not tensor.like_d else "at.column"
            place = f"{_fold(tensor.rows)}(f.row_of_call(at)), {_fold(tensor.columns)}({column})"
            loaded = f"f.load({epilogue.inputs.index(tensor)}, at, {place})"
            return f"f.{tensor.unless_zero.name} == 0 ? Truth{{}} : {loaded}" if tensor.unless_zero else loaded
    raise AssertionError(node)


def _fold(fold: Fold) -> str:
    return f"Fold{{{fold.divisor}, {fold.modulus}}}"

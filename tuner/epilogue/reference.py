"""An epilogue in f64 with a bound on the kernel's error, as the `evaluate` of measure/kernels/comparison.cu.

Each node gives a `Truth`: its value, and how far from that a right kernel may be.
"""

from gemmsmith.tuner.epilogue.graph import Accumulator, Apply, Constant, Epilogue, Function, Load, Node, Scalar


def reference_source(epilogue: Epilogue) -> str:
    """It reads the epilogue's tensors from `Finishing::tensors`, in order."""
    names = {node: f"v{index}" for index, node in enumerate(epilogue.nodes)}
    steps = "".join(f"  const Truth {names[node]} = {_truth(node, names, epilogue)};\n" for node in epilogue.nodes)
    definitions = "".join(map(_definition, epilogue.functions))
    header = "__device__ Truth evaluate(const Finishing &f, Output at)"
    return f"{definitions}{header} {{\n{steps}  return {names[epilogue.d]};\n}}\n"


def _definition(function: Function) -> str:
    operands = "xyz"[: function.arity]
    parameters = "".join(f", Truth given_{name}" for name in operands)
    values = "".join(f", {name} = given_{name}.value, d{name} = given_{name}.error" for name in operands)
    result = f"Truth{{{function.reference}, {function.error}}}"
    return (
        f"__device__ Truth apply_{function.name}(const Finishing &f{parameters}) {{\n"
        f"  const double FINE = f.fine(){values};\n"
        f"  return {f'f.rounded({result})' if function.rounds else result};\n}}\n"
    )


def _truth(node: Node, names: dict[Node, str], epilogue: Epilogue) -> str:
    match node:
        case Accumulator(half):
            return f"f.accumulator(at, {half.upper()})"
        case Constant(value):
            return f"f.rounded({{{float(value)!r}, 0}})"
        case Scalar(name):
            return f"f.rounded({{f.{name}, 0}})"
        case Apply(function, operands):
            return f"apply_{function.name}(f, {', '.join(names[operand] for operand in operands)})"
        case Load(tensor, half):
            loaded = f"f.load({epilogue.tensors.index(tensor)}, at, {half.upper()})"
            return f"f.{tensor.unless_zero.name} == 0 ? Truth{{}} : {loaded}" if tensor.unless_zero else loaded
    raise AssertionError(node)

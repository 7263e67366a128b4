"""The CUDA that only measuring needs."""

from importlib.resources import files

from gemmsmith.tuner.codegen.source import epilogue_alone
from gemmsmith.tuner.codegen.template import KernelTemplate
from gemmsmith.tuner.epilogue.graph import Epilogue
from gemmsmith.tuner.epilogue.reference import reference_source

INLINED_NODES = 8  # a larger graph would take seconds to compile if its parts were inlined


def _read(name: str) -> str:
    return files("gemmsmith.tuner.measure").joinpath("kernels", name).read_text(encoding="utf-8")


REFERENCE = _read("matrix.cuh") + _read("reference.cu")


def second_pass_source(gemm: KernelTemplate) -> str:
    return epilogue_alone(gemm) + _read("second_pass_rows.cu" if gemm.rows else "second_pass.cu")


def comparison_source(epilogue: Epilogue) -> str:
    """C++ has no empty arrays, so `Finishing` has room for one more of each thing than it is given."""
    things = {"TENSORS": epilogue.inputs, "NUMBERS": epilogue.number_slots, "ACROSS": epilogue.across_columns}
    count = "".join(f"constexpr int {name} = {len(given) + 1};\n" for name, given in things.items())
    large = f"#define LARGE {'__noinline__' * (len(epilogue.nodes) > INLINED_NODES)}\n"
    return _read("matrix.cuh") + count + large + _read("comparison.cu") + reference_source(epilogue)

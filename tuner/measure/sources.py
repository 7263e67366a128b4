"""The CUDA that only measuring needs."""

from importlib.resources import files

from gemmsmith.tuner.epilogue.graph import Epilogue
from gemmsmith.tuner.epilogue.reference import reference_source


def _read(name: str) -> str:
    return files("gemmsmith.tuner.measure").joinpath("kernels", name).read_text(encoding="utf-8")


REFERENCE = _read("matrix.cuh") + _read("reference.cu")
SECOND_PASS = _read("second_pass.cu")


def comparison_source(epilogue: Epilogue) -> str:
    """C++ has no empty arrays, so `Finishing` has room for one tensor more than it is given."""
    count = f"constexpr int TENSORS = {len(epilogue.tensors) + 1};\n"
    return _read("matrix.cuh") + count + _read("comparison.cu") + reference_source(epilogue)

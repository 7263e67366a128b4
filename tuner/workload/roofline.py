"""The least time that a GPU's data sheet allows a workload."""

from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.tuner.workload.arguments import tensor_dtype
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.operand import Operand
from gemmsmith.tuner.workload.packing import UNIT_ROWS, packing_of
from gemmsmith.tuner.workload.routing import groups_touched

# Dense 16-bit tensor operations a second, and bytes a second, of the models on which gemmsmith has been run.
_DATA_SHEETS = {"NVIDIA H100 80GB HBM3": (989e12, 3.35e12), "NVIDIA H200": (989e12, 4.8e12)}
_WIDE_OPERATIONS = 67e12  # f32 without tensor cores, and f64 with


def least_bytes(workload: Workload) -> int:
    """Each input read once, and the output written once. Of groups, only those that a typical routing touches."""
    w, d = workload, workload.operand("d")
    weights = sum(_bytes(gemm, gemm.operand("b")) for gemm in w.gemms) * groups_touched(w) / w.groups
    return _bytes(w, w.operand("a")) + round(weights) + _bytes(w, d) + other_matrices_bytes(w)


def other_matrices_bytes(w: Workload) -> int:
    """Of those as large as D that the epilogue reads or writes."""
    graph = w.epilogue_graph
    matrices = (tensor for tensor in (*graph.inputs, *(store.tensor for store in graph.stores)) if tensor.like_d)
    return sum(DTYPES[tensor_dtype(w, tensor)].bytes(w.batch * w.m * w.n) for tensor in matrices if tensor.name != "d")


def _bytes(workload: Workload, operand: Operand) -> int:
    elements = operand.rows * operand.columns * operand.distinct
    if operand.name == workload.packed_operand and (packing := packing_of(workload)):
        return elements * packing.unit_bytes // (packing.unit_k * UNIT_ROWS)
    return DTYPES[operand.dtype].bytes(elements)


def peaks(gpu: str | None, workload: Workload) -> tuple[float, float] | None:
    """Operations and bytes a second, if the model is known. Hopper multiplies 4-bit types at the 8-bit rate at best."""
    if gpu not in _DATA_SHEETS:
        return None
    operations, bandwidth = _DATA_SHEETS[gpu]
    if workload.a_dtype in ("f32", "f64"):
        return _WIDE_OPERATIONS, bandwidth
    return operations * 16 / max(8, DTYPES[workload.a_dtype].bits) * (1 + (workload.sparse != "none")), bandwidth


def floor_us(gpu: str | None, workload: Workload) -> float | None:
    if not (rates := peaks(gpu, workload)):
        return None
    return 1e6 * max(workload.operations / rates[0], least_bytes(workload) / rates[1])

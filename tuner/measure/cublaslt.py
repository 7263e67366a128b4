"""One cuBLASLt matmul, with the algorithms that its heuristic offers.

cuBLASLt is column-major, so it computes our D transposed: its A is our B, and its B is our A.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from nvmath import CudaDataType
from nvmath.bindings import cublasLt as lt
from nvmath.bindings.cublas import ComputeType

from gemmsmith.intrins.dtype import DTYPES, FP8_TYPES, Type
from gemmsmith.tuner.epilogue.cublaslt import cublaslt_epilogue
from gemmsmith.tuner.measure.harness import Buffer, Harness
from gemmsmith.tuner.measure.timing import Arguments
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.operand import Operand

ALGORITHMS = 16
WORKSPACE_BYTES = 64 << 20

_TYPES: dict[Type, str] = {"f64": "64F", "f32": "32F", "tf32": "32F", "f16": "16F", "bf16": "16BF", "s8": "8I"}
_TYPES |= {"e4m3": "8F_E4M3", "e5m2": "8F_E5M2", "s32": "32I"}
_SCALE_MODES = {"row": ("OUTER_VEC_32F", "OUTER_VEC_32F"), "block": ("BLK128x128_32F", "VEC128_32F")}
_SCALARS: dict[Type, Any] = {"f64": np.float64, "f32": np.float32, "s32": np.int32, "f16": np.float16}


@cache
def _handle() -> int:
    return int(lt.create())


def _set(setter: Callable[..., None], target: int, attribute: int, value: Any) -> None:
    setter(target, attribute, ctypes.addressof(value), ctypes.sizeof(value))


class Matmul:
    """`algorithms` is empty where cuBLASLt has no such GEMM. `sample` holds addresses like those of later calls."""

    def __init__(
        self,
        harness: Harness,
        w: Workload,
        sample: Arguments,
        *,
        f16_sums: bool = False,
        workspace: Buffer | None = None,
    ) -> None:
        self._harness, self._workload = harness, w
        self.algorithms: list[int] = []
        self._destroy: list[tuple[Callable[[int], None], int]] = []
        fp8, integer = w.a_dtype in FP8_TYPES, DTYPES[w.a_dtype].integer
        known, epilogue = {w.a_dtype, w.b_dtype, w.out_dtype} <= _TYPES.keys(), cublaslt_epilogue(w.epilogue_graph)
        if not known or not epilogue or w.packed_operand or w.k == 0 or (integer and w.out_dtype != "s32"):
            return
        self._scalar: Type = "s32" if integer else "f64" if w.a_dtype == "f64" else "f16" if f16_sums else "f32"
        compute = "32F_FAST_TF32" if w.a_dtype == "tf32" else _TYPES[self._scalar]
        self._operation = lt.matmul_desc_create(getattr(ComputeType, f"COMPUTE_{compute}"), _data_type(self._scalar))
        self._destroy.append((lt.matmul_desc_destroy, self._operation))
        self._describe("TRANSA", ctypes.c_int32(w.b_layout == "col"))
        self._describe("TRANSB", ctypes.c_int32(w.a_layout == "col"))
        self._describe("EPILOGUE", ctypes.c_uint32(getattr(lt.Epilogue, epilogue)))
        if fp8:
            self._describe("FAST_ACCUM", ctypes.c_int8(w.accumulate == "fast"))
        for side, mode in zip("AB", _SCALE_MODES.get(w.scale, ()), strict=False):
            self._describe(f"{side}_SCALE_MODE", ctypes.c_int32(getattr(lt.MatmulMatrixScale, mode)))
        self._point_at(sample)
        self._layouts = [self._layout(w.operand(name)) for name in ("b", "a", "d", "d")]
        self._workspace = workspace or Buffer(harness, WORKSPACE_BYTES)
        self._ask_heuristic()

    def __del__(self) -> None:
        for destroy, handle in self._destroy:
            destroy(handle)

    def run(self, algorithm: int, arguments: Arguments) -> None:
        self._point_at(arguments)
        scalars = np.array([arguments["alpha"], arguments["beta"]], _SCALARS[self._scalar])
        b, a, c, d = self._layouts
        inputs = (scalars.ctypes.data, arguments["b"], b, arguments["a"], a)
        outputs = (scalars[1:].ctypes.data, arguments.get("c", arguments["d"]), c, arguments["d"], d)
        workspace = (self._workspace.address, WORKSPACE_BYTES)
        lt.matmul(_handle(), self._operation, *inputs, *outputs, algorithm, *workspace, self._harness.stream)

    def _describe(self, attribute: str, value: Any) -> None:
        _set(lt.matmul_desc_set_attribute, self._operation, getattr(lt.MatmulDescAttribute, attribute), value)

    def _point_at(self, arguments: Arguments) -> None:
        w = self._workload
        wanted = {"BIAS": "bias"} if w.bias else {}
        wanted |= {"A_SCALE": "b_scale", "B_SCALE": "a_scale"} if w.scale != "none" else {}
        for attribute, name in wanted.items():
            self._describe(f"{attribute}_POINTER", ctypes.c_void_p(arguments[name]))

    def _layout(self, operand: Operand) -> int:
        layout: int = lt.matrix_layout_create(_data_type(operand.dtype), operand.length, operand.lines, operand.ld)
        self._destroy.append((lt.matrix_layout_destroy, layout))
        if operand.batch > 1:
            setter, attributes = lt.matrix_layout_set_attribute, lt.MatrixLayoutAttribute
            _set(setter, layout, attributes.BATCH_COUNT, ctypes.c_int32(operand.batch))
            _set(setter, layout, attributes.STRIDED_BATCH_OFFSET, ctypes.c_int64(operand.stride))
        return layout

    def _ask_heuristic(self) -> None:
        preference, attributes = lt.matmul_preference_create(), lt.MatmulPreferenceAttribute
        self._destroy.append((lt.matmul_preference_destroy, preference))
        setter = lt.matmul_preference_set_attribute
        _set(setter, preference, attributes.MAX_WORKSPACE_BYTES, ctypes.c_uint64(WORKSPACE_BYTES))
        a, b, d = self._workload.operands.values()
        for letter, operand in zip("ABCD", (b, a, d, d), strict=True):
            if operand.aligned_bytes < 16:
                _set(
                    setter,
                    preference,
                    getattr(attributes, f"MIN_ALIGNMENT_{letter}_BYTES"),
                    ctypes.c_uint32(operand.aligned_bytes),
                )
        self._results, count = np.zeros(ALGORITHMS, lt.matmul_heuristic_result_dtype), ctypes.c_int32()
        outputs = (ALGORITHMS, self._results.ctypes.data, ctypes.addressof(count))
        try:
            lt.matmul_algo_get_heuristic(_handle(), self._operation, *self._layouts, preference, *outputs)
        except lt.cuBLASLtError:
            return
        # A result starts with its algorithm.
        self.algorithms = [self._results.ctypes.data + i * self._results.itemsize for i in range(count.value)]


def _data_type(dtype: Type) -> int:
    return int(getattr(CudaDataType, f"CUDA_R_{_TYPES[dtype]}"))

"""What the kernel templates that use TMA share: their tensor maps, and when TMA writes D."""

from typing import Literal

from gemmsmith.tuner.codegen.matrix import MatrixFormulas
from gemmsmith.tuner.manifest.format import Formula, TensorMap, Word
from gemmsmith.tuner.workload.arguments import projection_names
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.operand import Operand

LARGE_OUTPUT_BYTES = 24 << 20  # too large for the next kernel to find in L2

_ELEMENTS: dict[int, Literal["uint8", "uint16", "uint32"]] = {8: "uint8", 16: "uint16", 32: "uint32"}
_SWIZZLES: dict[int, Literal[32, 64, 128]] = {32: 32, 64: 64, 128: 128}


def can_store(w: Workload) -> bool:
    """TMA writes 16 bytes whole."""
    d = w.operand("d")
    return d.aligned_bytes == 16 and w.n * d.bits % 128 == 0


def tensor_map(matrix: MatrixFormulas, operand: Operand, bits: int, box_bytes: int, box_lines: int) -> TensorMap:
    """A box has no more rows than a K-major matrix: see TmaLoader."""
    lines = Formula(constant=box_lines)
    if operand.name != "d" and (operand.k_major or bits != 16):
        lines = matrix.lines.units().model_copy(update={"cap": box_lines})
    return TensorMap(
        element="tfloat32" if operand.dtype == "tf32" else _ELEMENTS[bits],  # which rounds as it loads
        address=matrix.address,
        dims=(matrix.length.units(), matrix.lines.units(), Formula(constant=operand.distinct)),
        strides=(matrix.pitch, matrix.batch_stride if operand.distinct > 1 else matrix.pitch),
        box=(Formula(constant=box_bytes * 8 // bits), lines, Formula(constant=1)),
        swizzle=_SWIZZLES.get(box_bytes, 0),
    )


def for_projections(whole: TensorMap, w: Workload, name: Literal["b", "d"]) -> list[TensorMap | None]:
    """The map of each projection's own B or D, with the same box as a map of them side by side."""
    maps: list[TensorMap | None] = []
    for buffer, columns in zip(projection_names(name, len(w.projections)), w.projections, strict=True):
        (length, lines, batch), width = whole.dims, Formula(constant=len(columns))
        if name == "b":
            geometry: dict[str, object] = {"dims": (length, width, batch)}
        else:
            geometry = {"dims": (width, lines, batch), "strides": (width * (w.operand("d").bits // 8),) * 2}
        maps.append(whole.model_copy(update=geometry | {"address": Word(buffer=buffer)}))
    return maps

"""From a GEMM as other tools record it, often column-major, to the fields of a workload."""

from dataclasses import dataclass, replace

from gemmsmith.intrins.intrinsic import Layout
from gemmsmith.models.rows import Fields


@dataclass(frozen=True)
class BlasMatrix:
    """An operand as it is multiplied, after any transpose. None stands for packed, or for an unrecorded type."""

    layout: Layout
    dtype: str | None = None
    ld: int | None = None
    stride: int | None = None

    def transposed(self, really: bool = True) -> "BlasMatrix":
        """The same memory, seen as the transpose."""
        return replace(self, layout="row" if self.layout == "col" else "col") if really else self


def gemm(m: int, n: int, k: int, a: BlasMatrix, b: BlasMatrix, d: BlasMatrix, batch: int = 1) -> Fields:
    """A column-major D = A B is the row-major transpose(D) = transpose(B) transpose(A), in the same memory."""
    if d.layout == "col":
        m, n, a, b, d = n, m, b.transposed(), a.transposed(), d.transposed()
    fields: Fields = {"m": m, "n": n, "k": k, "batch": batch, "a_layout": a.layout, "b_layout": b.layout}
    fields |= {"a_dtype": a.dtype, "b_dtype": b.dtype, "out_dtype": d.dtype}
    for name, matrix, rows, columns in (("a", a, m, k), ("b", b, k, n), ("d", d, m, n)):
        # What is packed stays unsaid, so that it follows M and calls of several M become one function.
        lines, length = (rows, columns) if matrix.layout == "row" else (columns, rows)
        if matrix.ld != length:
            fields[f"ld{name}"] = matrix.ld
        if batch > 1 and matrix.stride != lines * (matrix.ld or length):
            fields[f"stride_{name}"] = matrix.stride
    return fields

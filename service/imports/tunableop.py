"""PyTorch's TunableOp files, tuned or untuned. Each row starts with the signature of a column-major BLAS call."""

import re
from collections.abc import Iterator

from gemmsmith.models.rows import Fields, LeftOut, Row, attempt
from gemmsmith.service.imports.blas import BlasMatrix, gemm
from gemmsmith.tuner.errors import InvalidInput

_OPERATION = re.compile(r"(?P<kind>Gemm|GemmAndBias|GemmStridedBatched|ScaledGemm)TunableOp_(?P<types>.+)_[NT]{2}")
_SIZE = r"(\d{1,18})"
_PARAMETERS = re.compile(
    rf"([nt])([nt])_{_SIZE}_{_SIZE}_{_SIZE}(?:_B_{_SIZE})?(?:_ld_{_SIZE}_{_SIZE}_{_SIZE})?"
    r"(?:_rw_(?P<rowwise>[01]))?(?:_bias_(?P<bias>\w+))?"
)


def recognises(text: str) -> bool:
    return bool(
        re.search(r'^[ "]*(Validator\W+PT_VERSION|(Scaled)?Gemm[A-Za-z]*TunableOp_)', text[:65536], re.MULTILINE)
    )


def read(text: str) -> Iterator[Row | LeftOut]:
    for number, line in enumerate(text.split("\n"), 1):
        cells = re.findall(r'[^\s,;|"]+', line)
        if cells and cells[0] != "Validator":
            yield attempt(number, _call, cells)


def _call(cells: list[str]) -> Fields:
    operation = _OPERATION.fullmatch(cells[0])
    if not operation or len(cells) < 2:
        raise InvalidInput("row", "is not a GEMM operation with its parameters")
    if not (parameters := _PARAMETERS.fullmatch(cells[1])):
        raise InvalidInput("parameters", f"{cells[1]!r} is not a form that gemmsmith knows")
    kind, types = operation["kind"], re.findall(r"(?:Float[48]_)?[^_]+(?:_x2)?", operation["types"])
    if len(types) != (3 if kind == "ScaledGemm" else 1):
        raise InvalidInput("dtype", f"{operation['types']!r} is not supported")
    x_type, y_type, out = types if kind == "ScaledGemm" else (*types * 2, "float" if types == ["tf32"] else types[0])
    m, n, k = (int(size) for size in parameters.group(3, 4, 5))
    ldx, ldy, ldc = (int(size) if size else None for size in parameters.group(7, 8, 9))
    x = BlasMatrix("col", x_type, ldx).transposed(parameters[1] == "t")
    y = BlasMatrix("col", y_type, ldy).transposed(parameters[2] == "t")
    fields = gemm(m, n, k, x, y, BlasMatrix("col", out, ldc), int(parameters[6] or 1))
    if kind != "ScaledGemm":
        return fields | {"bias": kind == "GemmAndBias"}
    if (bias := parameters["bias"]) not in (None, "None", out):
        raise InvalidInput("bias", f"is {bias}, but should have the type of the output, {out}")
    return fields | {"scale": "row" if parameters["rowwise"] == "1" else "tensor", "bias": bias == out}

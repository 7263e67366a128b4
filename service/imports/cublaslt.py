"""The log that cuBLASLt writes with CUBLASLT_LOG_LEVEL=2 or more. A descriptor lists only what is not a default."""

import re
from collections.abc import Iterator

from gemmsmith.models.rows import Fields, LeftOut, Row, attempt
from gemmsmith.service.imports.blas import BlasMatrix, gemm
from gemmsmith.tuner.errors import InvalidInput

Descriptor = dict[str, str]

_CALL = re.compile(r"\[cublasLt\]\[\w+\]\[Trace\]\[cublasLt\w*Matmul\](.*)")
_TYPES = {
    "R_64F": "f64",
    "R_32F": "f32",
    "R_16F": "f16",
    "R_16BF": "bf16",
    "R_8F_E4M3": "e4m3",
    "R_8F_E5M2": "e5m2",
    "R_32I": "s32",
    "R_8I": "s8",
    "R_8U": "u8",
}
_ACTIVATIONS = {"DEFAULT": "none", "BIAS": "none", "RELU": "relu", "GELU": "gelu_tanh"}
_SCALES = {"SCALAR_32F": "tensor", "OUTER_VEC_32F": "row"}
_UNSUPPORTED = ("amaxDPointer", "dScalePointer", "biasBatchStride", "transc", "fillMode")


def recognises(text: str) -> bool:
    return "[cublasLt][" in text


def read(text: str) -> Iterator[Row | LeftOut]:
    """A program repeats its calls with other addresses, and only the first of each is read."""
    seen = set()
    for number, line in enumerate(text.split("\n"), 1):
        if (call := _CALL.search(line)) and (key := re.sub(r"0[xX]\w+", "", call[1])) not in seen:
            seen.add(key)
            yield attempt(number, _call, call[1])
    if not seen:
        raise InvalidInput("file", "the cuBLASLt log has no [Trace] line of a matmul; set CUBLASLT_LOG_LEVEL=2")


def _call(text: str) -> Fields:
    a, b, c, d, compute = (_descriptor(text, name) for name in ("Adesc", "Bdesc", "Cdesc", "Ddesc", "computeDesc"))
    if not (beta := re.search(r" beta=(\S+) ", text)):
        raise InvalidInput("beta", "is missing; is the line cut short?")
    if unsupported := [key for key in _UNSUPPORTED if key in compute]:
        raise InvalidInput(unsupported[0], "is not supported")
    if "VECTOR" in compute.get("pointerMode", ""):
        raise InvalidInput("pointerMode", "a vector of alpha is not supported")

    turn_a, turn_b = (compute.get(key, "OP_N") != "OP_N" for key in ("transa", "transb"))
    m, n, k = _size(d, "rows"), _size(d, "cols"), _size(a, "rows" if turn_a else "cols")
    x, y, out = _matrix(a).transposed(turn_a), _matrix(b).transposed(turn_b), _matrix(d)
    fields = gemm(m, n, k, x, y, out, _size(d, "batchCount", "1")) | _epilogue(compute, d) | _arithmetic(compute, a)
    fields["add_c"] = beta[1] != "0"  # "?" is a value on the device, which a kernel that adds C serves either way
    if fields["add_c"] and _matrix(c) != out:
        raise InvalidInput("Cdesc", "should have the type, order and strides of Ddesc")
    return fields


def _epilogue(compute: Descriptor, d: Descriptor) -> Fields:
    epilogue = compute.get("epilogue", "DEFAULT").removeprefix("EPILOGUE_")
    if not (activation := _ACTIVATIONS.get(epilogue.removesuffix("_BIAS"))):
        raise InvalidInput("epilogue", f"{epilogue} is not supported")
    bias = epilogue.endswith("BIAS")
    if bias and (compute.get("biasDataType", d["type"]) != d["type"] or d.get("order") == "ORDER_ROW"):
        raise InvalidInput("bias", "should have the type of D, and run along its contiguous dimension")
    return {"bias": bias, "activation": activation}


def _arithmetic(compute: Descriptor, a: Descriptor) -> Fields:
    kind = compute.get("computeType", "")
    fields: Fields = {}
    if kind.startswith("COMPUTE_16F") or compute.get("fastAccumulationFlag", "0") not in ("0", "false"):
        fields["accumulate"] = "fast"
    if kind.endswith("TF32") and a["type"] == "R_32F":
        fields |= {"a_dtype": "tf32", "b_dtype": "tf32"}
    if "aScalePointer" in compute or "bScalePointer" in compute:
        a_mode, b_mode = (compute.get(key, "SCALAR_32F") for key in ("aScaleMode", "bScaleMode"))
        if a_mode != b_mode or a_mode not in _SCALES:
            raise InvalidInput("scale", f"{a_mode} with {b_mode} is not supported; scales are per tensor or per row")
        fields["scale"] = _SCALES[a_mode]
    return fields


def _descriptor(text: str, name: str) -> Descriptor:
    if not (found := re.search(rf" {name}=\[([^\]]{{0,2000}})\]", text)):
        raise InvalidInput(name, "is missing; is the line cut short?")
    return dict(re.findall(r"(\w+)=(\S+)", found[1]))


def _matrix(stored: Descriptor) -> BlasMatrix:
    order = stored.get("order", "ORDER_COL")
    if order not in ("ORDER_COL", "ORDER_ROW"):
        raise InvalidInput("order", f"{order} is not supported")
    if stored.get("type") not in _TYPES:
        raise InvalidInput("type", f"{stored.get('type')} is not supported")
    if "POINTER_ARRAY" in stored.get("batchMode", ""):
        raise InvalidInput("batchMode", "a batch must be strided, not an array of pointers")
    stride = _size(stored, "stridedBatchOffset", "0") if _size(stored, "batchCount", "1") > 1 else 0
    return BlasMatrix("row" if order == "ORDER_ROW" else "col", _TYPES[stored["type"]], _size(stored, "ld"), stride)


def _size(descriptor: Descriptor, key: str, default: str = "") -> int:
    if not re.fullmatch(r"\d{1,18}", text := descriptor.get(key, default)):
        raise InvalidInput(key, f"should be a whole number, not {text!r}")
    return int(text)

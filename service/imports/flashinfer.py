"""FlashInfer-Bench's definitions of a GEMM or a layer of experts. Their `reference` is code, and is never read."""

import re
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError

from gemmsmith.models import formats, workloads
from gemmsmith.models.formats import MXFP4, NVFP4, Format
from gemmsmith.models.layers import Layer, stacked_shape
from gemmsmith.models.rows import Fields, Item, Note, Row, attempt
from gemmsmith.models.types import spelt
from gemmsmith.service.imports.workload_json import JsonObject
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.fields import SCALE_BLOCK
from gemmsmith.tuner.workload.operand import ceil_div

_BEYOND_SWIGLU = re.compile(r"(gemm\d|w\d|swiglu).*(bias|alpha|beta|clamp|limit)")
_EXPERTS = Note(
    "experts are assumed to compute silu(gate) * up; their function takes 16-bit tokens, the routing's ids and "
    "weights, and each gate's rows before those of its up"
)


class _Axis(BaseModel):
    value: int | None = None  # None if it varies


class _Tensor(BaseModel, str_strip_whitespace=True):
    shape: list[str] | None  # the names of its axes, or None for a number
    dtype: str


class _Definition(BaseModel, str_strip_whitespace=True):
    name: str
    op_type: str
    tags: list[str] = []
    axes: dict[str, _Axis]
    inputs: dict[str, _Tensor]
    outputs: dict[str, _Tensor]

    @property
    def quantisation(self) -> str:
        """Where this is set, a tensor's own type may be only that of the reference."""
        return " ".join(tag.lower() for tag in self.tags if tag.lower().startswith("quantization:"))

    @property
    def output(self) -> _Tensor:
        if len(self.outputs) != 1:
            raise InvalidInput("outputs", f"should have one tensor, not {len(self.outputs)}")
        return next(iter(self.outputs.values()))

    def input(self, *names: str) -> _Tensor:
        if found := next((self.inputs[name] for name in names if name in self.inputs), None):
            return found
        raise InvalidInput("inputs", f"should have {' or '.join(names)}")

    def size(self, axis: str) -> int:
        if axis not in self.axes or (value := self.axes[axis].value) is None:
            raise InvalidInput("axes", f"{axis!r:.50} should be a constant, as only the number of tokens may vary")
        return value

    def sizes(self, tensor: _Tensor) -> tuple[int, ...]:
        return tuple(map(self.size, tensor.shape or ()))

    def tokens(self, axis: str) -> Fields:
        return {"m": m} if (m := self.axes.get(axis, _Axis()).value) is not None else {}


def definitions_in(values: list[Any]) -> list[JsonObject]:
    """All the objects of a JSON file or, if any is not a definition, none."""
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return items if all(isinstance(item, JsonObject) and "op_type" in item for item in items) else []


def read(definitions: list[JsonObject]) -> Iterator[Item]:
    for definition in definitions:
        yield (row := attempt(definition.line, _fields, definition))
        if isinstance(row, Row) and "top_k" in row.fields:
            yield _EXPERTS


def _fields(given: JsonObject) -> Fields:
    try:
        definition = _Definition.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise InvalidInput(f"{where!r:.100}", first["msg"].partition(" or instance")[0]) from None
    if not (convert := {"gemm": _gemm, "moe": _experts}.get(definition.op_type.lower())):
        raise InvalidInput("op_type", f"{definition.op_type!r:.50} is not read; only gemm and moe are")
    return {"name": definition.name} | convert(definition)


def _gemm(definition: _Definition) -> Fields:
    """The axes tell which input is which, and how it is laid out."""
    if len(definition.inputs) != 2 or definition.quantisation:
        raise InvalidInput("inputs", "should be two matrices, with no scales or bias; write others as workload CSV")
    d, inputs = definition.output, definition.inputs.values()
    match d.shape, sorted({axis for tensor in inputs for axis in tensor.shape or ()}.difference(d.shape or ())):
        case [m, n], [k]:
            a = next((tensor for tensor in inputs if tensor.shape in ([m, k], [k, m])), None)
            b = next((tensor for tensor in inputs if tensor.shape in ([k, n], [n, k]) and tensor is not a), None)
            if a and b:
                fields = definition.tokens(m) | {"n": definition.size(n), "k": definition.size(k)}
                fields |= {"a_dtype": a.dtype, "b_dtype": b.dtype, "out_dtype": d.dtype}
                rows = {"a_layout": a.shape == [m, k], "b_layout": b.shape == [k, n]}
                return fields | {name: "row" if by_row else "col" for name, by_row in rows.items()}
    raise InvalidInput("inputs", "should have the axes [M, K] and [N, K], in either order, for an output of [M, N]")


def _experts(definition: _Definition) -> Fields:
    up, down = definition.input("gemm1_weights", "w1"), definition.input("gemm2_weights", "w2")
    if not (shape := stacked_shape(definition.sizes(up), definition.sizes(down), gated=True)):
        raise InvalidInput("inputs", "should have weights of [experts, 2 n, k] and [experts, k, n]")
    if other := next(filter(_BEYOND_SWIGLU.match, definition.inputs), None):
        raise InvalidInput("inputs", f"{other!r:.50} changes what the experts compute, and is not read")
    (n, k, layout), groups, d = shape, definition.sizes(up)[0], definition.output
    if groups < 2:
        raise InvalidInput("axes", f"should have at least 2 experts, not {groups}")
    layer = Layer("", n, k, False, layout, groups, _top_k(definition), "halves", "silu")
    return definition.tokens(d.shape[0] if d.shape else "") | workloads.of_layer(
        layer, spelt(d.dtype), _format(definition, up)
    )


def _top_k(definition: _Definition) -> int:
    if axis := next((axis for axis in ("top_k", "topk") if axis in definition.axes), None):
        return definition.size(axis)
    if in_name := re.search(r"topk(\d{1,9})", definition.name.lower()):
        return int(in_name[1])
    raise InvalidInput("axes", "should have top_k, the number of experts that a token goes to")


def _format(definition: _Definition, weights: _Tensor) -> Format | None:
    dtype, tags = spelt(weights.dtype), definition.quantisation
    if four_bits := next((known for known in (MXFP4, NVFP4) if known.title.lower() in tags), None):
        return four_bits
    if dtype == "e4m3":
        groups, rows, columns = definition.sizes(weights)
        scales = definition.inputs.get("gemm1_weights_scale") or definition.inputs.get("w1_scale")
        if scales and definition.sizes(scales) == (groups, ceil_div(rows, SCALE_BLOCK), ceil_div(columns, SCALE_BLOCK)):
            return formats.scaled("e4m3", "block")
        if "per_tensor" in definition.name:
            return formats.scaled("e4m3", "tensor")
    elif not tags and dtype == spelt(definition.output.dtype):
        return None
    raise InvalidInput("inputs", "the weights should be of the output's type, FP8 by block or tensor, MXFP4 or NVFP4")

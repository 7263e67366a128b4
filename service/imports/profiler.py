"""The Chrome trace of PyTorch's profiler, recorded with `record_shapes=True`."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from gemmsmith.models.rows import Fields, Item, LeftOut, Note, Row
from gemmsmith.service.imports.blas import BlasMatrix, gemm
from gemmsmith.tuner.errors import InvalidInput

MAX_SHAPES = 100_000  # different inputs of GEMMs, each of which is held until the trace ends

# The place of A among each operator's inputs. B follows it, and what is added stands before it.
_OPERATORS = {"mm": 0, "bmm": 0, "_int_mm": 0, "_scaled_mm": 0, "_addmm_activation": 1}
_OPERATORS |= dict.fromkeys(("addmm", "addmm_", "baddbmm", "baddbmm_"), 1)
_UNREAD = ("addbmm", "_grouped_mm", "_scaled_grouped_mm", "_scaled_mm_v2", "_weight_int4pack_mm", "_weight_int8pack_mm")
_WANTED = {f"aten::{name}" for name in (*_OPERATORS, *_UNREAD, "linear")}
_TYPES = {"signed char": "s8", "unsigned char": "u8"}
_SCALAR_TYPES = {"5": "f16", "6": "f32", "15": "bf16"}  # c10::ScalarType

_START = re.compile(r'"traceEvents"\s*:\s*\[|\A\s*\[(?=\s*\{[^{}]{0,2000}"ph"\s*:)')
_GAP = re.compile(r"[\s,]*")
_WINDOW = 1 << 20  # characters, and the most that one event may have


class _Inputs(BaseModel):
    dims: list[list[int]] = Field(alias="Input Dims")
    types: list[str] = Field(alias="Input type")
    strides: list[list[int]] | None = Field(None, alias="Input Strides")
    values: list[str] = Field([], alias="Concrete Inputs")

    def value(self, place: int) -> str:
        return self.values[place] if place < len(self.values) else ""


@dataclass(slots=True)
class _Call:
    line: int
    operator: str
    start: float
    duration: float
    id: str  # which its kernels carry too
    inputs: str  # as JSON, so that repeats are converted once
    in_linear: bool = False
    counted: bool = True


def recognises(text: str) -> bool:
    return bool(re.match(r"\s*[{\[]", text) and _START.search(text, 0, _WINDOW))


def read(text: str) -> Iterator[Item]:
    """The functions that took the most time come first: on the GPU if the trace has kernels, or else on the host."""
    calls, on_gpu = _calls(text)
    if not calls:
        raise InvalidInput("file", "the profiler trace has no aten::mm, addmm, bmm or baddbmm; record CPU activity too")
    if all(call.inputs == "{}" for call in calls):
        raise InvalidInput("file", "the profiler trace has no shapes; record it with record_shapes=True")
    timed_on_gpu, convert = any(call.id in on_gpu for call in calls), cache(_convert)
    times: dict[str, float] = defaultdict(float)
    rows: dict[str, dict[int, Row]] = defaultdict(dict)
    problems: dict[str, int] = {}
    for call in calls:
        if isinstance(fields := convert(call.operator, call.inputs, call.in_linear), str):
            problems.setdefault(f"aten::{call.operator}: {fields}", call.line)
            continue
        function = repr(fields | {"m": None})
        rows[function].setdefault(fields["m"], Row(call.line, fields))
        times[function] += on_gpu.get(call.id, 0) if timed_on_gpu else call.duration
    for function in sorted(rows, key=lambda function: -times[function]):
        yield from rows[function].values()
    yield from (LeftOut(line, problem) for problem, line in problems.items())
    if not any("Input Strides" in call.inputs for call in calls):
        yield Note("the trace has no strides, so operands are assumed packed and row-major, but for a linear layer's B")


def _calls(text: str) -> tuple[list[_Call], dict[str, float]]:
    """The GEMMs, and the time of the kernels under each id."""
    threads: dict[str, list[_Call]] = defaultdict(list)
    on_gpu: dict[str, float] = defaultdict(float)
    inputs_seen: dict[str, str] = {}
    for line, event in _events(text):
        name, kernel = str(event.get("name")), str(event.get("cat")).lower() == "kernel"
        if event.get("ph") != "X" or not (kernel or name in _WANTED):
            continue
        try:
            arguments, start, duration = dict(event.get("args", {})), float(event["ts"]), float(event["dur"])
        except (KeyError, TypeError, ValueError, OverflowError):
            raise InvalidInput("file", f"line {line}: an event of the trace has no valid ts, dur or args") from None
        call_id = str(arguments.get("External id", arguments.get("external id", "")))
        if not kernel:
            keys = (field.alias for field in _Inputs.model_fields.values())
            inputs = json.dumps({key: arguments[key] for key in keys if key in arguments})
            call = _Call(
                line, name.removeprefix("aten::"), start, duration, call_id, inputs_seen.setdefault(inputs, inputs)
            )
            if len(inputs_seen) > MAX_SHAPES:
                raise InvalidInput("file", f"has more than the limit of {MAX_SHAPES:,} shapes; record fewer steps")
            threads[f"{event.get('pid')} {event.get('tid')}"].append(call)
        elif call_id:
            on_gpu[call_id] += duration
    return [call for calls in threads.values() for call in _once_each(calls)], on_gpu


def _once_each(calls: list[_Call]) -> list[_Call]:
    """Under autocast, a call with f32 inputs encloses the one that runs. Any other inner call is only a step."""
    enclosing: list[_Call] = []
    for call in sorted(calls, key=lambda call: (call.start, -call.duration)):
        while enclosing and enclosing[-1].start + enclosing[-1].duration <= call.start + call.duration / 2:
            enclosing.pop()
        if enclosing:
            outer = enclosing[-1]
            call.in_linear = outer.in_linear or outer.operator == "linear"
            call.counted = outer.operator == "linear" or (outer.counted and outer.operator == call.operator)
            outer.counted &= not call.counted
        enclosing.append(call)
    return [call for call in calls if call.counted and call.operator != "linear"]


def _events(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with its line. They are decoded one at a time, since a whole trace would take ten times its size."""
    start = _START.search(text)
    offset = start.end() if start else 0
    line, decoder = text.count("\n", 0, offset) + 1, json.JSONDecoder()
    while offset < len(text):
        window, counted, end = text[offset : offset + 2 * _WINDOW], 0, 0
        while (gap := _GAP.match(window, end)) and (end := gap.end()) < min(_WINDOW, len(window)):
            line, counted = line + window.count("\n", counted, end), end
            if window[end] == "]":
                return
            try:
                event, end = decoder.raw_decode(window, end)
            except (ValueError, RecursionError):
                problem = "an event of the trace is not valid JSON, is cut short, or is over the limit of 1 MiB"
                raise InvalidInput("file", f"line {line}: {problem}") from None
            if isinstance(event, dict):
                yield line, event
        line, offset = line + window.count("\n", counted, end), offset + end
    raise InvalidInput("file", "the profiler trace is cut short; export it again")


def _convert(operator: str, recorded: str, in_linear: bool) -> Fields | str:
    """The fields, or why there are none."""
    if operator in _UNREAD:
        return "is not supported"
    try:
        return _fields(operator, _Inputs.model_validate_json(recorded), in_linear)
    except InvalidInput as error:
        return str(error)
    except (ValidationError, ValueError, IndexError):
        return "its inputs are not recorded, or are not those of a GEMM"


def _fields(operator: str, inputs: _Inputs, in_linear: bool) -> Fields:
    first = _OPERATORS[operator]
    (*batches, m, k), (*_, inner, n) = inputs.dims[first : first + 2]
    if inner != k or len(batches) != ("bmm" in operator):
        raise ValueError
    a, b = _matrix(inputs, first, transposed=False), _matrix(inputs, first + 1, transposed=in_linear)
    # The overloads with an out_dtype have it after B, where the others have nothing, `out` or two scalars.
    typed = inputs.types[first + 2 :].count("Scalar") == (3 if first else 1) and operator != "_addmm_activation"
    out = _SCALAR_TYPES.get(inputs.value(first + 2)) if typed else None
    fields = gemm(m, n, k, a, b, BlasMatrix("row", out), *batches)
    if operator == "_scaled_mm":
        return fields | _scaled(inputs, m, n)
    if first and inputs.value(3 + typed) not in ("0", "0."):  # beta
        added = inputs.dims[0]
        fields["bias" if not batches and added in ([n], [1, n]) and (m > 1 or added == [n]) else "add_c"] = True
    if operator == "_addmm_activation":
        fields["activation"] = "gelu_tanh" if inputs.value(5) == "True" else "relu"
    return fields


def _matrix(inputs: _Inputs, place: int, *, transposed: bool) -> BlasMatrix:
    """`transposed` is the guess for a trace without strides."""
    dtype = _TYPES.get(inputs.types[place], inputs.types[place].removeprefix("c10::"))
    if not inputs.strides:
        return BlasMatrix("row", dtype).transposed(transposed)
    (*_, rows, columns), (*outer, down, across) = inputs.dims[place], inputs.strides[place]
    # The stride of a dimension of size 1 means nothing.
    if (across == 1 or columns == 1) and (down >= columns or rows == 1) and not (transposed and down == 1):
        matrix = BlasMatrix("row", dtype, down if rows > 1 else None)
    elif (down == 1 or rows == 1) and (across >= rows or columns == 1):
        matrix = BlasMatrix("col", dtype, across if columns > 1 else None)
    else:
        return BlasMatrix("row", dtype)  # PyTorch multiplies a packed copy
    return replace(matrix, stride=outer[0]) if outer else matrix


def _scaled(inputs: _Inputs, m: int, n: int) -> Fields:
    """The inputs are A, B, their scales, the bias, the output's scale, its type, and `use_fast_accum`."""
    scales = inputs.dims[2:4]
    by_tensor = all(set(dims) <= {1} for dims in scales)
    if inputs.types[2:4] != ["float", "float"] or not (by_tensor or scales == [[m, 1], [1, n]]):
        raise InvalidInput("scale", "only one for each tensor or each row is read from a trace")
    if not (out := _SCALAR_TYPES.get(inputs.value(6))):
        raise InvalidInput("out_dtype", "is not recorded, or is not f16, bf16 or f32")
    fields = {"scale": "tensor" if by_tensor else "row", "out_dtype": out, "bias": bool(inputs.dims[4])}
    return fields | {"accumulate": "fast" if inputs.value(7) == "True" else "exact"}

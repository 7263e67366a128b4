"""The fields of the submit form, and the request that they make."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.intrins.dtype import TYPES
from gemmsmith.service.schemas import JobRequest
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.search.tuning import DEFAULT_TRIALS
from gemmsmith.tuner.workload.fields import FIELDS, Workload

_HINTS = {
    "file": "Workload CSV or JSON, a Hugging Face config.json, a TunableOp file, CUTLASS profiler or DeepBench CSV, "
    "or a cuBLASLt log",
    "m": "One value, a list such as 1,16 or a range such as 1..8192",
    "name": "Of the function in a bundle",
    "intrinsics": "Names, families or globs, such as mma or wgmma_m64n128*",
    "trials": f"For each M; {DEFAULT_TRIALS} if there is no limit of time",
    "seconds": "For each M",
    "priority": "From -100 to 100, higher first",
    "tp": "GPUs that a model's layers are divided among",
    "fuse": "A model's q, k and v as one layer, and so gate and up",
    "draft": "Compile a best guess, with no GPU",
    "retune": "Search even if a kernel is stored",
}
_MAIN = ("m", "n", "k", "dtype", "name")
_FOLDED = {
    "Types and layouts": ("a_dtype", "b_dtype", "out_dtype", "accumulate", "a_layout", "b_layout"),
    "Epilogue": ("activation", "scale", "bias", "add_c"),
    "Quantised and sparse weights": ("group_size", "sparse", "zero_point"),
}
_PLACED = {*_MAIN, *(name for names in _FOLDED.values() for name in names)}
_FOLDED["Strides, alignment and batch"] = tuple(name for name in FIELDS if name not in _PLACED)


@dataclass(frozen=True)
class Field:
    name: str
    choices: tuple[str, ...] = ()
    default: str = ""  # what leaving it empty means
    checkbox: bool = False

    @property
    def hint(self) -> str:
        return _HINTS.get(self.name, "")


FILE = Field("file")
FILE_FIELDS = (Field("m"), Field("dtype", TYPES, "the file's"), Field("tp", default="1"), Field("fuse", checkbox=True))


def workload_fields() -> tuple[list[Field], dict[str, list[Field]]]:
    """Those always shown, and groups of the rest. Choices and defaults are the workload's own."""
    schemas = Workload.model_json_schema()["properties"]
    schemas["dtype"] = schemas["a_dtype"]

    def field(name: str) -> Field:
        schema = schemas.get(name, {})
        default = "" if name.endswith("_dtype") else str(schema.get("default") or "")
        return Field(name, tuple(schema.get("enum", ())), default, schema.get("type") == "boolean")

    return [*map(field, _MAIN)], {title: [*map(field, names)] for title, names in _FOLDED.items()}


def job_fields(gpus: list[str]) -> list[Field]:
    return [
        Field("arch", tuple(ARCHS), "the workers'"),
        Field("gpu", tuple(gpus), "any"),
        *map(Field, ("intrinsics", "trials", "seconds", "priority")),
        *(Field(name, checkbox=True) for name in ("draft", "retune")),
    ]


def filled(form: Mapping[str, Any]) -> dict[str, str]:
    return {name: value.strip() for name, value in form.items() if isinstance(value, str) and value.strip()}


def workload_of(values: Mapping[str, str]) -> dict[str, str]:
    return {name: values[name] for name in FIELDS if name in values}


def request_of(values: Mapping[str, str], workload: Mapping[str, Any]) -> JobRequest:
    """An error names a field of the form."""

    def picked(*names: str) -> dict[str, Any]:
        return {name: values[name] for name in names if name in values}

    fields = picked("arch", "gpu", "priority", "draft", "retune") | {
        "workload": workload,
        "intrinsics": values.get("intrinsics", "").replace(",", " ").split(),
        "budget": picked("trials", "seconds"),
    }
    try:
        return JobRequest.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        name = first["loc"][-1] if first["loc"][0] == "budget" else first["loc"][0]
        raise InvalidInput(str(name), first["msg"].removeprefix("Input ")) from None

"""The fields of the submit forms, and the request that they make."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.service.dashboard.figures import in_lines
from gemmsmith.service.dashboard.pages import address, problem_of
from gemmsmith.service.glossary import Field, workload_fields
from gemmsmith.service.schemas import JobRequest
from gemmsmith.tuner.epilogue.language import MAX_BLOCK
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.search.task import DEFAULT_TRIALS
from gemmsmith.tuner.workload.fields import FIELDS, Workload
from gemmsmith.tuner.workload.spec import Spec

MAIN = ("m", "n", "k", "dtype", "name")
EXPERT_PARALLEL = Field("expert_parallel", "These groups are one GPU's share of the experts", checkbox=True)
# A field goes in the first group that matches its name, so a new one needs no line here.
_GROUPS = {
    "Gates and experts": "gate|widths|groups|top_k|expert_parallel",
    "Scales, and quantised or sparse weights": "scale.*|.*_from|group_size|zero_point|act_order|sparse",
    "Types and layouts": ".*_dtype|accumulate|batch_invariant|.*_layout",
    "Epilogue": "activation|bias|add_c|epilogue",
    "Strides, alignment and batch": "ld.|.*_offset_factor|batch.*|stride_.",
    "More": ".*",
}
_THOUSANDS = re.compile(r"(?<![\d,])\d{1,3}(,\d{3})+(?![\d,])")


def main_fields() -> list[Field]:
    return [workload_fields()[name] for name in MAIN]


def other_fields() -> list[Field]:
    return [field for name, field in workload_fields().items() if name not in MAIN]


def folded_fields() -> dict[str, list[Field]]:
    groups: dict[str, list[Field]] = {}
    for field in (*other_fields(), EXPERT_PARALLEL):
        title = next(title for title, pattern in _GROUPS.items() if re.fullmatch(pattern, field.name))
        groups.setdefault(title, []).append(field)
    return groups


def job_fields(gpus: list[str]) -> list[Field]:
    return [
        Field("arch", choices=tuple(ARCHS), default="the workers'"),
        Field("gpu", choices=tuple(gpus), default="any"),
        Field("intrinsics", "Names, families or globs, such as mma or wgmma_m64n128*"),
        Field("trials", f"For each M; {DEFAULT_TRIALS} if there is no limit of time"),
        Field("seconds", "For each M"),
        Field("priority", "From -100 to 100, higher first"),
        Field("draft", "Compile a best guess, with no GPU", checkbox=True),
        Field("retune", "Search even if a kernel is stored", checkbox=True),
    ]


def filled(form: Mapping[str, Any]) -> dict[str, str]:
    """An epilogue stays as it is, since its errors count lines and columns."""
    texts = {name: value for name, value in form.items() if isinstance(value, str) and value.strip()}
    return {name: text if name == "epilogue" else text.strip() for name, text in texts.items()}


def workload_of(values: Mapping[str, str]) -> dict[str, str]:
    if grouped := _THOUSANDS.search(values.get("m", "")):
        text = grouped[0]
        readings = f"write {text.replace(',', '')} or {text.replace(',', ', ')!r}"
        raise InvalidInput("m", f"{text!r} may be one number or several; {readings}")
    return {name: values[name] for name in FIELDS if name in values}


def checked_epilogue(values: Mapping[str, str]) -> tuple[Field, InvalidInput | None]:
    """Its field, whose hint says what a call would take and give, and any mistake in it. Sizes may be left out."""
    field = workload_fields()["epilogue"]
    if field.name not in values:
        return field, None
    given = {name: value for name, value in values.items() if name in FIELDS and name != "name"}
    try:
        w = Workload.parse({"n": MAX_BLOCK, "k": MAX_BLOCK} | given | {"m": 1})
    except InvalidInput as error:
        return field, error if error.field == field.name else None
    graph = w.written_graph
    takes = [*(f"the array {tensor.name}" for tensor in graph.inputs), *map("the number {}".format, graph.number_slots)]
    gives = f"gives {', '.join(store.tensor.name for store in graph.stores)}"
    return replace(field, hint=f"A call takes {', '.join(takes)}, and {gives}" if takes else f"A call {gives}"), None


def check_top_k(spec: Spec, values: Mapping[str, str]) -> None:
    """One GPU's share of a layer may have fewer groups than top_k. Typed by hand, that is seldom meant."""
    workload = spec.workloads[0]
    if (workload.top_k or 0) > workload.groups and EXPERT_PARALLEL.name not in values:
        remedy = f"tick {EXPERT_PARALLEL.name} if other GPUs hold the other experts"
        raise InvalidInput("top_k", f"should be at most groups, {workload.groups}; {remedy}")


def address_of(fields: Mapping[str, Any], arch: str, gpu: str | None) -> str:
    """Of the form, filled in with a workload that has been tuned before."""
    share = {EXPERT_PARALLEL.name: True} if fields.get("top_k", 0) > fields.get("groups", 1) else {}
    typed = {**fields, **share, "epilogue": in_lines(fields.get("epilogue", ""))}
    return address("/submit", **typed, arch=arch, gpu=gpu)


def as_typed(error: InvalidInput, values: Mapping[str, str]) -> InvalidInput:
    """A fault of A's or B's type is one of `dtype`, if that is where the type was given."""
    from_dtype = error.field in ("a_dtype", "b_dtype") and error.field not in values and "dtype" in values
    return InvalidInput("dtype", error.problem) if from_dtype else error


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
        raise InvalidInput(str(name), problem_of(first)) from None

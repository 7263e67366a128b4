"""A workload's fields, with their choices and meanings. All but the wording follows from `Workload` itself."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from gemmsmith.tuner.workload.fields import FIELDS, Workload

_MEANINGS = {
    "name": "Of the function in a bundle",
    "m": "One value, a list such as 1, 16 or a range such as 1..8192",
    "n": "Columns of D, or with top_k an expert's width",
    "k": "Columns of A",
    "dtype": "Of A and B",
    "a_dtype": "In place of dtype",
    "b_dtype": "In place of dtype",
    "accumulate": "fast also allows sums in fewer bits",
    "b_layout": "col is a linear layer's [n, k]",
    "bias": "Adds a value to each column",
    "add_c": "Adds beta times C",
    "epilogue": "Your own formula for the outputs, as in d[m, n] = acc + residual[m, n]",
    "scale": "What shares one scale of A or B",
    "a_from": "A arrives in this type, and the call quantises it",
    "scale_dtype": "Of FP4 or FP8 weights in groups: e8m0 is MXFP4 or MXFP8, and e4m3 NVFP4",
    "act_order": "The groups of K are permuted, as in GPTQ",
    "batch_invariant": "A row has the same bits at every M",
    "widths": "Of two or three layers that share A, as in 4096,1024,1024",
    "group_size": "Quantised weights along K that share a scale",
    "zero_point": "Each of those groups has a zero as well",
    "sparse": "The operand that is 2:4 along K",
    "gate": "B has 2n columns, and D is activation(gate) times up",
    "groups": "Experts, each with a B of its own",
    "top_k": "Experts for each token, which makes this a whole layer",
    "batch": "Members of a strided batch",
    **dict.fromkeys(("lda", "ldb", "ldd", "stride_a", "stride_b", "stride_d"), "In elements; packed if left out"),
    **{f"{operand}_offset_factor": "It starts at a multiple of this many elements" for operand in "abd"},
}


@dataclass(frozen=True)
class Field:
    name: str
    hint: str = ""
    choices: tuple[str, ...] = ()
    default: str = ""  # what leaving it empty means
    checkbox: bool = False


@cache
def workload_fields() -> dict[str, Field]:
    schemas = Workload.model_json_schema()["properties"]
    schemas["dtype"] = schemas["a_dtype"]
    return {name: _field(name, schemas.get(name, {})) for name in FIELDS}


def _field(name: str, schema: dict[str, Any]) -> Field:
    kinds = schema.get("anyOf", [schema])
    return Field(
        name,
        hint=_MEANINGS.get(name) or schema.get("description", ""),
        choices=tuple(str(choice) for kind in kinds for choice in kind.get("enum", ())),
        default="" if name.endswith("_dtype") else str(schema.get("default") or ""),  # those follow other fields
        checkbox=schema.get("type") == "boolean",
    )

"""The code generator's fingerprint: a hash of what it makes of each intrinsic, and of a fixed panel of plans.

So it follows whatever changes their code, compiler options or launches, and not comments, formatting, or where the
generator's own files lie. A new kernel template or kernel file needs a plan here.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from pydantic_core import to_jsonable_python

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.intrins.catalogue import CATALOGUE
from gemmsmith.intrins.ptx import wrapper
from gemmsmith.tuner.codegen.compiler import FLAGS
from gemmsmith.tuner.codegen.launches import launches_of
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.codegen.source import generate
from gemmsmith.tuner.epilogue.functions import ACTIVATIONS
from gemmsmith.tuner.epilogue.language import FUNCTIONS
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.workload.fields import Workload, digest

_SIZES = {"m": 512, "n": 512, "k": 2048}
_PORTABLE = Schedule("mma_m16n8k8_f16_f16_f32", 64, 64, 64, 32, 32, 3, 8, 8, 8)
_FED_BY_TMA = Schedule("mma_m16n8k16_f16_f16_f32", 128, 128, 64, 64, 32, 3, 8, 8, 8, tma_producer=True)
_W4A8 = {"a_dtype": "e4m3", "a_from": "bf16", "scale": "row"}
_EVERY_FUNCTION = "d[m, n] = " + " + ".join(
    ["(-acc < m) / (acc <= n) - (acc > x[m]) * (acc >= y[n]) * (acc == z) * (acc != 1)"]
    + [f"{name}({', '.join(['acc'] * function.arity)})" for name, function in FUNCTIONS.items()]
)
_BY_ROWS = "d[m, n] = block_max(rotate_half(acc, 2), 64) + x[m, n] * y[n]; s[m] = row_sum(d)"
# The schedules are written out, so that a change to the search or the cost model makes nothing stale.
_ON_HOPPER: tuple[tuple[dict[str, Any], Schedule], ...] = (
    (
        {"dtype": "bf16", "bias": True, "add_c": True, "activation": "gelu"},
        Schedule(
            "wgmma_m64n128k16_bf16_bf16_f32", 128, 128, 64, 128, 128, 4, 8, 8, 8, store="tma", blocks=132, pingpong=True
        ),
    ),
    (
        {},
        Schedule("wgmma_m64n128k16_f16_f16_f32", 128, 64, 64, 128, 64, 4, 8, 8, 8, swap=True, blocks=132, elastic=True),
    ),
    ({"b_layout": "row"}, Schedule("wgmma_m64n16k16_f16_f16_f32", 16, 64, 256, 16, 64, 5, 8, 8, 8, swap=True)),
    (
        {"dtype": "e4m3", "scale": "row"},
        Schedule("wgmma_m64n64k32_e4m3_e4m3_f32", 128, 64, 128, 64, 64, 4, 16, 16, 8, store="tma", cluster_m=2),
    ),
    (
        {"b_dtype": "u4", "group_size": 64, "zero_point": True},
        Schedule("wgmma_m64n16k16_f16_f16_f32", 16, 64, 128, 16, 64, 4, 8, 8, 8, swap=True, store="direct", split_k=2),
    ),
    ({"sparse": "a"}, Schedule("wgmma_sp_m64n16k32_f16_f16_f32", 64, 16, 128, 64, 16, 8, 8, 8, 8, store="tma")),
    (
        {"dtype": "s8", "sparse": "b"},
        Schedule("mma_sp_m16n8k64_s8_s8_s32", 8, 64, 256, 8, 16, 5, 16, 16, 4, swap=True, slices_k=4),
    ),
    (
        {"b_dtype": "s8", "group_size": 128},
        Schedule("mma_m16n8k16_f16_f16_f32", 8, 64, 256, 8, 16, 3, 8, 8, 8, swap=True),
    ),
    ({"k": 131, "a_layout": "col", "batch": 2}, Schedule("mma_m16n8k16_f16_f16_f32", 32, 64, 32, 16, 32, 4, 4, 8, 4)),
    ({"n": 515, "b_layout": "row"}, replace(_PORTABLE, b_offset_factor=1, d_offset_factor=1)),
    ({"dtype": "s4", "b_layout": "row"}, Schedule("mma_m8n8k32_s4_s4_s32", 64, 8, 256, 16, 8, 2, 32, 32, 4)),
    ({"dtype": "tf32"}, Schedule("wmma_m16n16k8_tf32_tf32_f32", 32, 32, 64, 16, 16, 5, 4, 4, 4, padding=16)),
    ({"dtype": "s8"}, Schedule("dp4a_s8_s8_s32", 64, 8, 128, 16, 8, 3, 16, 16, 4)),
    (
        {"groups": 16, "top_k": 2, "gate": "halves", "activation": "silu"},
        Schedule("wgmma_m64n32k16_f16_f16_f32", 32, 128, 64, 32, 128, 4, 8, 8, 8, swap=True, store="tma", blocks=132),
    ),
    (
        {"dtype": "e4m3", "scale": "block", "a_from": "bf16"},
        Schedule("wgmma_m64n128k32_e4m3_e4m3_f32", 256, 128, 128, 128, 128, 3, 16, 16, 8, store="tma", blocks=132),
    ),
    *(
        (
            fields,
            Schedule("wgmma_m64n128k32_e4m3_e4m3_f32", 128, 256, 128, 64, 256, 3, 16, 16, 8, store="tma", blocks=132),
        )
        for fields in (
            {"dtype": "e4m3"},
            {"dtype": "e4m3", "scale": "block", "a_from": "bf16", "groups": 16, "top_k": 2, "gate": "halves"},
        )
    ),
    (
        {"b_dtype": "s4", "group_size": 32, "act_order": True},
        Schedule("mma_m16n8k16_f16_f16_f32", 8, 64, 128, 8, 16, 3, 8, 8, 8, swap=True),
    ),
    *(
        (weights, Schedule("mma_m16n8k16_bf16_bf16_f32", 8, 64, 128, 8, 16, 3, 8, 16, 8, swap=True))
        for weights in (
            {"a_dtype": "bf16", "b_dtype": "e2m1", "group_size": 16},
            {"a_dtype": "bf16", "b_dtype": "e4m3", "scale": "row"},
            {"a_dtype": "bf16", "b_dtype": "e4m3", "group_size": 32},
        )
    ),
    (
        _W4A8 | {"b_dtype": "s4", "group_size": 128},
        Schedule("wgmma_m64n128k32_e4m3_e4m3_f32", 128, 128, 128, 128, 64, 4, 16, 16, 8, swap=True, store="tma"),
    ),
    (
        _W4A8 | {"b_dtype": "e2m1", "group_size": 32},
        Schedule("mma_m16n8k32_e4m3_e4m3_f32", 8, 64, 128, 8, 16, 3, 16, 16, 8, swap=True),
    ),
    ({"groups": 16, "gate": "interleaved", "bias": True}, _PORTABLE),
    *(({"gate": "halves", "activation": name}, _PORTABLE) for name in ACTIVATIONS),
    (
        {"widths": "256,192,64", "bias": True},
        Schedule("wgmma_m64n128k16_f16_f16_f32", 128, 128, 64, 64, 128, 4, 8, 8, 8, store="tma"),
    ),
    ({"epilogue": _EVERY_FUNCTION}, _PORTABLE),
    (
        {"epilogue": _BY_ROWS},
        Schedule("wgmma_m64n128k16_f16_f16_f32", 128, 128, 64, 64, 128, 4, 8, 8, 8, store="staged"),
    ),
    ({"epilogue": _BY_ROWS}, replace(_PORTABLE, slices_k=2)),
    (
        {"b_layout": "row", "bias": True},
        Schedule(
            "mma_m16n8k16_f16_f16_f32", 256, 128, 64, 64, 64, 4, 8, 8, 8, store="tma", blocks=132, tma_producer=True
        ),
    ),
    ({"dtype": "f64"}, Schedule("fma_f64_f64_f64", 64, 8, 16, 16, 8, 5, 2, 2, 2)),
)
# Skips space and comments, and captures a string, a word or a mark.
_TOKEN = re.compile(r'(?:\s|\\\n|//[^\n]*|/\*.*?\*/)*+("(?:\\.|[^"\\])*"|\w+|.|$)', re.DOTALL)


@cache
def codegen_fingerprint() -> str:
    """Manifests keep it as `provenance.generator`. A kernel that has another is stale."""
    wrappers = ["".join(wrapper(CATALOGUE[name]).split()) for name in sorted(CATALOGUE)]
    return digest([FLAGS, wrappers, *map(_output, panel())])[:16]


def panel() -> Iterator[Plan]:
    for arch in ARCHS.values():
        yield Plan(Workload.parse(_SIZES), arch, _PORTABLE)
    yield Plan(Workload.parse(_SIZES), ARCHS["sm_120"], _FED_BY_TMA)
    for fields, schedule in _ON_HOPPER:
        yield Plan(Workload.parse(_SIZES | fields), ARCHS["sm_90"], schedule)


def _output(plan: Plan) -> object:
    launches = launches_of(plan)
    calls = launches.alignment, launches.workspace_bytes, launches.paths, launches.packs
    return plan.arch.compiler_target, _code(generate(plan)), to_jsonable_python(calls, exclude_none=True)


def _code(source: str) -> str:
    """The tokens, with adjacent strings joined, since a formatter may split a long one anywhere."""
    return " ".join(filter(None, _TOKEN.findall(source))).replace('" "', "")

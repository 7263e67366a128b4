"""The call that a snippet shows, for each kind of workload."""

import re

import pytest

from gemmsmith.service.dashboard import calls
from gemmsmith.tuner.workload.fields import Workload

LAYER = {"groups": 4, "top_k": 2, "gate": "halves"}
BLOCK = {"dtype": "e4m3", "scale": "block"}
NVFP4 = {"b_dtype": "e2m1", "scale_dtype": "e4m3"}
PACK = "b = gemm.pack(values, scales=scales)  # once\n"


def workload(fields):
    return Workload.parse({"m": 8, "n": 64, "k": 256} | fields)


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"gate": "halves", "bias": True}, "d = gemm(a, b, bias=bias)"),
        ({"groups": 4}, "d = gemm(a, b, offsets=offsets)"),
        (BLOCK, "d = gemm(a, b, a_scale=a_scale, b_scale=b_scale)"),
        (BLOCK | {"a_from": "bf16"}, "d = gemm(a, b, b_scale=b_scale)"),
        (
            BLOCK | {"a_from": "bf16"} | LAYER,
            "d = gemm(a, b, b_scale=b_scale, ids=ids, weights=weights, down=down, down_scale=down_scale)",
        ),
        ({"b_dtype": "e2m1", "scale_dtype": "e8m0"}, PACK + "d = gemm(a, b)"),
        (NVFP4, PACK + "d = gemm(a, b, alpha=global_scale)"),
        (NVFP4 | {"groups": 4, "scale": "tensor"}, PACK + "d = gemm(a, b, b_scale=b_scale, offsets=offsets)"),
        (
            {"b_dtype": "u4", "group_size": 32, "zero_point": True, "act_order": True},
            "b = gemm.pack(values, scales=scales, zeros=zeros, order=order)  # once\nd = gemm(a, b)",
        ),
        ({"sparse": "a", "add_c": True}, "a = gemm.pack(values)  # once\nd = gemm(a, b, c=c)"),
    ],
)
def test_a_call_passes_all_that_its_workload_needs_and_each_array_is_described(fields, code):
    assert calls.python(workload(fields)) == code
    packed = set(re.findall(r"(\w+) = gemm.pack", code))
    passed = set(re.findall(r"(\w+)[,)]", code)) - packed - {"global_scale"}
    assert {variable.name for variable in calls.variables(workload(fields))} == passed | {"d"}


def test_only_what_must_be_transposed_is_said_to_be():
    assert not any(variable.transposed for variable in calls.variables(workload(NVFP4)))
    assert [variable.name for variable in calls.variables(workload(BLOCK | {"n": 256})) if variable.transposed] == [
        "b",
        "b_scale",
    ]

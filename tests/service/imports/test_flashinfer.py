"""FlashInfer-Bench's definitions."""

import json

import pytest

from gemmsmith import InvalidInput
from gemmsmith.models.rows import Options
from gemmsmith.service.imports.files import read_file
from gemmsmith.tuner.workload.fields import Workload

FP8 = "float8_e4m3fn"
SIZES = {"N": 384, "K": 256, "E": 6, "N2": 768, "rows": 6, "columns": 2}
EXPERTS = {"n": 384, "k": 256, "groups": 6, "top_k": 3, "gate": "halves", "activation": "silu"}


def definition(op_type, inputs, output, *, name="mine", tags=(), **sizes):
    """A tensor is its type and then its axes, between spaces."""

    def tensor(words):
        return {"dtype": words.split()[0], "shape": words.split()[1:] or None}

    axes = {"M": {"type": "var"}} | {axis: {"type": "const", "value": size} for axis, size in (SIZES | sizes).items()}
    tensors = {"inputs": {key: tensor(words) for key, words in inputs.items()}, "outputs": {"out": tensor(output)}}
    return {"name": name, "op_type": op_type, "tags": tags, "axes": axes, "reference": "raise SystemExit"} | tensors


def gemm(a="float16 M K", b="float16 N K", others=(), **sizes):
    return definition("gemm", {"A": a, "B": b, **dict(others)}, "float16 M N", **sizes)


def moe(dtype="bfloat16", others=(), name="moe_topk3", **rest):
    weights = {"gemm1_weights": f"{dtype} E N2 K", "gemm2_weights": f"{dtype} E K N"}
    return definition("moe", weights | dict(others), "bfloat16 M K", name=name, **rest)


def read(value, **fields):
    return read_file(json.dumps(value).encode(), Options(fields))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (gemm(), {"n": 384, "k": 256}),
        (gemm("float16 K N", "float16 K M"), {"n": 384, "k": 256, "a_layout": "col", "b_layout": "row"}),
        (moe(), EXPERTS | {"dtype": "bf16"}),
        (moe(top_k=2), EXPERTS | {"dtype": "bf16", "top_k": 2}),
        (
            moe(FP8, {"gemm1_weights_scale": "float32 E rows columns"}),
            EXPERTS | {"dtype": "e4m3", "a_from": "bf16", "scale": "block"},
        ),
        (moe(FP8, name="per_tensor_topk3"), EXPERTS | {"dtype": "e4m3", "a_from": "bf16", "scale": "row"}),
        (
            moe("float32", tags=["quantization:float4_e2m1fn_mxfp4"]),
            EXPERTS | {"a_dtype": "bf16", "b_dtype": "e2m1", "group_size": 32},
        ),
    ],
)
def test_a_definition_is_a_function_of_its_name(value, expected):
    found = read(value, m="16")
    assert [(spec.name, *spec.workloads) for spec in found.specs] == [
        (value["name"], Workload.parse(expected | {"m": 16}))
    ]
    assert (found.format, bool(found.notes)) == ("flashinfer", "top_k" in expected)


def test_m_is_the_users_unless_it_is_a_constant():
    with pytest.raises(InvalidInput, match="m: the definition leaves M open"):
        read(gemm())
    assert read(gemm(M=48)).specs[0].workloads[0].m == 48


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (gemm() | {"op_type": "rmsnorm"}, "op_type: 'rmsnorm' is not read"),
        (gemm() | {"axes": []}, "'axes': Input should be a valid dictionary"),
        (gemm(N=None), "axes: 'N' should be a constant"),
        (gemm(b="float16 N E"), "should have the axes"),
        (gemm(others={"scale": "float32"}), "with no scales or bias"),
        (moe(name="moe"), "should have top_k"),
        (moe(N2=384), "should have weights of"),
        (moe(others={"gemm1_clamp_limit": "float32 E"}), "'gemm1_clamp_limit' changes what the experts compute"),
        (moe(FP8, {"gemm1_weights_scale": "float32 E N2 columns"}), "FP8 by block or tensor"),
        (moe(tags=["quantization:int4"]), "FP8 by block or tensor"),
    ],
)
def test_a_definition_that_cannot_be_served_is_listed(value, reason):
    found = read([value, gemm(name="other")], m="16")
    assert [spec.name for spec in found.specs] == ["other"]
    assert reason in found.reasons[0]

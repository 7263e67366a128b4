import subprocess
import sys

import pytest
from hypothesis import given
from strategies import workloads

from gemmsmith import InvalidInput
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.roofline import least_bytes
from gemmsmith.tuner.workload.spec import Spec

W4A8 = {"a_dtype": "e4m3", "a_from": "bf16", "scale": "row"}
SIZES = {"m": 16, "n": 32, "k": 64}


def workload(**fields):
    return Workload.parse(SIZES | fields)


def test_identities_never_change():
    assert workload().id == "c4ba2b3432da5166d67df6202f2a81dd"
    assert workload(dtype="s8", lda=80, bias=True).id == "96450af23e7ac0c815692fd95d01f89e"


def test_every_field_is_part_of_the_identity():
    changes = [{"m": 17}, {"n": 33}, {"k": 65}, {"dtype": "bf16"}, {"out_dtype": "f32"}, {"accumulate": "fast"}]
    changes += [{"a_layout": "col"}, {"b_layout": "row"}, {"lda": 72}, {"ldb": 72}, {"ldd": 40}, {"batch": 2}]
    changes += [{f"{name}_offset_factor": 1} for name in "abd"] + [
        {"batch": 2, f"stride_{name}": 4096} for name in "abd"
    ]
    changes += [{"bias": True}, {"add_c": True}, {"activation": "relu"}, {"sparse": "a"}, {"sparse": "b"}]
    changes += [{"dtype": "s8", "out_dtype": "bf16", "scale": scale} for scale in ("none", "tensor", "row")]
    changes += [
        {"b_dtype": "s4", "group_size": size, "zero_point": zero} for size in (32, 64) for zero in (False, True)
    ]
    changes += [{"gate": "halves"}, {"gate": "interleaved"}, {"groups": 2}, {"groups": 2, "top_k": 2}]
    changes += [{"dtype": "e4m3", "scale": "block", "a_from": source} for source in ("none", "bf16")]
    changes += [{"b_dtype": "e2m1", "scale_dtype": scale_dtype} for scale_dtype in ("e8m0", "e4m3")]
    changes += [{"b_dtype": "s4", "group_size": 32, "act_order": True}, {"batch_invariant": True}]
    changes += [{"widths": "16,16"}, {"widths": "8,24"}, {"widths": "32,32", "gate": "halves"}]
    changes += [{"epilogue": f"d[m, n] = acc + x[{index}]"} for index in ("m", "n", "m, n")]
    assert {"a_dtype", *(name for change in changes for name in change)} >= Workload.model_fields.keys()
    assert len({workload(**change).id for change in [{}, *changes]}) == len(changes) + 1


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "Half", "out_dtype": "float16", "a_layout": "ROW", "b_layout": " col "},
        {"m": "16", "n": "32.0", "k": 64.0, "bias": "False", "activation": "", "group_size": None},
        {"lda": 64, "ldb": 64, "ldd": 32, "stride_a": 5, "a_offset_factor": 8, "b_offset_factor": 64},
    ],
)
def test_restating_a_default_changes_nothing(fields):
    assert workload(**fields) == workload()


@given(workloads())
def test_the_normal_form_parses_to_itself(normal):
    assert Workload.parse(normal.fields()).id == Workload.model_validate_json(normal.model_dump_json()).id == normal.id


@pytest.mark.parametrize(
    ("fields", "out"),
    [
        ({"dtype": "tf32"}, "f32"),
        ({"dtype": "e5m2"}, "bf16"),
        ({"dtype": "s8", "scale": "row"}, "bf16"),
        ({"a_dtype": "u8", "b_dtype": "s8"}, "s32"),
        ({"dtype": "u4"}, "u32"),
        ({"a_dtype": "bf16", "b_dtype": "u4", "group_size": 64}, "bf16"),
    ],
)
def test_default_output_types(fields, out):
    assert workload(**fields).out_dtype == out


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"m": 0}, "m: should be greater than or equal to 1"),
        ({"n": 2**31}, "n: .*2147483647"),
        ({"k": True}, "k: should be a whole number"),
        ({"k": None}, "k: is required"),
        ({"dtpye": "f16"}, "dtpye: .*did you mean dtype"),
        ({"dtype": "f17"}, "dtype: 'f17' is not a type; use one of"),
        ({"b_dtype": "bf16"}, "b_dtype: f16 cannot multiply bf16; use f16"),
        ({"b_dtype": "s4"}, "group_size: is needed"),
        ({"b_dtype": "s4", "group_size": 48}, "group_size: should be 32, 64, 128 or all of K"),
        ({"b_dtype": "e4m3", "scale_dtype": "e8m0"}, "a_dtype: must be bf16 with MXFP8"),
        ({"a_dtype": "bf16", "b_dtype": "e4m3", "group_size": 64}, "group_size: should be 32 with scale_dtype e8m0"),
        ({"dtype": "e4m3", "scale_dtype": "e8m0"}, "group_size: does not apply to e4m3 times e4m3"),
        ({"a_dtype": "e4m3", "b_dtype": "s4", "group_size": 32}, "a_from: must be bf16 with e4m3 A and 4-bit B"),
        (W4A8 | {"b_dtype": "s4"}, "group_size: is needed for e4m3 times s4"),
        (W4A8 | {"b_dtype": "e2m1", "group_size": 16}, "a_dtype: must be f16 or bf16 with NVFP4"),
        (W4A8 | {"b_dtype": "u4", "group_size": 32, "act_order": True}, "act_order: True is not supported"),
        ({"scale": "row"}, "scale: applies to FP8 and integer inputs"),
        ({"dtype": "s8", "activation": "gelu"}, "activation: gelu needs a float out_dtype"),
        ({"dtype": "f32", "sparse": "b"}, "sparse: is supported for f16"),
        ({"sparse": "b", "batch": 2}, "batch: must be 1"),
        ({"lda": 63}, "lda: 63 is less than the 64"),
        ({"batch": 2, "stride_d": 100}, "stride_d: 100 makes outputs overlap"),
    ],
)
def test_bad_fields_are_named_with_a_remedy(fields, message):
    with pytest.raises(InvalidInput, match=message):
        workload(**fields)


def test_only_explicit_strides_lower_max_m():
    assert workload(a_layout="col").max_m == workload(batch=4, ldd=128, stride_d=32).max_m == 2**31 - 1
    assert workload(a_layout="col", lda=128).max_m == 128
    assert workload(batch=2, stride_d=32 * 20).max_m == workload(batch=2, stride_a=64 * 20 + 63).max_m == 20


@pytest.mark.parametrize(
    ("m", "values"),
    [("16,1", [1, 16]), ([4, 4], [4]), ("1..200", [8, 16, 32, 64, 96, 128, 192, 200]), ("5..7,100", [7, 100])],
)
def test_lists_and_ranges_of_m(m, values):
    spec = Spec.parse(SIZES | {"m": m})
    assert [workload.m for workload in spec.workloads] == values
    assert Spec.parse(spec.fields()) == spec


@pytest.mark.parametrize("m", ["9..1", "1..", "4,096", [], "1,x", ["1..8192"] * 100_000], ids=lambda m: repr(m)[:12])
def test_bad_values_of_m(m):
    with pytest.raises(InvalidInput, match=r"^m: "):
        Spec.parse(SIZES | {"m": m})


def test_importing_the_package_loads_neither_cuda_nor_the_server():
    script = "import gemmsmith, sys; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not loaded & {"cuda", "cupy", "fastapi", "sqlalchemy", "optuna", "torch"}


def test_the_roofline_counts_each_expert_that_one_token_takes():
    layer = Workload.parse({"m": 1, "n": 64, "k": 32, "groups": 8, "top_k": 2, "gate": "halves"})
    assert least_bytes(layer) == 2 * (2 * 32 + 2 * 3 * 64 * 32)


@pytest.mark.parametrize("typed", ["16,8,8", " 16, 8 ,008", [16, 8, 8], ("16", 8, 8)])
def test_widths_have_one_spelling(typed):
    assert workload(widths=typed).fields()["widths"] == "16,8,8"


def test_a_gate_of_quantised_weights_is_the_same_with_widths():
    gated = {"gate": "halves", "b_dtype": "s4", "group_size": 32}
    assert workload(**gated, widths="32,32") == workload(**gated)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"widths": "32"}, "widths: should be 2 or 3 whole numbers"),
        ({"widths": "8,8,8,8"}, "widths: should be 2 or 3 whole numbers"),
        ({"widths": "16;16"}, "widths: should be 2 or 3 whole numbers"),
        ({"widths": "16,8"}, "widths: add up to 24, but n is 32"),
        ({"widths": "20,12"}, "widths: must be positive multiples of 8"),
        ({"widths": "32,0"}, "widths: must be positive multiples of 8"),
        ({"widths": "16,16", "gate": "halves"}, "widths: can only be 32,32 with a gate"),
        ({"widths": "16,16", "b_layout": "row"}, "b_layout: row is not supported with widths"),
    ],
)
def test_widths_that_do_not_fit_are_refused(fields, message):
    with pytest.raises(InvalidInput, match=message):
        workload(**fields)

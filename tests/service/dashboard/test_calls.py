"""The call that a snippet shows, for each kind of workload."""

import ctypes
import re

import pytest
from c_api import STRICT, build
from mock_gpu import build_redirected, invented

from gemmsmith.service.dashboard import calls
from gemmsmith.tuner.bundle.files import bundle_files
from gemmsmith.tuner.manifest.kernel import Entry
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


def test_an_epilogues_names_keep_clear_of_the_snippets_own():
    text = "d[m, n] = acc * gemm * gemm_[n] + values[m, n] * global_scale; scales[m] = row_max(d)"
    w = workload(NVFP4 | {"epilogue": text})
    assert calls.python(w) == PACK + (
        "d, scales_ = gemm(a, b, gemm_=gemm_, values=values_, gemm=gemm__, global_scale=global_scale_, "
        "alpha=global_scale)"
    )
    names = [variable.name for variable in calls.variables(w)]
    assert names == ["a", "values", "scales", "d", "gemm_", "values_", "scales_", "gemm__", "global_scale_"]


def test_c_compiles_for_every_kind_of_argument_and_any_name(tmp_path):
    kinds = [
        BLOCK | {"a_from": "bf16"} | LAYER,
        NVFP4,
        {"groups": 4},
        {"add_c": True},
        {"widths": "32,32", "bias": True},
    ]
    kinds.append({"epilogue": "d[m, n] = acc * int + args[n] + tensors[m] * NULL; float[m] = row_sum(d)"})
    (tmp_path / "gemmsmith.h").write_bytes(bundle_files({"f": [Entry(invented(0), 8)]})["gemmsmith.h"])
    for fields in kinds:
        (tmp_path / "app.c").write_text(f'#include "gemmsmith.h"\n{calls.c(workload(fields), "gemmsmith_f")}\n')
        build("cc", *STRICT, "-fsyntax-only", tmp_path / "app.c")


def test_python_and_c_pass_an_epilogue_its_arguments_as_shown(mock, tmp_path):
    torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
    from computing_gpu import ComputingLibrary, function_for, kernel_for

    w = workload({"dtype": "f32", "epilogue": "s[m] = row_max(acc); d[m, n] = acc * gemm + int[m, n]"})
    a, b, added = torch.randn(8, 256), torch.randn(64, 256).T, torch.randn(8, 64)
    expected = (a @ b).amax(1), a @ b * 3 + added
    (tmp_path / "app.c").write_text(f'#include "gemmsmith.h"\n{calls.c(w, "gemmsmith_f")}\n')
    built = build_redirected({"f": [Entry(kernel_for(w), 8)]}, tmp_path, tmp_path / "app.c")
    (folder := tmp_path / "copies").mkdir()
    with ComputingLibrary(built, mock, folder).in_pytorch() as gpu:
        exec(calls.python(w), names := {"gemm": function_for(w), "a": a, "b": b, "int": added, "gemm_": 3})
        torch.testing.assert_close((names["s"], names["d"]), expected)

        s, d, workspace = torch.empty(8), torch.empty(8, 64), torch.empty(16)
        *arrays, scratch = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (a, b, d, added, s, workspace))
        assert gpu.c.call_gemmsmith_f(ctypes.c_int64(8), *arrays, ctypes.c_double(3), scratch, None) == 0
        torch.testing.assert_close((s, d), expected)

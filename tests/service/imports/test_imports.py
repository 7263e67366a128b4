"""Workloads from users' files. The sizes all differ, so that a missing swap shows."""

import csv
import gzip
import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import gemmsmith
from typer.testing import CliRunner

from gemmsmith import Client, InvalidInput
from gemmsmith.models.rows import Options
from gemmsmith.service.cli import app
from gemmsmith.service.imports import workload_csv
from gemmsmith.service.imports.files import read_file
from gemmsmith.service.imports.targets import read_targets
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.spec import Spec


def read(text, tp=1, fuse=False, **fields):
    return read_file(text.encode(), Options(fields, tp, fuse))


def workloads(text, **options):
    imported = read(text, **options)
    assert imported.left_out == []
    return [workload for spec in imported.specs for workload in spec.workloads]


def only(text, expected):
    assert [workload.fields() for workload in workloads(text)] == [Workload.parse(expected).fields()]


def reasons(text):
    return [str(row) for row in read(text).left_out]


CLEAN = "name,m,n,k,dtype,bias\nqkv,16,6144,4096,bf16,true\nout,1024,512,64,f16,\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n", "\n\n,,,,,\n"),
        CLEAN.replace("name,m,n,k,dtype", '"Name", M ,"N",K,DType').replace("true", "TRUE"),
        CLEAN.replace("4096", "4096.0").replace("6144", '"6,144"').replace("1024", '"1,024"'),
        CLEAN.replace(",", ";").replace("4096", "4096,00").replace("6144", "6\u00a0144"),
        CLEAN.replace("6144", "6.144E+03").replace("16,", "1.600E+01,", 1),
        CLEAN.replace("bias", "bias,Notes").replace("true", "true,hot"),
        CLEAN.replace("bias", "bias,notes").replace("true", 'true,"hot,\r\nat 16 tokens"') + '#x,1,1,1,,,"a\nb"',
        "\ufeff" + CLEAN,
        "sep=,\nShapes, for the next release\n\n" + CLEAN,
        CLEAN + "# the same again\n" + CLEAN,
        CLEAN + "# too slow, for now\n#up,16,512,64,f16,\n# down,16,64,512,f16,\n",
        "".join(f"{index},{line}\n" for index, line in zip(("", 0, 1), CLEAN.split(), strict=True)),
    ],
)
def test_a_csv_as_people_save_it(text):
    assert read(text) == read(CLEAN)
    assert [(w.m, w.n, w.k, w.a_dtype, w.bias) for w in workloads(text)] == [
        (16, 6144, 4096, "bf16", True),
        (1024, 512, 64, "f16", False),
    ]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('m,n,k\n"16,384",8,8', "line 2: m: '16,384' may be one number or several"),
        ("m,n,k\n8,2.000,8", "line 2: n: '2.000' may have decimals or thousands"),
        ("m;n;k\n8;8;4,096", "line 2: k: '4,096' may have decimals or thousands"),
        ("m,n,k\n8,1.28E+05,8", "line 2: n: '1.28E+05' may be rounded"),
        ("name,m,n,k\nx,8,8,8\nTotal,8,8,8", "line 3: name: 'Total' looks like a row of sums"),
        ("m,n,k\n8,4,096,8", "line 2: row: has '8' under no heading"),
        ('m,n,k\n"8,8,8\n9,9,9', "line 2: row: has a cell that runs over several lines"),
        ('m,n,k\n# a, "b\n9,9,9', "line 2: row: has a cell that runs over several lines"),
        ('m,n,k,notes\n8,8,8,"a\n9,9,9,5"', "line 2: row: has a cell that runs over several lines"),
        ("m,n,k\n#16,8,8\n#REF!,8,8", "line 3: m: "),
        ("m,n,k\n#N/A,8,8", "line 2: m: "),
        ("name,m,n,k\n#1,8,0,8", "line 2: n: "),
        ("title\nm,n,k\n8,8,8\n\n8,0,8", "line 5: n: should be greater than or equal to 1"),
        ("name,m,n,k\nx,8,8,8\nx,8,9,8", "line 3: name: workloads named 'x' may differ only in m, not in n"),
        ('[\n{"m": 8, "n": 8, "k": 8, "name": "{"},\n\n{"m": 8,\n"n": 8}]', "line 4: k: is required"),
    ],
)
def test_a_row_that_cannot_be_served_is_listed(text, reason):
    (found,) = reasons(text)
    assert found.startswith(reason)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"m,n,k\n", "has no workloads"),
        (b"8,8,8\n", "header such as m,n,k"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        (b"m,n,k,dtpye\n8,8,8,bf16", "'dtpye' is not a workload field; did you mean dtype"),
        (b"name,B,m,n,k\nx,2,8,8,8", "'b' is not a workload field; did you mean batch"),
        (b"\x08\x07\x12\x07pytorch\xff", "is an ONNX model; give"),
        (b"GGUF\x03\x00\x00\x00\xff", "is a GGUF model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b'{"_class_name": "UNet2DConditionModel", "hidden_size": 8}', "is a diffusers config; give"),
        (b'{"producer": {}, "quantization": {"quant_algo": "FP8"}}', "give the config.json too"),
        (b'{"triton_version": "3", "16": {"BLOCK_SIZE_M": 32}, "2": {"BLOCK_SIZE_M": 16}}', "vLLM's.*--m 2,16$"),
        (b'{"definition": "gemm_n8_k8", "workload": {"axes": {"M": 8}}}', "give the definition that it names"),
        pytest.param(gzip.compress(CLEAN.encode())[:-9], "gzip file that is damaged", id="cut gzip"),
        pytest.param(gzip.compress(bytes(9 << 20), 1), "expands past the limit of 8 MiB", id="gzip bomb"),
        (b"m,n,k,N\n8,8,8,9", "n appears twice"),
        (b'{"m": 8, "n": 8, "k": 8, "n": 9}', "'n' appears twice"),
        (b'{"m": 8, "n": 8,', "not valid JSON.*line 1"),
        (b'{"dtype": "bf16", "workloads": [{"m": 8, "n": 8, "k": 8}]}', "line 1: 'dtype' stands beside the list"),
        (b'// shapes\n[\n{"m": 8, "n": 8, "k": 8}]', "text above the JSON on line 2"),
        (b'```json\n{"model_type": "llama"}\n```', "text above the JSON on line 2"),
        (b'{"workloads": [8]}', "should be a JSON object"),
        pytest.param(b'{"a":' * 10_000, "not valid JSON", id="deep"),
        pytest.param(b"m,n,k\n" + b"".join(b"1,%d,1\n" % n for n in range(1, 20_002)), "limit of 20,000", id="long"),
    ],
)
def test_a_file_that_cannot_be_read(data, message):
    with pytest.raises(InvalidInput, match=message):
        read_file(data, Options())


def test_json_in_each_form():
    rows = [{"name": "qkv", "m": 16, "n": 6144, "k": 4096.0, "dtype": "bf16", "bias": True}]
    rows += [{"name": "out", "m": [1024], "n": "512", "k": 64, "remarks": "hot", "Notes": ["a"]}]
    for text in (json.dumps(rows), json.dumps({"workloads": rows}, indent=2), "\n".join(map(json.dumps, rows))):
        assert read(text).specs == read(CLEAN).specs


def test_repeats_merge_and_keep_every_name():
    specs = read("name,m,n,k\nk,1,8,8\nv,1,8,8\nk,16,8,8\nk,1,8,8").specs
    assert [(spec.name, [w.m for w in spec.workloads]) for spec in specs] == [("k", [1, 16]), ("v", [1])]


def test_options_override_the_file():
    text = "m,n,k,a_dtype,b_dtype,out_dtype\n1,8,8,f16,f16,f16\n1,9,8,f16,f16,f32"
    found = workloads(text, m="32", dtype="bf16")
    assert [(w.m, w.b_dtype, w.out_dtype) for w in found] == [(32, "bf16", "bf16"), (32, "bf16", "f32")]
    for options, field in (({"dtype": "f17"}, "dtype"), ({"colour": "red"}, "colour"), ({"tp": 2}, "tp")):
        with pytest.raises(InvalidInput, match=f"^{field}: "):
            read(text, **options)


@settings(max_examples=60)
@given(st.text("=+-@'\",;#\\ a1é", min_size=1, max_size=6).filter(str.strip))
def test_any_name_comes_back_and_is_never_a_formula(name):
    specs = [Spec.parse({"name": name, "m": [1, 16], "n": 8, "k": 8, "dtype": "s8", "b_dtype": "u8", "bias": True})]
    text = workload_csv.write(specs)
    assert read(text).specs == specs
    assert not any(cell.startswith(tuple("=+-@")) for row in csv.reader(io.StringIO(text)) for cell in row)


@pytest.mark.parametrize("transposes", ["nn", "nt", "tn", "tt"])
def test_a_blas_call_with_padding_is_the_same_product_in_the_same_memory(transposes):
    (m, n, k), (ldx, ldy, ldc) = (3, 5, 7), (11, 13, 17)
    x, y = np.random.default_rng(0).integers(-9, 9, (2, 200))

    def matrix(memory, rows, columns, ld, by_rows):
        i, j = np.indices((rows, columns))
        return memory[i * ld + j if by_rows else i + j * ld]

    c = matrix(x, m, k, ldx, transposes[0] == "t") @ matrix(y, k, n, ldy, transposes[1] == "t")
    (w,) = workloads(f"GemmTunableOp_Half_{transposes.upper()},{transposes}_{m}_{n}_{k}_ld_{ldx}_{ldy}_{ldc}")
    d = matrix(y, w.m, w.k, w.lda, w.a_layout == "row") @ matrix(x, w.k, w.n, w.ldb, w.b_layout == "row")
    assert np.array_equal(d, c.T) and (w.lda, w.ldb, w.ldd) == (ldy, ldx, ldc)


MNK = {"m": 16, "n": 48, "k": 32}
FP8 = MNK | {"dtype": "e4m3"}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("GemmTunableOp_BFloat16_TN,tn_48_16_32,Default,inf", MNK | {"dtype": "bf16"}),
        (
            "GemmTunableOp_tf32_NT;nt_48_16_32_ld_48_16_48",
            MNK | {"dtype": "tf32", "a_layout": "col", "b_layout": "row"},
        ),
        ("GemmAndBiasTunableOp_float_TN,tn_48_16_32_ld_32_32_48,Default,0", MNK | {"dtype": "f32", "bias": True}),
        ("GemmStridedBatchedTunableOp_Half_TN,tn_48_16_32_B_12_ld_96_32_48", MNK | {"batch": 12, "ldb": 96}),
        (
            "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e5m2_Half_TN,tn_48_16_32_ld_32_32_48_rw_1_bias_Half",
            FP8 | {"a_dtype": "e5m2", "out_dtype": "f16", "scale": "row", "bias": True},
        ),
        (
            "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_BFloat16_TN,tn_48_16_32_ld_32_32_48_rw_0_bias_None",
            FP8 | {"scale": "tensor"},
        ),
    ],
)
def test_tunableop(row, expected):
    only(f"Validator,PT_VERSION,2.8.0\n{row}\n", expected)


def test_tunableop_rows_left_out():
    found = reasons(
        "GemmTunableOp_c10::complex<float>_TN,tn_8_8_8\n"
        "ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e4m3fnuz_Half_TN,tn_8_8_8_ld_8_8_8_rw_0_bias_None\n"
        "GemmTunableOp_Half_TN,tn_8_8_8_ld_8\n"
    )
    assert [message.split(" is not")[0] for message in found] == [
        "line 1: a_dtype: 'c10::complex<float>'",
        "line 2: a_dtype: 'Float8_e4m3fnuz'",
        "line 3: parameters: 'tn_8_8_8_ld_8'",
    ]


def test_deepbench():
    only("set,m,n,k,a_t,b_t\ntraining,48,16,32,true,false\ninference,48,16,32,TRUE,FALSE", MNK)
    only("set,m,n,k,a_t,b_t\ntraining,48,16,32,false,true", MNK | {"a_layout": "col", "b_layout": "row"})


def test_aiter():
    header = "M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle\n"
    expected = MNK | {"dtype": "bf16", "out_dtype": "f32", "bias": True}
    only(header + "16,48,32,True,torch.bfloat16,torch.float32,False,False", expected)
    only("cu_num,M,N,K,q_dtype_w,kernelId,us\n80,16,48,32,torch.int8\t,3,1.5", MNK | {"dtype": "s8", "scale": "row"})
    only("B,M,N,K\n4, 16, 48, 32", MNK | {"batch": 4})
    assert "fnuz" in reasons("M,N,K,q_dtype_w\n16,48,32,torch.float8_e4m3fnuz")[0]


def test_an_assumed_type_is_mentioned():
    assert read("B,M,N,K\n4,16,48,32").notes == ["the file names no type, so f16 is assumed; --dtype sets it"]
    assert read("m,n,k,dtype\n8,8,8,bf16\n8,8,16,").notes[0].startswith("some rows name no type, so f16 is assumed")
    assert read("m,n,k,dtype\n8,8,8,bf16\nbad,,,").notes == []
    assert read("B,M,N,K\n4,16,48,32", dtype="bf16").notes == read(CLEAN).notes == []


def test_too_many_values_of_m_become_a_range_that_can_be_tuned():
    imported = read("\n".join(f"GemmTunableOp_Half_TN,tn_48_{m}_32" for m in range(3, 301)))
    assert imported.specs == [Spec.parse(MNK | {"m": "3..300"})] and "became a range" in imported.notes[0]
    assert len(workloads("m,n,k\n" + "\n".join(f"{m},48,32" for m in range(1, 257)))) == 256
    assert read("m,n,k\n" + "\n".join(f"{m},48,32" for m in range(1, 300)), m="16", dtype="f16").notes == []
    listed = [MNK | {"m": list(range(first, first + 150))} for first in (1, 151)]
    assert read(json.dumps(listed)).specs == [Spec.parse(MNK | {"m": "1..300"})]


def test_a_gzip_file_is_the_same_file():
    assert read_file(gzip.compress(CLEAN.encode()), Options()) == read(CLEAN)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (path := tmp_path / "huge.csv").open("wb") as file:
        file.truncate(4 << 30)
    with pytest.raises(InvalidInput, match="larger than the limit of 256 MiB"):
        read_targets([str(path)], {})


def test_names_are_utf8_in_any_locale(tmp_path):
    (path := tmp_path / "shapes.csv").write_text("m,n,k\n8,8,8")
    result = gemmsmith("import", path, "--name", "größe", LC_ALL="C", PYTHONUTF8="0")
    assert result.stdout == "name,m,n,k,dtype\ngröße,8,8,8,f16\n"


CUTLASS = "tag,Problem,OperationKind,gemm_kind,m,n,k,A,B,C,D,beta,batch_count,accum\nx,1,"


def test_cutlass():
    only(
        CUTLASS + "gemm,universal,16,48,32,f16:row,f16:column,f32:row,f32:row,0.5,3,f32",
        MNK | {"out_dtype": "f32", "add_c": True, "batch": 3},
    )
    only(
        CUTLASS + "gemm,universal,48,16,32,fe4m3:row,fe5m2:column,void:row,bf16:column,0,1,f32",
        FP8 | {"a_dtype": "e5m2"},
    )
    only(
        CUTLASS + "gemm,gemm,48,16,32,f16:column,f16:column,f16:column,,0,1,f16",
        MNK | {"b_layout": "row", "accumulate": "fast"},
    )
    assert (
        "'spgemm' is not a plain GEMM" in reasons(CUTLASS + "spgemm,sparse,8,8,8,f16:row,f16:row,f16:row,,0,1,f32")[0]
    )


def call(kind="R_16F", out="R_16F", compute="COMPUTE_32F", beta="0", a="", b="", d="", level="Trace"):
    return (
        f"[2026-01-01 00:00:00][cublasLt][7][{level}][cublasLtHSHMatmul] "
        f"A=0X10 Adesc=[type={kind} rows=32 cols=48 ld=32{a}] B=0X20 Bdesc=[type={kind} rows=32 cols=16 ld=32{b}] "
        f"C=0X30 Cdesc=[type={out} rows=48 cols=16 ld=48{d}] D=0X30 Ddesc=[type={out} rows=48 cols=16 ld=48{d}] "
        f"computeDesc=[computeType={compute} scaleType=R_32F transa=OP_T] algo=[algoId=6 tile=MATMUL_TILE_64x8] "
        f"workSpace=0X0 workSpaceSizeInBytes=0 beta={beta} outOfPlace=0 stream=0X0\n"
    )


SCALES = "COMPUTE_32F aScalePointer=0x1 bScalePointer=0x2"
BATCH = " batchCount=4"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (call(), MNK),
        (call(beta="?"), MNK | {"add_c": True}),
        (
            call(compute="COMPUTE_16F epilogue=EPILOGUE_GELU_BIAS"),
            MNK | {"accumulate": "fast", "bias": True, "activation": "gelu_tanh"},
        ),
        (call("R_32F", "R_32F", "COMPUTE_32F_FAST_TF32"), MNK | {"dtype": "tf32"}),
        (call("R_8I", "R_32I", "COMPUTE_32I"), MNK | {"dtype": "s8"}),
        (call("R_8F_E4M3", "R_16BF", SCALES), FP8 | {"scale": "tensor"}),
        (
            call("R_8F_E4M3", "R_16BF", f"{SCALES} aScaleMode=OUTER_VEC_32F bScaleMode=OUTER_VEC_32F"),
            FP8 | {"scale": "row"},
        ),
        (call(b=" order=ORDER_ROW"), MNK | {"a_layout": "col", "lda": 32}),
        (call(d=" order=ORDER_ROW"), {"m": 48, "n": 16, "k": 32, "ldd": 48}),
        (
            call(a=BATCH, b=f"{BATCH} stridedBatchOffset=512", d=f"{BATCH} stridedBatchOffset=1024"),
            MNK | {"batch": 4, "stride_b": 0, "stride_d": 1024},
        ),
    ],
)
def test_cublaslt(line, expected):
    only(f"the program's own output\n{call('R_64F', level='Api')}{line}{line.replace('0X30', '0X40')}", expected)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (call("R_4F_E2M1"), "R_4F_E2M1"),
        (call(compute="COMPUTE_32F epilogue=EPILOGUE_DGELU_BGRAD"), "DGELU_BGRAD"),
        (call("R_8F_E4M3", "R_16BF", f"{SCALES} aScaleMode=VEC32_UE8M0 bScaleMode=VEC32_UE8M0"), "VEC32_UE8M0"),
        (call(a=" order=ORDER_COL32"), "ORDER_COL32"),
        (call()[:150], "cut short"),
    ],
)
def test_cublaslt_calls_left_out(line, reason):
    (found,) = reasons(call() + line)
    assert found.startswith("line 2: ") and reason in found


LLAMA = {"model_type": "llama", "hidden_size": 96, "num_attention_heads": 8, "num_key_value_heads": 2}
LLAMA |= {"intermediate_size": 200, "vocab_size": 1001}
T5 = {"model_type": "t5", "d_model": 96, "d_kv": 16, "num_heads": 4, "d_ff": 200, "vocab_size": 1001}
QWEN = LLAMA | {"head_dim": 32, "num_experts": 6, "moe_intermediate_size": 40}


@pytest.mark.parametrize(
    ("config", "options", "layers"),
    [
        (LLAMA, {}, "q 96 96, k 24 96, v 24 96, out 96 96, gate 200 96, up 200 96, down 96 200, head 1001 96"),
        (LLAMA, {"tp": 2, "fuse": True}, "qkv 72 96, out 96 48, gate_up 200 96, down 96 100, head 501 96"),
        (LLAMA, {"tp": 4, "fuse": True}, "qkv 48 96, out 96 24, gate_up 100 96, down 96 50, head 251 96"),
        (LLAMA | {"model_type": "phi3"}, {}, "qkv 144 96, out 96 96, gate_up 400 96, down 96 200, head 1001 96"),
        (
            LLAMA | {"model_type": "mixtral", "num_local_experts": 8},
            {"fuse": True, "tp": 2},
            "qkv 72 96, out 96 48, router 8 96, expert_gate_up 200 96, expert_down 96 100, head 501 96",
        ),
        (
            QWEN | {"model_type": "qwen3_moe", "mlp_only_layers": []},
            {"fuse": True},
            "qkv 384 96, out 96 256, router 6 96, expert_gate_up 80 96, expert_down 96 40, head 1001 96",
        ),
        (
            LLAMA | {"model_type": "qwen3_moe", "num_local_experts": 6, "moe_intermediate_size": 40},
            {"fuse": True},
            "qkv 144 96, out 96 96, router 6 96, expert_gate_up 80 96, expert_down 96 40, head 1001 96",
        ),
        (
            QWEN | {"model_type": "qwen2_moe", "mlp_only_layers": [0], "shared_expert_intermediate_size": 56},
            {"fuse": True},
            "qkv 384 96 bias, out 96 256, gate_up 400 96, down 96 200, router 6 96, expert_gate_up 80 96, "
            "expert_down 96 40, shared_gate_up 112 96, shared_down 96 56, shared_router 1 96, head 1001 96",
        ),
        (
            {"model_type": "gpt2", "n_embd": 96, "n_head": 8, "n_inner": None, "vocab_size": 1001},
            {},
            "qkv 288 96 bias row, out 96 96 bias row, up 384 96 bias row, down 96 384 bias row, head 1001 96",
        ),
        (
            LLAMA | {"model_type": "bert"},
            {"fuse": True},
            "qkv 288 96 bias, out 96 96 bias, up 200 96 bias, down 96 200 bias, head_transform 96 96 bias, "
            "head 1001 96 bias",
        ),
        (
            {"model_type": "gpt2", "n_embd": 96, "n_head": 8, "add_cross_attention": True, "vocab_size": 1001},
            {"tp": 2},
            "qkv 144 96 bias row, out 96 48 bias row, cross_q 48 96 bias row, cross_kv 96 96 bias row, "
            "up 192 96 bias row, down 96 192 bias row, head 501 96",
        ),
        (
            LLAMA | {"model_type": "roberta", "add_cross_attention": True},
            {"fuse": True},
            "qkv 288 96 bias, out 96 96 bias, cross_q 96 96 bias, cross_kv 192 96 bias, up 200 96 bias, "
            "down 96 200 bias, head_transform 96 96 bias, head 1001 96 bias",
        ),
        (T5, {}, "q 64 96, k 64 96, v 64 96, out 96 64, up 200 96, down 96 200, head 1001 96"),
        (
            T5 | {"feed_forward_proj": "gated-gelu"},
            {"fuse": True},
            "qkv 192 96, out 96 64, cross_q 64 96, cross_kv 128 96, gate_up 400 96, down 96 200, head 1001 96",
        ),
    ],
)
def test_a_models_layers(config, options, layers):
    def describe(name, w):
        return f"{name} {w.n} {w.k}" + " bias" * w.bias + " row" * (w.b_layout == "row")

    specs = read(json.dumps(config | {"torch_dtype": "bfloat16"}), m="1,16", **options).specs
    assert ", ".join(describe(spec.name, spec.workloads[0]) for spec in specs) == layers
    assert {(w.m, w.a_dtype) for spec in specs for w in spec.workloads} == {(1, "bf16"), (16, "bf16")}


@pytest.mark.parametrize(
    ("families", "kv_heads", "head_dim", "biased"),
    [
        ("llama granite", 64, 2, "qkv out gate_up down"),
        ("smollm3", 4, 2, "qkv out gate_up down"),
        ("olmo olmo2 olmoe", 64, 2, "qkv out"),
        ("gemma", 16, 256, "qkv out"),
        ("gemma2 gemma3_text", 4, 256, "qkv out"),
        ("mistral mixtral", 8, 2, ""),
        ("phi3", 64, 2, ""),
        ("qwen2", 32, 2, "qkv"),
        ("qwen2_moe", 16, 2, "qkv"),
        ("qwen3", 32, 128, "qkv out"),
        ("qwen3_moe", 4, 2, "qkv out"),
    ],
)
def test_a_family_has_the_defaults_and_obeys_the_flags_that_it_does_in_transformers(
    families, kv_heads, head_dim, biased
):
    config = {"hidden_size": 128, "num_attention_heads": 64, "intermediate_size": 200, "vocab_size": 1001}
    config |= dict.fromkeys(("attention_bias", "mlp_bias", "qkv_bias"), True) | {"mlp_only_layers": [0]}
    config |= {"num_experts": 6, "num_local_experts": 6, "moe_intermediate_size": 40}
    for family in families.split():
        text = json.dumps(config | {"model_type": family, "shared_expert_intermediate_size": 56})
        layers = {spec.name: spec.workloads[0] for spec in read(text, m="1", fuse=True).specs}
        assert layers["qkv"].n == (64 + 2 * kv_heads) * head_dim
        assert [name for name, workload in layers.items() if workload.bias] == biased.split()


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"model_type": ""}, {}, "has no model_type"),
        ({"intermediate_size": None}, {}, "has no intermediate_size"),
        ({"num_attention_heads": 0}, {}, "num_attention_heads should be a whole number"),
        ({"quantization_config": {"bits": "many"}}, {}, "quantization_config.bits"),
        ({"quantization_config": {"quant_method": "\ud800"}}, {}, "quantization_config.quant_method"),
        ({"quantization_config": {"quant_method": "awq", "ignore": ["re:(?!a)"]}}, {}, "list the modules in its place"),
        ({}, {"tp": 3}, "3 does not divide the model's 8 attention heads"),
        ({}, {"m": ""}, "--m 1,16"),
    ],
)
def test_a_model_is_never_guessed(changes, options, message):
    with pytest.raises(InvalidInput, match=message):
        read(json.dumps(LLAMA | changes), **{"m": "1"} | options)


@settings(max_examples=150)
@given(
    st.sampled_from([CLEAN, call(), json.dumps(QWEN), CUTLASS + "gemm,gemm,8,8,8,f16:row,f16:row,f16:row,,0,1,f32"]),
    st.data(),
)
def test_a_mangled_file_never_crashes_a_reader(text, data):
    start = data.draw(st.integers(0, len(text)))
    inserted = data.draw(st.sampled_from(["", "\n", '"', ",", "\0", "²", "9" * 5000, "[]", "{}", "1e999", "null"]))
    try:
        imported = read(text[:start] + inserted + text[start + data.draw(st.integers(0, 6)) :], m="1")
    except InvalidInput as error:
        assert "\n" not in str(error)
    else:
        assert imported.specs or imported.left_out


def test_import_lists_a_bad_row_and_goes_on_but_tuning_does_not(tmp_path):
    (path := tmp_path / "shapes.csv").write_text(CLEAN + "typo,8,8,8,f17,\n")
    result = CliRunner().invoke(app, ["import", str(path)])
    assert (result.exit_code, result.stdout) == (0, CLEAN)
    assert "left out line 4: dtype: 'f17' is not a type" in result.stderr
    with pytest.raises(InvalidInput, match="mend or remove"):
        read_targets([str(path)], {})


def test_the_route(server):
    with Client(server.url) as client:
        model = client.import_file(json.dumps(LLAMA).encode(), m=[1, 16], fuse=True, tp=2)
        mixtral = json.dumps(LLAMA | {"model_type": "mixtral", "num_local_experts": 8}).encode()
        assert [row.get("groups") for row in client.import_file(mixtral, m=1, ep=2).workloads if "top_k" in row] == [4]
        table = client.import_file(b"m;n;k\n8;8;8\n8;8;x")
        with pytest.raises(InvalidInput, match="colour: is not a workload field"):
            client.import_file(CLEAN.encode(), colour="red")
    assert "f16 is assumed" in model.notes[0]
    assert (model.format, len(model.workloads)) == ("huggingface", 10)
    assert model.workloads[1] == {"name": "qkv", "m": 16, "n": 72, "k": 96, "dtype": "f16"}
    assert (len(table.workloads), [row.line for row in table.left_out]) == (1, [3])

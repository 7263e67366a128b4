"""Real kernels, compiled with no GPU, and what their machine code holds."""

import re
from dataclasses import replace

import pytest
from cases import CASES, ONE_F64_FRAGMENT, parse, varied_schedules, with_chained_f64_sums
from machine_code import sass, unawaited_sums

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.codegen.build import build
from gemmsmith.tuner.codegen.compiler import compile_afresh, compile_source
from gemmsmith.tuner.codegen.fingerprint import panel
from gemmsmith.tuner.codegen.source import generate
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.measure.sources import REFERENCE, comparison_source
from gemmsmith.tuner.space.draft import draft

WIDE_FP8 = Schedule("wgmma_m64n128k32_e4m3_e4m3_f32", 128, 256, 128, 64, 256, 2, 16, 16, 8)


def drafted(case, arch="sm_90"):
    workload, pins = parse(case)
    return draft(workload, ARCHS[arch], pins)


@pytest.mark.parametrize(
    ("case", "arch", "instructions"),
    [
        ("4096x4096x4096 dtype=bf16", "sm_90", r"HGMMA\.64x\d+x16\.F32\.BF16 UTMALDG UTMASTG STSM"),
        ("512x4096x4096 dtype=e4m3", "sm_90", r"QGMMA FADD"),
        ("512x4096x4096 dtype=s4", "sm_90", r"IGMMA"),
        ("512x4096x4096 sparse=b", "sm_90", r"HGMMA\.SP UBLKCP"),
        ("16x4096x4096 b_dtype=s4 group_size=128", "sm_90", r"HGMMA HFMA2 STAS"),
        ("16x4096x4096 a_dtype=bf16 b_dtype=e4m3 group_size=32", "sm_90", r"HGMMA PRMT HMUL2\.BF16 UBLKCP"),
        ("512x4096x4096 a_dtype=e4m3 a_from=bf16 scale=row b_dtype=s4 group_size=128", "sm_90", r"QGMMA FFMA"),
        ("4096x4096x4096 pin=mma", "sm_80", r"HMMA\.16816\.F32 LDSM\.16\.M88\.4 LDGSTS"),
        ("512x512x512 pin=ldmatrix_x2_trans b_layout=row", "sm_80", r"LDSM\.16\.MT88\.2"),
        ("512x512x512 sparse=a dtype=s8", "sm_80", r"IMMA\.SP"),
        ("512x512x512 dtype=s4 pin=wmma*s4*", "sm_80", r"IMMA\.8832\.S4"),
        ("512x512x512 a_dtype=u8 b_dtype=s8 pin=dp4a", "sm_90", r"IDP\.4A\.U8\.S8"),
        ("256x256x256 dtype=f64 a_layout=col b_layout=row", "sm_80", r"DMMA"),
        ("256x256x256 dtype=f32", "sm_90", r"FFMA"),
        ("4x768x2048", "sm_90", r"H(G?)MMA"),
        ("17x33x65", "sm_80", r"HMMA"),
    ],
)
def test_a_kernel_holds_its_instructions_and_no_spills(case, arch, instructions):
    kernel = drafted(case, arch)
    code = sass(kernel.cubin)
    assert [pattern for pattern in instructions.split() if not re.search(pattern, code)] == []
    assert kernel.manifest.resources.spilled_bytes == 0
    assert not re.search(r"\b(LDL|STL)\b", code)
    assert "serializ" not in compile_source(kernel.source, ARCHS[arch]).log  # ptxas gave up overlapping wgmma


@pytest.mark.parametrize(
    "case", ["67x35x9000 bias=true add_c=true pin=mma", "131x203x275 dtype=s8 scale=tensor pin=wgmma"]
)
def test_no_global_access_is_lifted_above_the_wait_for_the_previous_kernel(case):
    functions = sass(drafted(case).cubin).split("Function :")[1:]
    assert len(functions) >= 2
    for code in functions:
        assert "ACQBULK" in code
        assert not re.search(r"\b(LDG|LDGSTS|LD|STG|UTMALDG|UBLKCP)\b", code[: code.index("ACQBULK")])
        assert not re.search(r"LDG\S*\.CONSTANT", code)  # a load that the compiler thinks may go anywhere


@pytest.mark.parametrize(("shape", "block_k"), [("m16n8k4", 16), ("m16n8k16", 32)])
def test_an_f64_mma_never_reads_a_sum_that_is_still_being_written(shape, block_k):
    guess = drafted(ONE_F64_FRAGMENT).manifest
    schedule = replace(guess.schedule, intrinsic=f"mma_{shape}_f64_f64_f64", block_k=block_k)
    kernel = build(guess.workload, ARCHS["sm_90"], schedule)
    assert unawaited_sums(kernel.cubin) == []
    assert unawaited_sums(with_chained_f64_sums(kernel).cubin), "ptxas is mended, so ADDS_SEPARATELY can do without f64"


@pytest.mark.parametrize(
    ("case", "schedule"),
    [
        ("16x256x256", Schedule("wgmma_m64n8k32_e4m3_e4m3_f32", 8, 128, 256, 8, 128, 2, 16, 16, 8, swap=True)),
        ("256x256x128", WIDE_FP8),
        ("256x256x128 scale=block", WIDE_FP8),
    ],
)
def test_a_loop_of_one_step_keeps_every_batch_of_its_instructions(case, schedule):
    kernel = build(parse(f"{case} dtype=e4m3")[0], ARCHS["sm_90"], replace(schedule, store="tma"))
    in_a_step, found = 2 * schedule.block_k // 32, sass(kernel.cubin).count("QGMMA")
    assert found >= in_a_step
    assert found % in_a_step == 0


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("case", ["1024x1024x1024", "131x203x275 dtype=s8 scale=row b_layout=row"])
def test_whole_kernels_fit_every_architecture(case, arch):
    manifest = drafted(case, arch).manifest
    assert manifest.arch == arch
    assert 0 < manifest.resources.shared_bytes <= ARCHS[arch].shared_bytes
    assert manifest.status == "draft"
    assert manifest.time_us is None


@pytest.mark.parametrize("case", CASES[::6])
def test_an_unusual_schedule_compiles(case, quick_compile):
    kernel = build(parse(case)[0], ARCHS["sm_90"], varied_schedules(case, 2)[-1], quick_compile)
    assert kernel.cubin.startswith(b"\x7fELF")


def test_a_quick_compilation_leaves_later_ones_as_they_were(quick_compile):
    kernel = drafted("17x33x65", "sm_80")
    assert quick_compile(kernel.source, ARCHS["sm_80"]).cubin != kernel.cubin
    assert compile_afresh(kernel.source, ARCHS["sm_80"]).cubin == kernel.cubin


def test_one_compilation_serves_every_m():
    small = drafted("16x512x512")
    large = build(parse("4096x512x512")[0], ARCHS["sm_90"], small.manifest.schedule)
    assert large.cubin is small.cubin
    assert large.manifest.id != small.manifest.id


def test_the_reference_compiles_alone_and_borrows_no_line_from_the_kernels():
    def statements(source):
        return {"".join(line.partition("//")[0].split()) for line in source.splitlines()}

    comparisons = {comparison_source(gemm.workload.epilogue_graph) for plan in panel() for gemm in plan.gemms}
    assert "entry function 'fill'" in compile_source(REFERENCE, ARCHS["sm_75"]).log
    assert "entry function 'compare'" in compile_source(max(comparisons, key=len), ARCHS["sm_75"]).log
    shared = statements(REFERENCE + "".join(comparisons)) & statements("".join(map(generate, panel())))
    assert {line for line in shared if len(line) > 30} == set()

"""The kernel template in which TMA feeds mma: where it is offered, and what its machine code holds."""

import re
from dataclasses import replace

import pytest
from cases import TMA_MMA_CASES, parse
from machine_code import instructions

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.codegen.build import build
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.codegen.target import Target
from gemmsmith.tuner.manifest.format import Manifest
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.search.compile_cache import initial_candidates
from gemmsmith.tuner.space.legal import build_space

SMALL = Schedule("mma_m16n8k16_f16_f16_f32", 64, 64, 64, 32, 32, 3, 8, 8, 8, store="tma", blocks=132, tma_producer=True)
LARGE = replace(SMALL, block_m=256, block_n=128, warp_m=64, warp_n=64, stages=4)


def space_of(case, arch):
    workload, pins = parse(case)
    return build_space(workload, Target.typical(ARCHS[arch]), pins)


@pytest.mark.parametrize(("arch", "schedule"), [("sm_90", LARGE), ("sm_100", SMALL), ("sm_120", SMALL)])
def test_the_main_loop_has_no_copies_spills_or_block_barriers(arch, schedule):
    kernel = build(parse("4096x4096x4096")[0], ARCHS[arch], schedule)
    code = "\n".join(instruction.text for instruction in instructions(kernel.cubin))
    assert all(name in code for name in ("UTMALDG", "UTMASTG", "LDSM", "HMMA"))
    assert not re.search(r"LDGSTS|\b(LDL|STL)\b|CALL\.ABS", code)  # the last is how sm_120 reaches a cluster's memory
    assert len(re.findall(r"\bBAR\.", code)) == 1  # once the ring's barriers are made
    assert "UTMALDG" not in code[: code.index("ACQBULK")]
    assert Manifest.model_validate_json(kernel.manifest.model_dump_json()).schedule == schedule


@pytest.mark.parametrize(("arch", "producers"), [("sm_89", {False}), ("sm_120", {False, True})])
def test_a_search_starts_with_both_loaders_where_there_is_tma(arch, producers):
    first = initial_candidates(space_of("4096x4096x4096 pin=mma_m16n8k16*", arch))
    assert {schedule.tma_producer for schedule in first} == producers


@pytest.mark.parametrize("case", TMA_MMA_CASES[::4])
def test_cases_for_the_gpu_have_such_schedules_within_99_kib(case):
    assert any(schedule.tma_producer for schedule in space_of(case, "sm_120"))


@pytest.mark.parametrize(
    ("fields", "changes", "reason"),
    [
        ("k=0", {}, "K = 0"),
        ("groups=4", {}, "one dense A and B"),
        ("gate=halves", {}, "one dense A and B"),
        ("widths=256,256", {}, "one dense A and B"),
        ("epilogue=d[m,n]=acc;s[m]=row_sum(d)", {}, "by rows"),
        ("dtype=tf32 batch_invariant=true", {"intrinsic": "mma_m16n8k8_tf32_tf32_f32"}, "round a tie"),
        ("ldd=514", {}, "must be staged"),
        ("", {"slices_k": 2}, "must be staged"),
        ("", {"block_k": 32}, "no TMA box"),
        ("", {"cluster_m": 2}, "clusters"),
    ],
)
def test_the_rest_is_refused_with_the_reason(fields, changes, reason):
    assert reason in Plan(parse(f"512x512x512 {fields}")[0], ARCHS["sm_90"], replace(SMALL, **changes)).fault()

from itertools import product

import pytest
from cases import parse

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.codegen.launches import launches_of
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.manifest.schedule import Schedule

INTRINSIC = "wgmma_m64n128k32_e4m3_e4m3_f32"
WIDE = Schedule(INTRINSIC, 128, 256, 128, 64, 256, 3, 16, 16, 8, store="tma", blocks=132)


def plan_of(case, schedule=WIDE):
    return Plan(parse(f"{case} dtype=e4m3 scale=block")[0], ARCHS["sm_90"], schedule)


def windows_by_step(tiles, steps_in_a_window):
    """Counts windows as the kernel does, for tiles that are each a range of steps."""
    window = -1
    for steps in tiles:
        for step in steps:
            window += step == steps.start or step % steps_in_a_window == 0
            yield window


def test_a_window_is_never_refilled_while_a_stage_may_still_read_it():
    for steps, block_k, stages, slices in product(range(1, 12), (128, 256, 512), (2, 3, 4, 5, 9), (1, 2, 3)):
        if slices > steps:
            continue
        parts = [range(part * steps // slices, (part + 1) * steps // slices) for part in range(slices)]
        for blocks in (0, 132):
            schedule = Schedule(INTRINSIC, 64, 128, block_k, 64, 128, stages, 16, 16, 8, slices_k=slices, blocks=blocks)
            count = plan_of(f"64x128x{steps * block_k}", schedule).main.scales.constants(0)["WINDOWS"]
            for first, second in product(parts, parts):
                windows = list(windows_by_step([first, second] * stages if blocks else [first], 512 // block_k))
                assert all(new - windows[max(0, step - stages)] < count for step, new in enumerate(windows)), schedule


@pytest.mark.parametrize(
    ("case", "alignment", "by_tma"),
    [("512x512x1024", 16, True), ("512x512x768", 4, False), ("512x512x768 a_from=bf16", None, True)],
)
def test_tma_brings_the_scales_whose_rows_are_aligned(case, alignment, by_tma):
    launches = launches_of(plan_of(case))
    assert launches.alignment.get("a_scale") == alignment
    assert (launches.paths[0].launches[-1].tensor_maps[3] is not None) == by_tma


def test_windows_are_aligned_for_tma_after_an_odd_number_of_staged_rows():
    schedule = Schedule(INTRINSIC.replace("n128", "n112"), 128, 112, 128, 64, 112, 5, 16, 16, 8, split_k=3)
    gemm = plan_of("384x1536x8192 epilogue=d[m,n]=acc;s[m]=row_sum(d)", schedule).main
    assert gemm.staging.bytes_with_ring(5) % 128
    assert gemm.structs()["Scales"]["OFFSET"] % 128 == 0


@pytest.mark.parametrize(("n", "quantises"), [(768, True), (704, False)])
def test_a_layers_first_gemm_quantises_whole_blocks_itself(n, quantises):
    plan = plan_of(f"4096x{n}x2048 a_from=bf16 groups=128 top_k=8 gate=halves activation=silu")
    functions = [launch.function for launch in launches_of(plan).paths[-1].launches]
    assert functions == ["sort", "prepare", "gemm", *["prepare_down"] * (not quantises), "gemm_down", "combine"]

import json
import re
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
from c_api import build, run
from cases import ELASTIC_CASES, parse, varied_schedules

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.codegen.compiler import compile_source
from gemmsmith.tuner.codegen.elastic import Elastic, heights_of
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.codegen.source import generate
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.space.cost import estimate_us
from gemmsmith.tuner.workload.operand import ceil_div

RIGID = Schedule("wgmma_m64n192k16_f16_f16_f32", 192, 128, 64, 192, 64, 4, 8, 8, 8, swap=True, store="tma", blocks=132)
ELASTIC = replace(RIGID, elastic=True)


def model(block, cluster, across, wave):
    return Elastic(8, heights_of(block, 8, coarse_below_half=True), cluster, across, wave)


def plan(case, schedule):
    return Plan(parse(case)[0], ARCHS["sm_90"], schedule)


def tiles_of_the_kernel(plan, rows, folder):
    """Runs the kernel's own `Tiling` on the CPU. For each M, the first row, end row and first column of every tile."""
    _, *parts = re.split(r"^// (\w+)\.cuh$", generate(plan), flags=re.MULTILINE)
    files = dict(zip(parts[::2], parts[1::2], strict=True))
    wanted = (files[name] for name in ("types", "generated_constants", "routing", "tiling"))
    (folder / "kernel.h").write_text("".join(wanted))
    build("c++", "-std=c++20", "-w", "-I", folder, Path(__file__).with_name("print_tiles.cpp"), "-o", folder / "tiles")
    lines = run(folder / "tiles", str(plan.schedule.blocks), *map(str, rows)).stdout.splitlines()
    return {m: json.loads(line) for m, line in zip(rows, lines, strict=True)}


@pytest.mark.parametrize(("n", "cluster"), [(768, 1), (4096, 2), (28672, 1)])
def test_the_kernel_covers_d_once_with_the_tiles_that_the_cost_model_counts(n, cluster, tmp_path):
    elastic = plan(f"777x{n}x4096", replace(ELASTIC, cluster_m=cluster))
    across, wave = n // ELASTIC.block_n, ELASTIC.blocks // cluster
    for m, tiles in tiles_of_the_kernel(elastic, range(1, 5000, 47), tmp_path).items():
        assert len(tiles) == model(ELASTIC.block_m, cluster, across, wave).cut(m).tiles * cluster
        rigid = ceil_div(m, ELASTIC.block_m * cluster) * across
        assert ceil_div(len(tiles), ELASTIC.blocks) == ceil_div(rigid, wave)
        reached = dict.fromkeys(range(0, n, ELASTIC.block_n), 0)
        for first, end, column in sorted(tiles):
            if first < end:  # a cluster may have more blocks than M has rows for
                assert first == reached[column] and end - first <= ELASTIC.block_m
                reached[column] = end
        assert set(reached.values()) == {m}


def test_a_last_wave_that_is_nearly_empty_costs_less():
    assert plan("777x4096x4096", ELASTIC).main.tiles == 8 * 32
    assert estimate_us(plan("777x4096x4096", ELASTIC), 132) < estimate_us(plan("777x4096x4096", RIGID), 132)


@pytest.mark.parametrize(("block", "cluster", "across"), list(product((176, 192), (1, 2), (1, 3, 32, 1002))))
def test_certification_runs_every_main_loop_and_cuts_a_tile_into_pieces(block, cluster, across):
    heights, in_pieces, loops = set(), False, model(block, cluster, across, 1).heights
    for m, blocks in model(block, cluster, across, 132 // cluster).edge_case_calls():
        strips, left = divmod(model(block, cluster, across, blocks // cluster).cut(m).tiles, across)
        if blocks < across * cluster:
            in_pieces = (strips, left) != (1, 0)
        else:
            steps, longer = divmod(-(-m // 8), strips * cluster)
            heights |= {min(loop for loop in loops if loop >= 8 * taken) for taken in (steps, steps + bool(longer))}
    assert heights == set(loops) and in_pieces == (across > 1)


@pytest.mark.parametrize("case", ELASTIC_CASES)
def test_each_case_for_the_gpu_has_an_elastic_schedule_whose_every_width_exists(case):
    (schedule,) = varied_schedules(case, 1, only=lambda schedule: schedule.elastic)
    assert "using Widths = Choices<wgmma" in generate(plan(case, schedule))


def test_promoted_sums_of_several_widths_still_overlap():
    schedule = replace(ELASTIC, intrinsic="wgmma_m64n128k32_e4m3_e4m3_f32", block_m=128, warp_m=128, block_k=128)
    exact = plan("600x4096x4096 dtype=e4m3", replace(schedule, a_offset_factor=16, b_offset_factor=16))
    assert exact.fault() is None
    assert "serializ" not in compile_source(generate(exact), ARCHS["sm_90"]).log


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("700x512x512 batch=2", {}),
        ("700x512x512 groups=4", {}),
        ("700x512x512 a_layout=col", {}),
        ("700x512x512", {"cluster_n": 2}),
        ("700x512x512", {"blocks": 0}),
        ("700x512x512", {"intrinsic": "wgmma_m64n136k16_f16_f16_f32", "block_m": 136, "warp_m": 136}),
        ("700x512x512", {"intrinsic": "mma_m16n8k16_f16_f16_f32", "warp_m": 64, "warp_n": 32, "store": "staged"}),
    ],
)
def test_what_cannot_be_cut_is_refused(case, changes):
    assert plan(case, replace(RIGID, **changes)).fault() is None
    assert "elastic" in plan(case, replace(ELASTIC, **changes)).fault()

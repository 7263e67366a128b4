from itertools import product

import conformance
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gemmsmith.intrins.arch import ARCHS, parse_arch
from gemmsmith.intrins.catalogue import CATALOGUE, matching

MAPPED = [(name, operand) for name, intrinsic in CATALOGUE.items() for operand in intrinsic.lanes]
BATCHES = conformance.batches()


@given(st.sampled_from(MAPPED))
def test_a_lane_mapping_holds_each_element_exactly_once(mapped):
    lanes = CATALOGUE[mapped[0]].lanes[mapped[1]]
    places = [lanes.place(*position) for position in product(range(lanes.threads), range(lanes.elements))]
    assert sorted(places) == list(product(*map(range, lanes.shape)))


@pytest.mark.parametrize(
    ("name", "operand", "thread", "element", "place"),
    [  # from the formulas of the PTX manual
        ("mma_m16n8k16_f16_f16_f32", "a", 5, 7, (9, 11)),
        ("mma_m16n8k16_f16_f16_f32", "b", 5, 2, (10, 1)),
        ("mma_m16n8k16_f16_f16_f32", "d", 31, 2, (15, 6)),
        ("mma_m16n8k32_s8_s8_s32", "a", 6, 9, (1, 25)),
        ("mma_m16n8k8_tf32_tf32_f32", "a", 6, 2, (1, 6)),
        ("wgmma_m64n16k16_bf16_bf16_f32", "d", 37, 6, (25, 10)),
        ("ldmatrix_x2_trans", "tile", 5, 3, (11, 1)),
    ],
)
def test_known_places(name, operand, thread, element, place):
    assert CATALOGUE[name].lanes[operand].place(thread, element) == place


@pytest.mark.parametrize(
    ("name", "layouts", "factors"),
    [
        ("wmma_m32n8k16_f16_f16_f32", ("row", "col"), (16, 16, 8)),
        ("wmma_m32n8k16_f16_f16_f32", ("col", "row"), (32, 8, 8)),
        ("wmma_m8n32k16_s8_s8_s32", ("col", "col"), (8, 16, 32)),
        ("mma_m16n8k32_s8_s8_s32", ("row", "row"), (32, 8, 8)),
        ("wgmma_m64n24k16_bf16_bf16_f32", ("col", "row"), (64, 24, 24)),
        ("dp4a_s8_s8_s32", ("row", "col"), (4, 4, 1)),
    ],
)
def test_an_offset_factor_is_the_innermost_extent_in_memory(name, layouts, factors):
    assert CATALOGUE[name].offset_factors_for(*layouts) == dict(zip("abd", factors, strict=True))


def test_offset_factors_do_not_follow_the_element_width():
    assert CATALOGUE["wmma_m16n16k16_s8_s8_s32"].offset_factors == {"a": 16, "b": 16, "d": 16}
    assert CATALOGUE["wmma_load_a_m32n8k16_f16_col"].offset_factors == {"a": 32}
    assert CATALOGUE["wmma_store_m16n16k16_s32"].offset_factors == {"d": 16}


def test_names_and_globs():
    assert [intrinsic.name for intrinsic in matching(["dp4a"])] == [
        f"dp4a_{types}" for types in ("s8_s8_s32", "s8_u8_s32", "u8_s8_s32", "u8_u8_u32")
    ]
    assert {intrinsic.family for intrinsic in matching(["MMA.SP"])} == {"mma_sp"}
    assert "row-major A and column-major B" in CATALOGUE["wmma_m8n8k32_s4_s4_s32"].note
    assert {parse_arch(text).name for text in ("sm_90", "SM90", "sm_90a", "9.0", "90")} == {"sm_90"}


def test_the_conformance_probes_cover_the_catalogue():
    assert {intrinsic.name for probe in conformance.PROBES for intrinsic in probe.intrinsics} == CATALOGUE.keys()


@pytest.mark.parametrize("name", BATCHES)
def test_each_intrinsic_assembles_for_its_oldest_architecture(name, quick_compile):
    probes = BATCHES[name]
    log = quick_compile(conformance.source(probes), ARCHS[f"sm_{probes[0].min_arch}"]).log
    assert log.count("Compiling entry function") == len(probes)

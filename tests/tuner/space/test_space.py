from itertools import islice

import pytest
from cases import parse
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import workloads

from gemmsmith import InvalidInput
from gemmsmith.intrins.arch import ARCHS
from gemmsmith.intrins.catalogue import CATALOGUE, MULTIPLIES
from gemmsmith.tuner.codegen.launches import launches_of
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.codegen.target import Target
from gemmsmith.tuner.space.legal import build_space, check_pins, explain


def space_of(case, arch="sm_90"):
    workload, pins = parse(case)
    return [
        Plan(workload, ARCHS[arch], schedule) for schedule in build_space(workload, Target.typical(ARCHS[arch]), pins)
    ]


@settings(max_examples=60)
@given(workloads(), st.sampled_from(["sm_89", "sm_90", "sm_90", "sm_120"]), st.integers(1, 5000))
def test_every_schedule_is_legal_at_any_m(workload, arch, m):
    space, m = build_space(workload, Target.typical(ARCHS[arch])), min(m, workload.max_m)
    for schedule in islice(space, 0, None, 1 + len(space) // 8):
        plan = Plan(workload, ARCHS[arch], schedule)
        factors, launches = plan.multiply.offset_factors, launches_of(plan)
        assert schedule.block_k % factors["a"] == plan.main.y.warp % factors["d"] == 0
        assert plan.main.shared_bytes <= ARCHS[arch].shared_bytes
        for side in (plan.main.a, plan.main.b):
            assert side.repacked or side.packing or side.width <= side.operand.aligned_bytes
        for launch in next(path for path in launches.paths if m % path.m_multiple == 0).launches:
            assert 0 < launch.blocks(m) < 2**31
            assert launch.blocks(m) % launch.cluster == 0
            assert all(w.value(m) < launches.workspace_bytes(m) for w in launch.words if w.buffer == "workspace")
            for tensor_map in filter(None, launch.tensor_maps):
                assert all(formula(m) % 16 == 0 for formula in (*tensor_map.strides, tensor_map.address.value))
                assert all(0 < extent(m) <= 256 for extent in tensor_map.box)


def test_a_misaligned_operand_is_both_copied_narrowly_and_repacked():
    choices = {(plan.schedule.b_offset_factor, plan.main.b.repacked) for plan in space_of("35x8457x4096 b_layout=row")}
    assert choices == {(1, False), (8, True)}


def test_4_bit_inputs_run_natively_or_widened():
    assert space_of("4096x4096x4096 dtype=s4")[0].multiply.a == "s8"
    assert {plan.multiply.a for plan in space_of("4096x4096x4096 dtype=s4", "sm_80")} == {"s4", "s8"}


def test_a_packed_column_major_a_has_a_path_for_any_m():
    paths = launches_of(space_of("512x512x512 a_layout=col")[0]).paths
    assert [(path.m_multiple, [launch.function for launch in path.launches]) for path in paths] == [
        (8, ["gemm"]),
        (1, ["repack", "gemm"]),
    ]


def test_tma_never_stores_a_row_that_ends_inside_16_bytes():
    assert "tma" in {plan.schedule.store for plan in space_of("1000x1000x136 ldd=1008")}
    assert "tma" not in {plan.schedule.store for plan in space_of("1000x1003x136 ldd=1008")}


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90"])
@pytest.mark.parametrize("fields", ["accumulate=fast", "dtype=f64", "b_dtype=s4 group_size=128"])
def test_batch_invariant_kernels_share_one_order_of_summation_at_every_m(arch, fields):
    if arch == "sm_75" and "s4" in fields:
        fields = "dtype=f32"
    workloads = (parse(f"{m}x256x4096 {fields} batch_invariant=true")[0] for m in (1, 300))
    every = [schedule for w in workloads for schedule in build_space(w, Target.typical(ARCHS[arch]))]
    multiplies = {CATALOGUE[schedule.intrinsic] for schedule in every}
    assert len({(multiply.family, multiply.shape.k, multiply.d) for multiply in multiplies}) == 1
    assert {schedule.split_k * schedule.slices_k for schedule in every} == {1}


def test_batch_invariance_leaves_integer_sums_free_and_refuses_a_pin_of_another_order():
    target = Target.typical(ARCHS["sm_90"])
    assert any(
        schedule.split_k > 1 for schedule in build_space(parse("1x256x4096 dtype=s8 batch_invariant=true")[0], target)
    )
    with pytest.raises(InvalidInput, match="every kernel sums as wgmma does, 16 of K"):
        check_pins(parse("8x8x64 batch_invariant=true")[0], target.arch, ["mma"])


def test_f16_sums_must_be_asked_for():
    assert {plan.multiply.d for plan in space_of("64x64x4096 pin=mma")} == {"f32"}
    assert {plan.multiply.d for plan in space_of("64x64x4096 pin=mma accumulate=fast")} == {"f16", "f32"}


@pytest.mark.parametrize("pin", ["ldmatrix_x1", "stmatrix_x2_trans", "wmma_store*", "wgmma_m64n8k16*", "mma_m16n8k8*"])
def test_every_schedule_honours_a_pin(pin):
    plans = space_of(f"512x512x512 pin={pin}")
    assert all(any(name.startswith(pin.rstrip("*")) for name in plan.intrinsics) for plan in plans)


@pytest.mark.parametrize(
    ("case", "arch", "message"),
    [
        ("64x64x64 dtype=s4 b_layout=row pin=wmma*s4*", "sm_80", "needs row-major A and column-major B"),
        ("64x64x64 pin=wgmma*", "sm_80", "wgmma needs sm_90"),
        ("64x64x64 pin=dp4a", "sm_90", "not f16 by f16"),
        ("64x64x64 pin=mma_sp", "sm_90", "needs a sparse operand"),
        ("64x64x64 pin=ldmatrix_x4_trans", "sm_90", "no kernel for these types and layouts"),
        ("64x64x64 pin=wgma", "sm_90", "matches no intrinsic; did you mean wgmma"),
        ("64x64x64 dtype=bf16", "sm_75", "nothing on sm_75 serves this workload in bf16: .*needs sm_80"),
    ],
)
def test_a_pin_that_cannot_apply_is_refused_with_the_reason(case, arch, message):
    workload, pins = parse(case)
    with pytest.raises(InvalidInput, match=message):
        check_pins(workload, ARCHS[arch], pins)


def test_every_intrinsic_can_be_pinned_for_some_workload():
    cases = {
        f"512x512x512 a_dtype={multiply.a} b_dtype={multiply.b} accumulate=fast {extra}"
        for multiply in MULTIPLIES
        for extra in (["sparse=a"] if multiply.sparse else ["", "a_layout=col b_layout=row"][: 1 + multiply.transposes])
    }
    applied = {name for case in cases for name, why in explain(parse(case)[0], ARCHS["sm_90"]).items() if not why}
    assert applied == CATALOGUE.keys()

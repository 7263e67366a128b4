"""With `batch_invariant`, a row's bits depend on that row and B alone."""

import numpy as np
import pytest
from cases import parse, varied_schedules

from gemmsmith import Function
from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.codegen.build import build
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.runtime.driver import gpu

pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")


def kernels(case, count):
    arch = gpu(0).arch
    return [build(parse(case)[0], ARCHS[arch], schedule) for schedule in varied_schedules(case, count, arch)]


def test_a_row_alone_has_the_bits_that_it_has_among_a_thousand():
    a, weight = (cupy.asarray(np.random.default_rng(rows).normal(size=(rows, 4096)), "f2") for rows in (1000, 520))
    rows = set()
    for m in (1, 48, 1000):
        for kernel in kernels(f"{m}x520x4096 out_dtype=f32 batch_invariant=true", 2):
            f = Function("f", [Entry(kernel, kernel.manifest.max_m)])
            rows |= {f(a[start:stop], weight.T)[777 - start].get().tobytes() for start, stop in ((0, 1000), (777, 778))}
    assert len(rows) == 1


@pytest.mark.parametrize(
    "fields",
    [
        "dtype=bf16 bias=true add_c=true activation=gelu",
        "dtype=bf16 gate=halves activation=silu",
        "dtype=e4m3 scale=block a_from=bf16",
        "dtype=e4m3 scale=row bias=true",
        "dtype=s8 scale=row bias=true",
        "b_dtype=u4 group_size=128 zero_point=true",
        "dtype=f64",
        "dtype=bf16 groups=8 top_k=2 gate=halves activation=silu",
    ],
)
def test_every_kernel_has_the_standard_kernels_bits(certified, fields):
    for kernel in (kernel for m in (4, 700) for kernel in kernels(f"{m}x512x1024 {fields} batch_invariant=true", 2)):
        verdict = certified(kernel)
        assert verdict.fault is None, kernel.manifest.schedule
        assert "standard kernel" in verdict.checks[-1]


def test_certification_refuses_another_order_of_summation(certified):
    case = "4x512x8192 out_dtype=f32"
    divided = next(
        schedule for schedule in varied_schedules(case, 20, gpu(0).arch) if schedule.split_k * schedule.slices_k > 1
    )
    kernel = build(parse(f"{case} batch_invariant=true")[0], ARCHS[gpu(0).arch], divided)
    assert "bits differ" in certified(kernel).fault

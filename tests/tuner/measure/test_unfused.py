import pytest
from releases import SECOND

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.bundle.verify import kernels_in, read_bundle
from gemmsmith.tuner.codegen.compiler import compile_source
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.codegen.target import Target
from gemmsmith.tuner.measure.sources import second_pass_source
from gemmsmith.tuner.measure.unfused import has_epilogue
from gemmsmith.tuner.space.legal import build_space
from gemmsmith.tuner.workload.fields import Workload

ARCH = ARCHS["sm_90"]


def compiles(workload, schedule):
    return "'second_pass'" in compile_source(second_pass_source(Plan(workload, ARCH, schedule).main), ARCH).log


def test_a_kernel_of_an_earlier_release_can_race_a_baseline_that_has_a_second_pass():
    kernels = kernels_in("release", read_bundle(SECOND.bundle)).values()
    stored = next(kernel for kernel in kernels if has_epilogue(w := kernel.manifest.workload) and w.groups == 1)
    assert compiles(stored.manifest.workload, stored.manifest.schedule)


@pytest.mark.parametrize("fields", [{}, {"dtype": "e4m3", "scale": "block", "a_from": "bf16", "gate": "halves"}])
def test_an_epilogue_that_goes_by_rows_has_a_second_pass(fields):
    text = f"d[m, n] = {'gate * up' if fields else 'acc'} + x[m, n]; s[m] = row_sum(d)"
    w = Workload.parse({"m": 8, "n": 128, "k": 128, "epilogue": text} | fields)
    assert compiles(w, next(iter(build_space(w, Target.typical(ARCH)))))
